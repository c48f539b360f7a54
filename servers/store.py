"""A piece of one section in main memory: its weights and its rule's state."""

from typing import NamedTuple

import numpy as np

from heteps.errors import ProtocolError
from heteps.message import Buffer, allocate
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Rule


class Block(NamedTuple):
    """The bytes of a piece, for moving them."""

    start: int  # in the layout
    rows: Buffer  # the weights, then each slot

    def window(self, row: int, offset: int, size: int) -> Buffer:
        offset -= self.start
        if not (0 <= row < len(self.rows) and 0 <= offset <= self.rows.shape[1] - size):
            raise ProtocolError(f"Row {row} has no {size} bytes at offset {offset}.")
        return self.rows[row, offset : offset + size]


class Store:
    def __init__(self, rule: Rule, size: int, scalars: list[float]) -> None:
        self.rule = rule
        self.size = size
        self.scalars = scalars
        count = 1 + len(rule.slots)
        self.rows = allocate(count * size).reshape(count, size)
        self.window = Block(0, self.rows).window
        floats = self.rows.view(np.float32)
        self._weights, self._slots = floats[0], floats[1:]
        for slot, name in zip(self._slots, rule.slots, strict=True):
            if value := rule.initial(name):
                slot.fill(value)

    def apply(self, step: Step, gradient: Buffer, reply: Buffer) -> None:
        self.rule.apply(
            step, self.scalars, self._weights, self._slots, gradient.view(np.float32), reply.view(np.float32)
        )
