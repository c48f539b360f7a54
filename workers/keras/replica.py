"""A Keras model's variables as the replica of local mode."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from heteps.workers.buffers import Buffers
from heteps.workers.keras.binding import VariableBinding
from heteps.workers.local.replica import Replica


class VariableReplica(Replica):
    """A `Replica` whose weights are variables, on any device. `state` gives the others that a step may spoil."""

    def __init__(self, binding: VariableBinding, buffers: Buffers, state: Callable[[], Iterable[Any]]) -> None:
        self._binding, self._bytes, self._state = binding, buffers.gradient_bytes, state
        self._exchanged = buffers.gradients.keys()
        self._spans = cache(lambda start, stop: list(buffers.layout.spans(start, stop - start)))

    def read(self, start: int, stop: int) -> None:
        target, end = self._bytes[start:stop], 0
        for index, first, place in self._spans(start, stop):
            target[end : place.start], end = 0, place.stop  # the padding
            self._binding.read_part(index, first // 4, target[place].view(np.float32))
        target[end:] = 0

    def add(self, start: int, stop: int) -> None:
        for index, first, place in self._spans(start, stop):
            self._binding.add_part(index, first // 4, self._bytes[start:stop][place].view(np.float32))
            self._binding.constrain_one(index)

    def load(self) -> None:
        """Frozen weights stay as they are: if the script has set any, the chief's are shared between epochs."""
        self._binding.load(self._exchanged)

    def mend(self) -> None:
        for variable in self._state():
            if not np.isfinite(values := variable.numpy()).all():
                variable.assign(np.nan_to_num(values, posinf=0, neginf=0))
