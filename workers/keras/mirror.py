"""Keeps a model's variables and the worker's flat buffers in step."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.optimizers.plain import AddDelta
from heteps.workers.buffers import Buffers
from heteps.workers.keras import private


class Mirror:
    """During a pass, a variable on the CPU lives in the buffer itself, so a reply needs no copy.

    Other variables, such as those on a GPU and those that the step writes, are copied to after each reply.
    """

    def __init__(self, model: Any, buffers: Buffers, only_read: Collection[int]) -> None:
        self._model = model
        self._weights = list(model.weights)
        self._variables = [weight.value for weight in self._weights]
        self._buffers = buffers
        self._only_read = only_read
        self._aliased: set[int] = set()
        self._copied: list[int] = []
        rules = [variable.rule for variable in buffers.layout.variables]
        self._deltas = [index for index, rule in enumerate(rules) if isinstance(rule, AddDelta)]

    def capture(self) -> bool:
        """Variables to buffer. Returns whether that changed anything."""
        changed = [index for index in range(len(self._variables)) if not self._same(index)]
        for index in changed:
            self._buffers.weights[index][...] = self._read(index)
        return bool(changed)

    def load(self) -> None:
        """Buffer to variables, which then own their memory."""
        for index in range(len(self._variables)):
            self._copy(index)

    @contextmanager
    def attached(self) -> Iterator[None]:
        pushed = self._buffers.gradients.keys()
        self._aliased = {index for index in pushed if index in self._only_read and self._alias(index)}
        self._copied = [index for index in pushed if index not in self._aliased]
        try:
            yield
        finally:
            self._aliased, self._copied = set(), []
            self.load()

    def refresh(self) -> None:
        """After a reply, while attached."""
        for index in self._copied:
            self._copy(index)

    def first_changed(self) -> str | None:
        """The path of a weight that no longer holds what the buffer does."""
        return next((weight.path for index, weight in enumerate(self._weights) if not self._same(index)), None)

    def deltas(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """What the step has added to each variable that it assigns."""
        for index in self._deltas:
            yield index, np.asarray(self._read(index) - self._buffers.weights[index])

    def slot_rows(self) -> dict[int, list[tuple[Any, NDArray[np.float32]]]]:
        """For each row of state that Keras also keeps: its variables, each with its part of the gradient buffer."""
        rows: dict[int, list[tuple[Any, NDArray[np.float32]]]] = {}
        for index, variable in enumerate(self._buffers.layout.variables):
            for row, name in enumerate(variable.rule.slots, 1):
                if (slot := private.slot(self._model.optimizer, self._weights[index], name)) is not None:
                    rows.setdefault(row, []).append((slot, self._buffers.gradients[index]))
        return rows

    def _read(self, index: int) -> NDArray[Any]:
        return np.asarray(private.view(self._variables[index].read_value()))

    def _same(self, index: int) -> bool:
        value, held = self._read(index), self._buffers.weights[index]
        if index in self._aliased:
            return value.ctypes.data == held.ctypes.data
        return np.array_equal(value.reshape(-1).view(np.uint8), held.reshape(-1).view(np.uint8))

    def _copy(self, index: int) -> None:
        # TensorFlow may adopt the array that it is given, so give it a copy.
        self._variables[index].assign(self._buffers.weights[index].copy(), read_value=False)

    def _alias(self, index: int) -> bool:
        variable, held = self._variables[index], self._buffers.weights[index]
        if tf.DeviceSpec.from_string(variable.device).device_type != "CPU" or not held.size or not held.ndim:
            return False
        variable.assign(tf.experimental.dlpack.from_dlpack(held.__dlpack__()), read_value=False)
        return self._read(index).ctypes.data == held.ctypes.data
