"""Sets of whole numbers, kept as half-open ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

from heteps.protocol.messages.base import Range


class RangeSet:
    """A set of integers, kept as sorted half-open ranges. Touching ranges merge, so a full set stays small."""

    def __init__(self, ranges: Iterable[Sequence[int]] = ()) -> None:
        self._edges: list[int] = []  # start, stop, start, stop, ... ascending
        for start, stop in ranges:
            self.add(start, stop)

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            left, right = bisect_left(self._edges, start), bisect_right(self._edges, stop)
            self._edges[left:right] = [start][left % 2 :] + [stop][right % 2 :]

    def overlap(self, start: int, stop: int) -> int:
        """How many numbers of the range are in the set."""
        left, right = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        if left == right:  # no edge lies within it
            return (stop - start) * (left % 2)
        inside = [start] * (left % 2) + self._edges[left:right] + [stop] * (right % 2)
        return sum(inside[1::2]) - sum(inside[::2])

    def ranges(self) -> list[Range]:
        return list(zip(self._edges[::2], self._edges[1::2], strict=True))

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])


def gaps(sets: Sequence[RangeSet], wanted: RangeSet) -> list[Range]:
    """The ranges of `wanted` that any of `sets` lacks, cut so that each set has all of a range or none of it."""
    edges = sorted({edge for each in (*sets, wanted) for span in each.ranges() for edge in span})
    return [span for span in pairwise(edges) if wanted.overlap(*span) and not all(each.overlap(*span) for each in sets)]


def common(sets: Sequence[RangeSet]) -> list[Range]:
    """The ranges that all of `sets` have."""
    edges = sorted({edge for each in sets for span in each.ranges() for edge in span})
    return RangeSet(span for span in pairwise(edges) if all(each.overlap(*span) for each in sets)).ranges()
