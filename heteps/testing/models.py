"""The model of a simulated job: what turns weights and examples into a gradient. All its workers share one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Floats
from heteps.optimizers.rule import Optimizer
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.leases import EpochResult
from heteps.tables.keys import Keys
from heteps.tables.spec import Table
from heteps.workers.arrays import NamedArrays, Weights
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Stager, Update

Indices = NDArray[np.intp]
Gradient = Callable[[Weights, Indices], Mapping[str, ArrayLike]]


class SimulatedModel:
    """A model that computes nothing and pushes zeros, as a forecast needs. Its subclasses compute gradients."""

    tables: Sequence[Table] = ()  # its embedding tables. Each has a size, since an observer sees it as a matrix

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.layout = Layout(variables)
        self.initial = Buffers(self.layout)

    def buffers(self) -> Buffers:
        """New buffers, with the initial weights."""
        buffers = Buffers(self.layout)
        buffers.weight_bytes[:] = self.initial.weight_bytes
        return buffers

    def keys(self, indices: Indices) -> list[Keys]:
        """For each table, the keys of the rows that these examples read."""
        return []

    def step(self, exchange: Stager, indices: Indices, rows: list[Floats], iteration: int, *, first: bool) -> Update:
        """Stage the gradient of these examples at one worker's weights, and at the `rows` of their `keys`.

        `first` says that the epoch has applied no example yet.
        """
        return Update(0.0, len(indices))

    def logs(self, result: EpochResult) -> Logs:
        """Called once for each epoch, at its end."""
        return {}

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        """A copy of the weights, in the form that the user gave them."""
        yield None


class FunctionModel(SimulatedModel):
    """A dict of arrays with the user's function for their gradient."""

    def __init__(
        self, gradient: Gradient, weights: Mapping[str, ArrayLike], rule: Optimizer, rate: Callable[[int], float]
    ) -> None:
        if not callable(gradient):
            raise HetepsError("Give `gradient` as a function of the weights and a batch's indices.")
        self._gradient, self._rate, self._arrays = gradient, rate, NamedArrays("weights", weights, rule, sort=False)
        super().__init__(self._arrays.variables)
        self._arrays.initialize(self.initial)

    def step(self, exchange: Stager, indices: Indices, rows: list[Floats], iteration: int, *, first: bool) -> Update:
        weights = dict(zip(self._arrays.names, map(_read_only, exchange.buffers.weights), strict=True))
        gradients = self._gradient(weights, _read_only(indices))
        self._arrays.stage(exchange, gradients, "The gradient function must return a dict with one array")
        return Update(self._rate(iteration), len(indices))

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        yield self._arrays.copy(buffers)


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
