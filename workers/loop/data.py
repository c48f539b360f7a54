"""The interface between a loop and its data, and the order of one epoch, on which all workers agree."""

import logging
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from heteps.config import settings
from heteps.errors import HetepsError
from heteps.protocol import values
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.training import Payload
from heteps.workers import randomness
from heteps.workers.order import MOST_LISTED

Keys = Sequence[Any]  # of the examples in one batch. Mostly they are indices

_COMPARED = 64  # batches of an order, and keys of each
_LABELS, _RUNS = 4096, 32  # that are compared of an array, and the places that a long one's are taken from
_KEPT = 64  # of the latest computed batches, which a worker that loads ahead asks for at every step
_log = logging.getLogger("heteps")


class Wanted(NamedTuple):
    """A batch that is to be loaded."""

    positions: Range
    keys: Keys


class ComputedBatches:
    """The batches of an order that is not listed. `keys` gives its examples from one position until another."""

    def __init__(self, keys: Callable[[int, int], Keys], examples: int, size: int, *, drop_last: bool) -> None:
        self._starts = range(0, examples - examples % size * drop_last, size)
        kept = min(_KEPT, MOST_LISTED // size + 1)
        self._from = lru_cache(kept)(lambda start: keys(start, min(start + size, examples)))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Keys:
        return self._from(self._starts[number])


Batches = list[Keys] | ComputedBatches


class Data(ABC):
    """A framework's data, which draws the batches of an epoch as it would on one machine, and loads any of them."""

    epochs = 0  # that it has been through
    has_fixed_size = False  # whether `draw` is known to give as many batches from any random state
    lookahead = 0  # the batches that it loads ahead

    def begin(self, stream: object | None) -> None:  # noqa: B027 (optional)
        """Get ready for an epoch. Unless `stream` is None, what it loads is to be random in a way of its own."""

    @abstractmethod
    def draw(self, *, listed: bool = False) -> Batches:
        """The batches of the next epoch. `listed` asks for the framework's own order at any length."""

    def random_states(self) -> dict[str, Any]:
        """The states, as plain data and arrays, of all that `draw` may draw from."""
        return randomness.states(randomness.SCRIPTS)

    def set_random_states(self, states: dict[str, Any]) -> None:
        randomness.restore(states)

    def checksum(self, *, listed: bool = False) -> int:
        """A number that differs between workers whose examples are known to differ. `listed` is for `some_labels`."""
        return 0

    @abstractmethod
    def load(self, batch: Wanted, upcoming: Iterator[Wanted]) -> Any:
        """A batch as the script gets it. The `upcoming` ones are likely to be asked for next."""

    def end(self) -> None:  # noqa: B027 (optional)
        """Stop loading ahead."""


def some_labels(array: Any, *, listed: bool) -> list[int]:
    """Elements from all over an array of any framework. A long one may be on disk, and is read in few places.

    `listed` asks for those that are compared in an epoch that an earlier release has begun.
    """
    length, width = array.shape[0], math.prod(array.shape[1:]) or 1
    if listed or length <= MOST_LISTED:
        rows = np.arange(0, length, length // _LABELS + 1)
    else:
        rows = (np.arange(_LABELS // _RUNS)[:, None] + np.arange(_RUNS) * (length // _RUNS)).ravel()
    return list(array[rows[: -(-_LABELS // width)]].reshape(-1)[:_LABELS].tolist())


class Order:
    """The batches of one epoch. Each has `reference` positions, over which its examples are spread evenly.

    Every worker draws them. The chief says from which random states it did, so that one who has drawn others can draw
    again. That also gives a resumed job its order back, although the steps before it have drawn nothing this time.
    """

    def __init__(self, data: Data, reference: int) -> None:
        self._data, self._reference, self._checksum = data, reference, data.checksum()
        self._listed, before = False, data.random_states()
        self._batches, after = data.draw(), data.random_states()
        self._states = {name: old for name, old in before.items() if values.encode(old) != values.encode(after[name])}

    @property
    def size(self) -> int:
        return len(self._batches) * self._reference

    def offer(self) -> Payload:
        """The fingerprint is in its sample, since orders that differ are no reason to call an opening off."""
        return Payload(sample=zlib.compress(values.encode((self._checksum, self._states, self._fingerprint()))))

    def agree(self, chiefs: Payload, who: str) -> None:
        """Take the chief's order, given its `offer`."""
        checksum, states, *rest = values.decode(zlib.decompress(chiefs.sample))
        fingerprint = rest[0] if rest else chiefs.fingerprint  # where an earlier release has it
        checks = settings.switch(settings.CHECK_DATA, default=True)
        if chiefs.listed:
            self._listed, self._checksum = True, self._data.checksum(listed=True)
        if checks and checksum != self._checksum:
            raise HetepsError(
                f"{who} has other examples than the chief: the split or the labels differ. Seed the split, or share it "
                f"with `strategy.broadcast`. If this is intended, set {settings.CHECK_DATA}=0."
            )
        if fingerprint != self._fingerprint():
            own = self._data.random_states()
            self._data.set_random_states(states)
            self._batches = self._data.draw(listed=self._listed)
            self._data.set_random_states(own)
        if checks and not self._data.epochs and fingerprint != self._fingerprint():
            _log.warning(
                "heteps: %s draws its batches in another order than the chief, so an epoch repeats some examples and "
                "misses others. Give the sampler's own generator the same seed on every worker.",
                who,
            )

    def at(self, start: int, stop: int) -> Wanted:
        size, parts = self._reference, []
        for number in range(start // size, -(-stop // size)):
            keys, edges = self._batches[number], (max(start - number * size, 0), min(stop - number * size, size))
            parts.append(keys if edges == (0, size) else keys[slice(*(edge * len(keys) // size for edge in edges))])
        return Wanted((start, stop), parts[0] if len(parts) == 1 else [key for part in parts for key in part])

    def within(self, ranges: Sequence[Range], batch_size: int) -> Iterator[Wanted]:
        """The batches that a worker cuts leases into, without those that have no example."""
        cuts = (
            self.at(at, min(at + batch_size, stop)) for start, stop in ranges for at in range(start, stop, batch_size)
        )
        return (each for each in cuts if len(each.keys))

    def _fingerprint(self) -> int:
        """Of some batches, which in a long order are all near its start."""
        count = len(self._batches) if self._listed else min(len(self._batches), MOST_LISTED // self._reference + 1)
        some = (self._batches[number][:_COMPARED] for number in range(0, count, count // _COMPARED + 1))
        return zlib.crc32(repr([[str(key) for key in keys] for keys in some]).encode())
