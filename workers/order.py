"""The order of an epoch's examples. Every worker finds the same one from the epoch's seed, for any size of data."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from heteps.tables.keys import GOLDEN, mix

Indices = NDArray[np.intp]

MOST_LISTED = 1 << 20  # examples: listing so many takes 8 MiB, and about 10 ms
SEEDS = 1 << 32  # a seed is below this
_BLOCK = 2048  # positions that are computed at once
_ROUNDS = 6
_mixed = vars(mix)["py_func"]  # on whole arrays, so that no kernel has to be loaded


class Permutation:
    """The example at each position of an epoch. Index it with a slice of consecutive positions.

    A short one is NumPy's shuffle. A long one is never listed: a position is encrypted with a Feistel network, as in
    Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002. Checkpoints rely on both staying as they are.
    `listed` asks for NumPy's shuffle at any length, which is the order of an epoch that an earlier release has begun.
    """

    def __init__(self, examples: int, seed: int, *, shuffle: bool = True, listed: bool = False) -> None:
        self._examples, self._seed, self._shuffle = examples, seed, shuffle
        self._listed = listed or examples <= MOST_LISTED
        self._start, self._block = 0, np.zeros(0, np.intp)

    def __len__(self) -> int:
        return self._examples

    def __getitem__(self, positions: slice) -> Indices:
        start, stop, _ = positions.indices(self._examples)
        if not self._shuffle:
            return np.arange(start, stop)
        if self._listed:
            return self._list[start:stop]
        if not self._start <= start <= stop <= self._start + self._block.size:
            self._start, self._block = start, self._computed(start, min(max(stop, start + _BLOCK), self._examples))
        return self._block[start - self._start : stop - self._start]

    def at(self, position: int) -> int:
        return int(self[position : position + 1][0])

    @cached_property
    def _list(self) -> Indices:
        """RandomState, unlike Generator, gives the same in every version of NumPy."""
        return np.random.RandomState(self._seed).permutation(self._examples)

    def _computed(self, start: int, stop: int) -> Indices:
        """The network permutes a square of numbers. The few that land beyond the examples go through it again."""
        values = self._encrypted(np.arange(start, stop, dtype=np.uint64))
        while (beyond := np.flatnonzero(values >= self._examples)).size:
            values[beyond] = self._encrypted(values[beyond])
        return values.astype(np.intp)

    def _encrypted(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        side = np.uint64(math.isqrt(self._examples - 1) + 1)
        left, right = np.divmod(values, side)
        for key in _mixed(np.uint64(self._seed) + np.arange(_ROUNDS, dtype=np.uint64) * GOLDEN):
            left, right = right, (left + (_mixed(right ^ key) >> np.uint64(1))) % side
        return left * side + right
