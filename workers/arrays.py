"""A model that is a dict of NumPy arrays, as the client and the simulator take it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heteps.config.arguments import floats
from heteps.errors import HetepsError
from heteps.optimizers.rule import Optimizer
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.memory import ALIGNMENT
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Stager

Weights = dict[str, NDArray[np.float32]]

_SMALL_ELEMENTS = 4096  # copying a variable of so few takes less time than the call that does it
_LEAST_IN_BLOCK = 8
_BLOCK_ELEMENTS = 1 << 15  # a script that keeps one variable keeps its whole block


class _Block(NamedTuple):
    """Small variables of one shape, which are copied together, as the rows of one array."""

    names: list[str]
    shape: tuple[int, ...]
    starts: NDArray[np.intp]  # in the layout, in units of its alignment

    def copy(self, buffers: Buffers) -> NDArray[np.float32]:
        memory, size = buffers.weight_bytes, math.prod(self.shape)
        count = (memory.size - 4 * size) // ALIGNMENT + 1
        at_every_start: NDArray[np.float32] = np.ndarray((count, size), np.float32, memory, strides=(ALIGNMENT, 4))
        return at_every_start[self.starts].reshape(-1, *self.shape)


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
        self._given_names, self._positions = list(self.names), tuple(self.names.values())  # as the last dict had them
        self._blocks: list[_Block] = []
        self._single: list[tuple[str, int]] = []  # the variables that are in no block, with their positions

    def initialize(self, buffers: Buffers) -> None:
        """Move the initial values into the buffers."""
        for target, (_, value) in zip(buffers.weights, self._initial, strict=True):
            target[...] = value
        self._initial = []
        self._find_blocks(buffers.layout)

    def stage(self, exchange: Stager, gradients: Mapping[str, ArrayLike], advice: str) -> None:
        """Stage a gradient for each variable. `advice` starts the error for a dict with other names."""
        if not isinstance(gradients, Mapping) or not self._has_all(list(gradients)):
            raise HetepsError(f"{advice} for each of {list(self.names)}.")
        given: list[Any] = list(gradients.values())
        with suppress(ValueError):  # unless all are float32, and of the right shapes, each is looked at
            return exchange.stage(self._positions, given)
        given = list(map(floats, self._given_names, given))
        for name, gradient, position in zip(self._given_names, given, self._positions, strict=True):
            if gradient.shape != (shape := self.variables[position].shape):
                raise HetepsError(f"The gradient of '{name}' has shape {gradient.shape}, not {shape}.")
        return exchange.stage(self._positions, given)

    def copy(self, buffers: Buffers) -> Weights:
        """The weights, in memory that the caller may keep and change."""
        weights: dict[str, Any] = self.names.copy()
        for name, position in self._single:
            weights[name] = buffers.weights[position].copy()
        for block in self._blocks:
            weights.update(zip(block.names, block.copy(buffers), strict=True))
        return weights

    def _has_all(self, names: list[str]) -> bool:
        """Whether these are the variables' names, whose order is then noted."""
        if names != self._given_names:
            if self.names.keys() != set(names):
                return False
            self._given_names, self._positions = names, tuple(map(self.names.__getitem__, names))
        return True

    def _find_blocks(self, layout: Layout) -> None:
        by_shape = defaultdict(list)
        for name, position in self.names.items():
            by_shape[self.variables[position].shape].append(name)
        for shape, names in by_shape.items():
            if shape and 0 < math.prod(shape) <= _SMALL_ELEMENTS and len(names) >= _LEAST_IN_BLOCK:
                most = _BLOCK_ELEMENTS // math.prod(shape)
                for some in (names[first : first + most] for first in range(0, len(names), most)):
                    starts = np.array([layout.offsets[self.names[name]] // ALIGNMENT for name in some])
                    self._blocks.append(_Block(some, shape, starts))
            else:
                self._single += [(name, self.names[name]) for name in names]
