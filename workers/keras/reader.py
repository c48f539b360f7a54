"""Access by number to the batches of an iterable, which a lease may need again after a fault."""

import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

Arrays = list[NDArray[Any]]  # the leaves of one batch

_ARRAY_BYTES = 256  # what Python needs for an array, beside its elements
_CHECKED_FIRST, _CHECKED_EVERY = 1024, 64  # the batches that are compared when they are read again
_CHECKED_ELEMENTS = 256


def checksum(array: NDArray[Any]) -> int:
    """A checksum of elements from all over an array."""
    elements = array.flat[:: array.size // _CHECKED_ELEMENTS | 1]
    return zlib.crc32(repr(elements.tolist()).encode() if array.dtype == object else elements.tobytes())


class BatchReader:
    """One pass over batches, which keeps the latest `most_bytes` of them.

    For an earlier one it calls `reopen`, and checks that the same batches come again. If there is no `reopen`, or they
    do not, another batch stands in: an epoch must never end early because a worker could not go back.
    """

    def __init__(
        self, batches: Iterator[Arrays], reopen: Callable[[], Iterator[Arrays]] | None, most_bytes: int
    ) -> None:
        self.furthest = 0  # how many batches of the pass it has seen
        self._batches, self._reopen, self._room = batches, reopen, most_bytes
        self._next = 0
        self._ended = False  # after `furthest` batches
        self._astray = False  # what `_batches` gives now is not what other workers have at these numbers
        self._kept: OrderedDict[int, tuple[Arrays, bool]] = OrderedDict()
        self._checksums: dict[int, list[int]] = {}  # of each array of some batches that are no longer kept

    def batch(self, number: int) -> tuple[Arrays, bool] | None:
        """The batch with that number and True, or one that stands in for it and False. None after the end."""
        if number not in self._kept and number < self._next and self._reopen:
            self._batches = iter(())  # a dataset with a cache allows one iterator at a time
            self._batches, self._next = self._reopen(), 0
        while number not in self._kept and self._next <= number:
            if self._ended and number >= self.furthest:
                return None
            self._read()
        if number in self._kept:
            return self._kept[number]
        return list(self._kept.values())[number % len(self._kept)][0], False

    def close(self) -> None:
        """Let go of the iterator, and so of its threads."""
        self._batches, self._reopen, self._ended, self.furthest = iter(()), None, True, 0
        self._next = 0
        self._kept.clear()

    def _read(self) -> None:
        number, batch = self._next, next(self._batches, None)
        if number < self.furthest and (batch is None or self._differs(number, batch)):
            self._reopen, self._astray, self._next = None, True, self.furthest
        elif batch is None:
            self._ended = True
        else:
            self._next, self.furthest = number + 1, max(self.furthest, number + 1)
            self._keep(number, batch)

    def _keep(self, number: int, batch: Arrays) -> None:
        if before := self._kept.pop(number, None):
            self._room += size(before[0])
        self._kept[number] = batch, not self._astray
        self._room -= size(batch)
        while self._room < 0 and len(self._kept) > 1:
            oldest, (dropped, _) = self._kept.popitem(last=False)
            self._room += size(dropped)
            if self._reopen and (oldest < _CHECKED_FIRST or not oldest % _CHECKED_EVERY):
                self._checksums[oldest] = list(map(checksum, dropped))

    def _differs(self, number: int, batch: Arrays) -> bool:
        """Random augmentation changes some arrays. So one that is the same is enough, unless all batches share it."""
        if number not in self._checksums or (found := list(map(checksum, batch))) == self._checksums[number]:
            return False
        latest = list(map(checksum, next(reversed(self._kept.values()))[0]))
        return not any(
            now == before and any(other[index] != before for other in (latest, *self._checksums.values()))
            for index, (now, before) in enumerate(zip(found, self._checksums[number], strict=True))
        )


def size(batch: Arrays) -> int:
    """The bytes that keeping a batch takes."""
    texts = sum(len(text) for array in batch if array.dtype == object for text in array.flat)
    return texts + sum(array.nbytes + _ARRAY_BYTES for array in batch)
