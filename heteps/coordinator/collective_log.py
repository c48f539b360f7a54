"""The log of the collectives that a job has opened, which workers that start late or resume replay."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

from msgspec import Struct, msgpack, structs

from heteps.coordinator.collectives import Collective
from heteps.protocol.messages.training import BarrierSignature

_LONGEST_PATTERN = 8
_LEAST_FOLDED = 2 * _LONGEST_PATTERN


class Run(Struct, array_like=True):
    """Consecutive collectives: a single one, or barriers that repeat a pattern. Checkpoints store it."""

    first: int  # its number
    length: int
    pattern: list[Collective]  # each with the job's pushes at the end of the run
    grown: int  # the number of the last collective before which those have grown, or else `first`

    @property
    def stop(self) -> int:
        return self.first + self.length

    @property
    def is_single(self) -> bool:
        return self.length == len(self.pattern) == 1

    def at(self, number: int) -> Collective:
        return self.pattern[(number - self.first) % len(self.pattern)]

    def extend(self, following: Collective) -> None:
        """Add the next collective, which is like the one that the pattern has in its place."""
        if following.broadcast.pushes > self.pattern[0].broadcast.pushes:
            self.grown = self.stop
            for each in self.pattern:
                each.broadcast.pushes = following.broadcast.pushes
        self.length += 1


class CollectiveLog:
    """The collectives by number, in a run-length encoding: a barrier at every step takes no more room than one.

    A collective that carries a value of its own stays as it is, since a worker that replays it must get that value.
    """

    def __init__(self, runs: list[Run] | None = None) -> None:
        self.runs = runs or []
        self._unrecorded = 0  # the first run that may have changed

    def __len__(self) -> int:
        return self.runs[-1].stop if self.runs else 0

    def __getitem__(self, number: int) -> Collective:
        """A negative number counts from the end."""
        number += len(self) if number < 0 else 0
        return self.run_of(number).at(number)

    def run_of(self, number: int) -> Run:
        if not 0 <= number < len(self):
            raise IndexError(number)
        return self.runs[self._index(number)]

    def stored(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Collective]]:
        """The collectives in a range, with their numbers. Of a pattern it gives only the first round there."""
        stop = len(self) if stop is None else stop
        for run in self.runs[self._index(start) : self._index(stop) + 1]:
            first = max(run.first, start)
            yield from ((n, run.at(n)) for n in range(first, min(first + len(run.pattern), run.stop, stop)))

    def has_trained(self, start: int, stop: int) -> bool:
        """Whether an epoch has started in a range of collectives, or pushes have come between two of them."""
        pushes = 0
        for run in self.runs:
            pushes, before = max(pushes, run.pattern[0].broadcast.pushes), pushes
            if start < run.grown < stop and pushes > before:
                return True
        return any(each.opens_epoch for _, each in self.stored(start, stop))

    def agrees_with(self, earlier: "CollectiveLog") -> bool:
        """Whether this log has the collective that an earlier one ends with."""
        count = len(earlier)
        return not count or (count <= len(self) and _content(self[count - 1]) == _content(earlier[-1]))

    def append(self, collective: Collective) -> None:
        """Add a collective. The one before it is final from now on."""
        if self.runs and self.runs[-1].is_single and _may_repeat(self[-1]):
            self._fold()
        self.runs.append(Run(len(self), 1, [collective], len(self)))

    def truncate(self, number: int) -> None:
        """Forget the collectives from this number on."""
        self.runs = [run for run in self.runs if run.first < number]
        for run in self.runs[-1:]:
            run.length = number - run.first
        self._unrecorded = 0

    def take_unrecorded(self) -> list[tuple[int, Run]]:
        """The runs that may have changed since the last call, each with its index. The last one always may."""
        first, self._unrecorded = self._unrecorded, max(len(self.runs) - 1, 0)
        return list(enumerate(self.runs[first:], first))

    def _index(self, number: int) -> int:
        return max(bisect_right(self.runs, number, key=attrgetter("first")) - 1, 0)

    def _fold(self) -> None:
        """Let the last collective join the run before it, or form a run with the single ones before it."""
        runs, last = self.runs, self[-1]
        if len(runs) > 1 and not runs[-2].is_single and _key(runs[-2].at(runs[-1].first)) == _key(last):
            runs.pop()
            runs[-1].extend(last)
        elif period := _period(tail := runs[-_LEAST_FOLDED:]):
            first, barriers = tail[0].first, [each.pattern[0] for each in tail]
            counts = [each.broadcast.pushes for each in barriers]
            for each in barriers:
                each.broadcast.pushes = max(counts)
            runs[-_LEAST_FOLDED:] = [Run(first, len(tail), barriers[:period], first + counts.index(max(counts)))]
        self._unrecorded = min(self._unrecorded, len(runs) - 1)


def _period(runs: list[Run]) -> int:
    """The length of the shortest pattern that enough single collectives repeat, or 0."""
    if len(runs) < _LEAST_FOLDED or not all(run.is_single and _may_repeat(run.pattern[0]) for run in runs):
        return 0
    keys = [_key(run.pattern[0]) for run in runs]
    return next((n for n in range(1, _LONGEST_PATTERN + 1) if keys[n:] == keys[:-n]), 0)


def _may_repeat(collective: Collective) -> bool:
    is_barrier = isinstance(collective.signature, BarrierSignature)
    return is_barrier and not collective.error and collective.result is not None and not collective.result.changed


def _key(barrier: Collective) -> object:
    """What two barriers share if one can stand for the other."""
    return barrier.signature, barrier.chief_task, barrier.result, barrier.checkpoint, _content(barrier)


def _content(collective: Collective) -> bytes:
    """The encoded broadcast of a collective. That of a barrier is without the pushes, which a run does not keep."""
    broadcast = collective.broadcast
    if isinstance(collective.signature, BarrierSignature):
        broadcast = structs.replace(broadcast, chief=structs.replace(broadcast.chief, pushes=0), pushes=0)
    return msgpack.encode(broadcast)
