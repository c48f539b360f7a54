"""A model that is a dict of NumPy arrays, as the client and the simulator take it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heteps.config.arguments import floats
from heteps.errors import HetepsError
from heteps.optimizers.rule import Optimizer
from heteps.protocol.layout import Variable
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Stager

Weights = dict[str, NDArray[np.float32]]


class NamedArrays:
    """The checked variables of such a model. With `sort`, workers agree on their order however they built the dict."""

    def __init__(self, argument: str, given: Mapping[str, ArrayLike], rule: Optimizer, *, sort: bool) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise HetepsError(f"Give the {argument} as a dict from names to arrays.")
        self.names = dict.fromkeys(given, 0)  # in the user's order, each with its position among the variables
        self.variables: list[Variable] = []
        self._initial = [(name, floats(name, given[name])) for name in (sorted(given) if sort else given)]
        for position, (name, value) in enumerate(self._initial):
            if not np.isfinite(value).all():
                raise HetepsError(f"The initial value of '{name}' holds NaN or infinity.")
            self.names[name] = position
            self.variables.append(Variable(name, value.shape, "float32", 4, rule.spec()))

    def initialize(self, buffers: Buffers) -> None:
        """Move the initial values into the buffers."""
        for target, (_, value) in zip(buffers.weights, self._initial, strict=True):
            target[...] = value
        self._initial = []

    def stage(self, exchange: Stager, gradients: Mapping[str, ArrayLike], advice: str) -> None:
        """Stage a gradient for each variable. `advice` starts the error for a dict with other names."""
        if not isinstance(gradients, Mapping) or gradients.keys() != self.names.keys():
            raise HetepsError(f"{advice} for each of {list(self.names)}.")
        for position, variable in enumerate(self.variables):
            gradient = floats(variable.name, gradients[variable.name])
            if gradient.shape != variable.shape:
                raise HetepsError(
                    f"The gradient of '{variable.name}' has shape {gradient.shape}, not {variable.shape}."
                )
            exchange.stage(position, gradient)

    def copy(self, buffers: Buffers) -> Weights:
        return {name: buffers.weights[position].copy() for name, position in self.names.items()}
