"""The interface between a loop and the model of its framework."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from heteps.protocol.layout import Layout
from heteps.workers.buffers import Buffers
from heteps.workers.local.replica import Replica

# Workers train it, average it, add up their changes of it, all take the chief's, or each keep their own.
Role = Literal["trained", "averaged", "summed", "chief's", "own"]


class Tensor(NamedTuple):
    """The description of one of a model's weights or buffers."""

    name: str  # unique in the model
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    role: Role  # as the model shows it at the moment
    forget: float = 1.0  # of a moving average: the part of the old value that a step drops
    is_optimized: bool = False  # whether an optimizer has it, and so may train it even if it seems frozen


class Span(NamedTuple):
    """The part of one exchanged tensor that lies in a range of the layout. It is counted in float32 elements."""

    name: str
    of: int  # the whole tensor's size
    first: int  # in the tensor, in the order of C
    at: int  # in the range
    size: int


class Model(Replica):
    """A framework's weights and buffers by name, which are also the replica that local mode exchanges.

    Those that are exchanged are float32 in the worker's buffers, whatever they are in the model.
    """

    buffers: Buffers  # of the last declaration
    loads = 0  # the times that it has been given pulled weights

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Look through the script's model again. The other methods know the tensors that this has found."""

    @abstractmethod
    def checksum(self, name: str) -> int:
        """A number that stands for a tensor's bits, on whichever device it is."""

    @abstractmethod
    def can_average(self, name: str) -> bool:
        """Whether a tensor holds finite floats."""

    @abstractmethod
    def store(self, positions: Collection[int]) -> None:
        """Copy these variables of the layout from the model to the weights buffer."""

    @abstractmethod
    def restore(self, positions: Collection[int]) -> None:
        """Copy these variables of the layout from the weights buffer to the model."""

    def load(self) -> None:
        self.loads += 1
        self.restore(self.buffers.gradients.keys())

    def spans(self, start: int, stop: int) -> Sequence[Span]:
        """The tensors in a range of bytes. What lies between them is padding, which must be read as zeros."""
        return _spans(self.buffers.layout, start, stop)


@lru_cache(1024)
def _spans(layout: Layout, start: int, stop: int) -> Sequence[Span]:
    return tuple(
        Span(variable.name, variable.nbytes // 4, first // 4, place.start // 4, (place.stop - place.start) // 4)
        for position, first, place in layout.spans(start, stop - start)
        for variable in [layout.variables[position]]
    )
