"""A worker's own weights in local mode, which its steps change while fragments of them are exchanged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from heteps.optimizers.kernels import Floats
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange

Deferred = Callable[[], None]


class Replica(ABC):
    """All that local mode needs of a framework: to read and write weights. It does so only between steps.

    `start` and `stop` are bytes of the layout, and may lie inside variables. A replica on a device can leave the copies
    to and from main memory to a lane's thread, with `begin_read` and `prepare_add`.
    """

    @abstractmethod
    def read(self, start: int, stop: int) -> None:
        """Copy those weights to the same place in the worker's gradient buffer."""

    @abstractmethod
    def add(self, start: int, stop: int) -> None:
        """Add what the gradient buffer holds there to those weights."""

    def begin_read(self, start: int, stop: int) -> Deferred | None:
        """Take a snapshot of those weights. Returns what a lane must call to have them in the buffer, or None."""
        self.read(start, stop)
        return None

    def prepare_add(self, start: int, stop: int) -> Deferred:
        """Get ready for `add`, on a lane's thread and while a step may run. Returns what is called in its place."""
        return partial(self.add, start, stop)

    @abstractmethod
    def load(self) -> None:
        """Take all weights from the worker's weights buffer."""

    @abstractmethod
    def mend(self) -> None:
        """Reset whatever else a step has left not finite, such as the optimizer's state."""


class FlatWeights(Replica):
    """A replica's weights in a flat array, which is laid out like the worker's buffers."""

    def __init__(self, exchange: Exchange) -> None:
        self._shared, self.buffers = exchange.buffers, Buffers(exchange.buffers.layout)
        self.weights = self.buffers.weight_bytes[: self.buffers.layout.pushed_size].view(np.float32)
        self.load()

    def read(self, start: int, stop: int) -> None:
        self._shared.gradient_bytes[start:stop] = self.buffers.weight_bytes[start:stop]

    def add(self, start: int, stop: int) -> None:
        self.weights[start // 4 : stop // 4] += self._shared.gradient_bytes[start:stop].view(np.float32)

    def load(self) -> None:
        self.buffers.weight_bytes[:] = self._shared.weight_bytes


class FlatReplica(FlatWeights):
    """A flat replica that one of the servers' optimizers steps. It stages gradients as an exchange does."""

    _time: float  # the reference batches that it has stepped

    def __init__(self, exchange: Exchange, rule: Optimizer) -> None:
        super().__init__(exchange)
        self._exchange, self._rule = exchange, rule
        self._gradient = self.buffers.gradient_bytes.view(np.float32)
        self._slots = np.empty((len(rule.slots), self.weights.size), np.float32)
        self.mend()

    def stage(self, positions: tuple[int, ...], gradients: Sequence[Floats]) -> None:
        if (spoilt := self.buffers.stage(positions, gradients)) is not None:
            raise self._exchange.not_finite_in(spoilt)

    def step(self, rate: float, size: float) -> None:
        """Apply the staged gradient, which is of `size` reference batches."""
        step, self._time = Step(rate, size, 0.0, 0.0, self._time), self._time + size
        self._rule.apply(step, self._scalars, self.weights, self._slots, self._gradient, reply=self._gradient)

    def mend(self) -> None:
        self._scalars, self._time = self._rule.scalars(0), 0.0
        for slot, name in zip(self._slots, self._rule.slots, strict=True):
            slot.fill(self._rule.initial(name))
