"""A piece of one section in main memory: its weights and its rule's state."""

import numpy as np

from heteps.errors import ProtocolError
from heteps.message import Buffer, allocate
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Rule


class Store:
    def __init__(self, rule: Rule, size: int, iterations: int) -> None:
        self.rule = rule
        self.size = size
        self._scalars = rule.scalars(iterations)
        rows = 1 + len(rule.slots)
        self._bytes = allocate(rows * size).reshape(rows, size)
        floats = self._bytes.view(np.float32)
        self._weights, self._slots = floats[0], floats[1:]
        for slot, name in zip(self._slots, rule.slots, strict=True):
            if value := rule.initial(name):
                slot.fill(value)

    @property
    def nbytes(self) -> int:
        return self._bytes.nbytes

    def window(self, row: int, offset: int, size: int) -> Buffer:
        """Bytes of the weights (row 0) or of a slot."""
        if not (0 <= row < len(self._bytes) and 0 <= offset <= self.size - size):
            raise ProtocolError(f"Row {row} has no {size} bytes at offset {offset}.")
        return self._bytes[row, offset : offset + size]

    def apply(self, step: Step, gradient: Buffer, reply: Buffer) -> None:
        self.rule.apply(
            step, self._scalars, self._weights, self._slots, gradient.view(np.float32), reply.view(np.float32)
        )
