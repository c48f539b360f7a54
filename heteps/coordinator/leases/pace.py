"""How long each worker's steps take, and which workers are far slower than the rest."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

SLOW = 2.6  # a worker is slow if its step takes so many times as long as the typical one
_SLOW_AT_FIRST = 2 * SLOW  # and so many if that is its first, which varies more
_REST_STEPS = 60  # a worker that has been given no step for the time of so many is tried again
_JUMPS = 64  # the changes in time from one step to the next, from which the noise is judged
_LEAST_JUMPS = 6
_NOISE_MARGIN = 2.5  # median jumps
_REFRESH = 8  # the typical worker is found again once one worker in so many has reported


@dataclass
class _Pace:
    """One worker's last reports: the mean seconds of a step in each, scaled to the batch size of the last."""

    batch: int
    seconds: list[float]
    first: float | None  # the time of its first step, which may include compiling
    stepped: float  # when it was last given a step, or has reported one


class Typical(NamedTuple):
    """The worker in the middle of a fleet: half of all examples are trained in steps no longer than its own."""

    seconds: float  # of a step
    speed: float  # examples a second
    first: float  # seconds of its first step
    total: float  # the speed of the whole fleet
    noise: float  # the factor by which chance may make a worker's steps seem longer


class Paces:
    """An estimate of each worker's step time, which is there from its first step on.

    It is the shorter of the last two reports, so one stall, or one trace for a new batch size, makes no worker slow.
    A first step is judged against the typical worker's first step, since all of those may include compiling.
    """

    def __init__(self) -> None:
        self._paces: dict[str, _Pace] = {}
        self._jumps: deque[float] = deque(maxlen=_JUMPS)  # as logarithms
        self._sizes: Mapping[str, int] = {}
        self._present: Collection[str] | None = None
        self._typical: Typical | None = None
        self._reports = math.inf  # since `_typical` was found

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Take the batch sizes that the estimates are to be for."""
        self._sizes, self._reports = sizes, math.inf

    def among(self, present: Collection[str]) -> None:
        """Compare workers with these only, since the others take no leases at the moment."""
        if present != self._present:
            self._present, self._reports = present, math.inf

    def observe(self, worker: str, batch: int, seconds: Sequence[float], now: float, *, first: bool) -> None:
        """Take the times of a worker's last steps. `first` says that its process has made none before."""
        mean, last = max(fmean(seconds), 1e-9), self._paces.get(worker)
        steps = [max(step, 1e-9) for step in seconds[-_LEAST_JUMPS:]]
        if len(steps) == 1 and last and last.batch == batch and len(last.seconds) > 1:
            steps.append(last.seconds[-1])
        self._jumps.extend(abs(math.log(one / other)) for one, other in pairwise(steps))
        if first or last is None:
            self._paces[worker] = _Pace(batch, [mean], mean if first else None, now)
        else:
            self._paces[worker] = _Pace(batch, [last.seconds[-1] * batch / last.batch, mean], last.first, now)
        self._reports += 1

    def note_step(self, worker: str, now: float) -> None:
        if pace := self._paces.get(worker):
            pace.stepped = now

    def rested(self, worker: str, now: float) -> bool:
        """Whether a worker has had no step for so long that it is worth finding out if it is still slow."""
        pace = self._paces.get(worker)
        return pace is not None and now - pace.stepped > _REST_STEPS * self.seconds(worker)

    @property
    def typical(self) -> Typical | None:
        """None until some worker has timed a step."""
        if self._reports * _REFRESH >= len(self._sizes):
            self._typical, self._reports = self._find_typical(), 0
        return self._typical

    def seconds(self, worker: str) -> float:
        """The time of a worker's step. Until there is good evidence, it is taken to be the typical one."""
        pace, typical = self._paces.get(worker), self.typical
        if typical is None:
            return 0.0
        if pace and len(pace.seconds) > 1:
            return self._measured(worker)
        if pace and pace.first and pace.first > _SLOW_AT_FIRST * typical.first:
            # The part of it that was no compiling: as much as of the typical one, or all that compiling cannot explain.
            part = max(typical.seconds / typical.first, 1 - _SLOW_AT_FIRST * typical.first / pace.first)
            return self._measured(worker) * min(part, 1.0)
        return typical.seconds

    def speed(self, worker: str) -> float:
        """Its examples a second. There must be a `typical` worker."""
        pace = self._paces.get(worker)
        return (self._sizes[worker] or (pace.batch if pace else 1)) / self.seconds(worker)

    def ratio(self, worker: str) -> float:
        """The time of its step over the typical one."""
        return self.seconds(worker) / typical.seconds if (typical := self.typical) else 1.0

    def exceeds(self, worker: str, ratio: float) -> bool:
        """Whether a worker's `ratio` is greater than this by more than chance could make it."""
        return self.ratio(worker) > ratio * typical.noise if (typical := self.typical) else False

    def _measured(self, worker: str) -> float:
        pace = self._paces[worker]
        return min(pace.seconds) * (self._sizes.get(worker) or pace.batch) / pace.batch

    def _find_typical(self) -> Typical | None:
        names = [name for name in self._present or self._sizes if name in self._paces and self._sizes.get(name)]
        times = sorted((self._measured(name), name) for name in names)
        total, passed = sum(self._sizes[name] / seconds for seconds, name in times), 0.0
        noise = math.exp(_NOISE_MARGIN * median(self._jumps)) if len(self._jumps) >= _LEAST_JUMPS else 2.0
        for seconds, name in times:
            passed += (speed := self._sizes[name] / seconds)
            if 2 * passed >= total:
                return Typical(seconds, speed, self._paces[name].first or seconds, total, noise)
        return None
