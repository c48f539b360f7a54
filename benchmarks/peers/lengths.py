"""The length of run that reaches a held-out loss, where each run has a whole schedule of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import mean, stdev
from typing import NamedTuple

LADDER = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96)  # epochs


class Bracket(NamedTuple):
    """Two neighbours on the ladder. The shorter run misses the target, and the longer one reaches it.

    `above` and `below` hold each seed's loss, less that of one machine with the same seed.
    """

    short: int
    long: int
    above: Sequence[float]
    below: Sequence[float]

    @property
    def epochs(self) -> float:
        """Where the mean loss meets the target, interpolated in the logarithm of the length."""
        return self.short * math.pow(self.long / self.short, self._part)

    @property
    def error(self) -> float | None:
        """The standard error of `epochs` over the seeds, as a fraction of it."""
        if len(self.above) < 2:
            return None
        gaps = [above + self._part * (below - above) for above, below in zip(self.above, self.below, strict=True)]
        slope = (mean(self.above) - mean(self.below)) / math.log(self.long / self.short)
        return stdev(gaps) / math.sqrt(len(gaps)) / slope

    @property
    def _part(self) -> float:
        return mean(self.above) / (mean(self.above) - mean(self.below))


def bracket(gaps: Callable[[int], Sequence[float]], guess: float) -> Bracket | None:
    """Walk the ladder from the length nearest to `guess`. `gaps` trains each seed, and gives its loss less the target.

    There is none if no two lengths enclose the target, or a run diverges.
    """
    start = min(range(len(LADDER)), key=lambda index: abs(math.log(LADDER[index] / guess)))
    last = gaps(LADDER[start])
    missed = mean(last) > 0
    for before, epochs in pairwise(LADDER[start:] if missed else LADDER[start::-1]):
        if (mean(found := gaps(epochs)) > 0) != missed:
            pair = Bracket(before, epochs, last, found) if missed else Bracket(epochs, before, found, last)
            return pair if math.isfinite(mean(pair.above)) else None
        last = found
    return None


def equivalent_epochs(curve: Mapping[int, float], loss: float) -> float:
    """The epochs that one machine needs for `loss`, by its `curve`. Its end pieces go on in straight lines."""
    pieces = list(pairwise(sorted(curve.items())))
    (short, worse), (long, better) = next((piece for piece in pieces if piece[1][1] < loss), pieces[-1])
    return short * math.pow(long / short, (worse - loss) / (worse - better))
