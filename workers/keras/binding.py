"""The binding of a model's variables to the worker's flat buffer of weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import Floats, same_bytes
from heteps.optimizers.plain import AddDelta
from heteps.protocol.memory import Buffer, aligned_copy
from heteps.workers.buffers import Buffers
from heteps.workers.keras.variables import SharedVariable


class VariableBinding(ABC):
    """The link between variables and their places in the buffer. Each framework has a subclass.

    While attached, a variable lives in the buffer itself where the framework allows it, so a reply needs no copy.
    Other variables, such as those on a GPU and those that the step writes, are copied to after each reply.
    """

    def __init__(self, shared: Sequence[SharedVariable], buffers: Buffers) -> None:
        self._indices, self._buffers = range(len(shared)), buffers
        self._constraints = {index: each.constraint for index, each in enumerate(shared) if each.constraint}
        self._aliased: set[int] = set()
        self._copied: list[int] = []
        rules = (each.described.rule for each in shared)
        self.untrained = {index: rule for index, rule in enumerate(rules) if isinstance(rule, AddDelta)}

    @abstractmethod
    def read(self, index: int) -> NDArray[Any]:
        """A variable's value, with no copy if it is in main memory."""

    @abstractmethod
    def read_part(self, index: int, first: int, into: Floats) -> None:
        """Copy a variable's elements, in the order of C and from the `first` on."""

    @abstractmethod
    def add_part(self, index: int, first: int, values: Floats) -> None:
        """Add to a variable's elements likewise."""

    @abstractmethod
    def _write(self, index: int, value: NDArray[Any]) -> None:
        """Assign an array, which the variable may keep as its memory."""

    def write_slot(self, slot: Any, value: Floats) -> None:
        """Assign an array to a variable of the optimizer, likewise."""
        slot.assign(value)

    @abstractmethod
    def _constrain(self, index: int, constraint: Callable[[Any], Any]) -> None:
        """Replace a variable's value by what the constraint makes of it."""

    @abstractmethod
    def _alias(self, index: int) -> bool:
        """Try to make a variable's place in the buffer its memory. Returns whether that worked."""

    def capture(self, indices: Collection[int] | None = None) -> bool:
        """Copy the variables to the buffer. Returns whether that changed anything."""
        changed = [index for index in (self._indices if indices is None else indices) if not self._same(index)]
        for index in changed:
            self._buffers.weights[index][...] = self.read(index)
        return bool(changed)

    def load(self, indices: Collection[int] | None = None) -> None:
        """Copy the buffer to the variables, which then own their memory."""
        for index in self._indices if indices is None else indices:
            self._write(index, aligned_copy(self._buffers.weights[index]))

    @contextmanager
    def attached(self, only_read: Collection[int]) -> Iterator[None]:
        pushed = self._buffers.gradients.keys()
        self._aliased = {index for index in pushed if index in only_read and self._alias(index)}
        self._copied = [index for index in pushed if index not in self._aliased]
        try:
            yield
        finally:
            self._aliased, self._copied = set(), []
            self.load()

    def refresh(self) -> None:
        """Bring the variables up to date after a reply, while attached."""
        if self._copied:
            self.load(self._copied)

    def constrain(self) -> list[tuple[int, Buffer]]:
        """Apply the variables' constraints, and return the adjustments: what that has added to them."""
        if not self._constraints:
            return []
        for index in self._constraints:
            self.constrain_one(index)
        return self.adjustments({index: self.read(index) for index in self._constraints})

    def constrain_one(self, index: int) -> None:
        if constraint := self._constraints.get(index):
            self._constrain(index, constraint)

    def adjustments(self, values: dict[int, Floats]) -> list[tuple[int, Buffer]]:
        """How these values of trained variables differ from the buffer, where they do."""
        differences = ((index, np.ravel(value - self._buffers.weights[index])) for index, value in values.items())
        return [(index, difference.view(np.uint8)) for index, difference in differences if difference.any()]

    def first_changed(self) -> str | None:
        """The name of a variable, other than a constrained one, that no longer holds what the buffer does."""
        changed = (index for index in self._indices if index not in self._constraints and not self._same(index))
        return next((self._buffers.layout.variables[index].name for index in changed), None)

    def deltas(self) -> list[tuple[int, Floats]]:
        """What has been added to each variable that no optimizer trains, in the form that its rule wants pushed."""
        held = self._buffers.weights
        return [
            (index, np.asarray(self.read(index) - held[index] + np.float32(rule.forget) * held[index]))
            for index, rule in self.untrained.items()
        ]

    def _same(self, index: int) -> bool:
        value, held = self.read(index), self._buffers.weights[index]
        if index in self._aliased:
            return value.ctypes.data == held.ctypes.data
        return same_bytes(value.reshape(-1).view(np.uint8), held.reshape(-1).view(np.uint8))
