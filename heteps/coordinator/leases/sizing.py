"""Each worker's batch size, from its group's settings or from its measured speed."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

from heteps.config.cluster import WorkerGroup
from heteps.coordinator.leases.pace import SLOW, Paces, Typical
from heteps.errors import HetepsError
from heteps.optimizers.batches import batch_sizes, by_measured_speed, least_batch, split
from heteps.protocol.messages.training import ModelSignature

WINDOW_SECONDS = 1.0
WINDOW_STEPS = 5
TOLERANCE = 1.15  # the longest step time over the shortest
GAIN = 1.08  # by how much new sizes must promise to lower that ratio
MOST_STEPS = 100  # of each worker, that a window remembers
_SLOW_IF_SET = 10.0
_SMALL_PART = 5  # of a round of sync mode is so many times smaller than an equal one


class BatchSizer:
    """The batch size of each worker for one declared model, which follows the times of their steps.

    Each change costs the workers a trace. So one window of steps only names the slowest and the fastest worker,
    and sizes change if the next window confirms that pair: in a large fleet some pair always differs by chance.
    A worker that is far slower than the rest is sized at once, since its steps would take too long to fill a window.
    """

    def __init__(self, model: ModelSignature) -> None:
        self.sizes: dict[str, int] = {}
        self.paces = Paces()
        self.smallest: set[str] = set()  # the workers whose measured speed has given them the least size
        self._left_out: set[str] = set()  # in sync or bounded mode, since the others would wait for them
        self._away: set[str] = set()  # in sync mode, the stragglers that could not take their part of a round
        self._reference = model.reference
        self._sync = model.mode.name == "sync"
        self._bound = (model.mode.max_staleness or 0) * model.reference if model.mode.name == "bounded" else math.inf
        self._local = model.mode.name == "local"  # where a worker's speed shows in its number of steps
        self._cut = "free" if self._sync else "given" if self._local and model.batches == "free" else model.batches
        self._groups: Mapping[str, WorkerGroup] = {}
        self._speeds: dict[str, float] = {}
        self._seconds: dict[str, list[float]] = {}  # of the workers whose speed is measured
        self._short: set[str] = set()  # those of them that have made too few steps in this window
        self._since: float | None = None
        self._suspects: tuple[str, str] | None = None

    @property
    def lone(self) -> bool:
        """Whether there is one worker, at the reference batch."""
        return len(self.sizes) == 1 and self._reference in self.sizes.values()

    def admit(self, groups: Mapping[str, WorkerGroup]) -> None:
        """Size the batches of these workers, which are all that there are now."""
        if groups.keys() != self._groups.keys():
            if self._local:
                groups = {name: group.model_copy(update={"speed": None}) for name, group in groups.items()}
            self._groups, self._away = groups, self._away if groups.keys() - self._away else set()
            self._resize({name: speed for name, speed in self._speeds.items() if name in groups})

    def attend(self, present: set[str]) -> None:
        """Take the workers that can be given a step at the moment."""
        self.paces.among(present)
        away = self._groups.keys() - present if self._sync else set()
        if present and (away != self._away or present <= self._left_out):
            self._away, self._left_out = away, self._left_out if present - self._left_out else set()
            self._resize(self._speeds)

    def check(self) -> None:
        """Refuse settings that cannot be honoured."""
        for name, group in self._groups.items() if self._cut == "whole" else ():
            if batch_sizes({name: group}, self._reference)[name] != self._reference:
                raise HetepsError(
                    f"{name} has a batch_size or max_batch_size, but the batches of a custom loop, or batches "
                    "that differ in shape, cannot be cut. Remove the key: a faster worker takes more batches."
                )
        if self._sync and (most := sum(self.sizes.values())) < self._reference:
            raise HetepsError(
                f"In sync mode batch_size={self._reference} is split among the workers, whose max_batch_size "
                f"adds up to {most}. Lower the first, or raise the second."
            )

    def allows(self, worker: str, batch: int) -> bool:
        """Whether a worker may be given a batch of this size."""
        return batch <= (self._groups[worker].max_batch_size or batch)

    def lags(self, worker: str) -> bool:
        """Whether a worker's step is so long that the others might be better off without it.

        One with the least size adds so little that any longer step is too long. In sync and bounded mode, where one
        that lags gets no steps at all, the part that a user has set for it counts for more.
        """
        group = self._groups[worker]
        limit = _SLOW_IF_SET if (self._sync or self._bound < math.inf) and (group.batch_size or group.speed) else SLOW
        return self.paces.ratio(worker) > TOLERANCE if worker in self.smallest else self.paces.exceeds(worker, limit)

    def observe(self, worker: str, batch: int, seconds: Sequence[float], now: float, *, first: bool = False) -> bool:
        """Take the times of a worker's last steps, and resize if they have drifted apart. Returns whether it did."""
        if not (seconds and batch):
            return False
        self.paces.observe(worker, batch, seconds, now, first=first)
        return self._shrink(worker) or self._fill_window(worker, batch, seconds, now)

    def try_again(self, worker: str, now: float) -> bool:
        """Let a worker in that has long been left out. Returns whether sizes have changed."""
        if worker not in self._left_out or not self.paces.rested(worker, now):
            return False
        self._left_out.remove(worker)
        self._resize(self._speeds)
        return True

    def _shrink(self, worker: str) -> bool:
        """Size a worker that lags by its pace, and leave it out if it would still hold the others up."""
        paces, before = self.paces, self.sizes
        if not (typical := paces.typical) or worker in self._left_out:
            return False
        if worker in self._seconds and worker not in self.smallest and self.lags(worker):
            speeds = {n: paces.speed(n) if self.lags(n) else before[n] / typical.seconds for n in self._seconds}
            self._resize(self._speeds | speeds)
        if self.lags(worker) if self._sync else self._crowds(worker, typical):
            self._left_out.add(worker)
            self._resize(self._speeds)
        return self.sizes != before

    def _crowds(self, worker: str, typical: Typical) -> bool:
        """Whether a slow worker's steps would take turns from faster ones, under the bound on staleness.

        A step's staleness counts the steps in flight at its start, and as many again that start while it lasts.
        """
        if self._bound == math.inf or worker not in self._speeds:
            return False
        if typical.speed <= SLOW * typical.noise * max(self.paces.speed(worker), self._speeds[worker]):
            return False
        return 2 * (sum(self.sizes.values()) - self.sizes[worker]) > self._bound

    def _fill_window(self, worker: str, batch: int, seconds: Sequence[float], now: float) -> bool:
        if worker not in self._seconds or batch != self.sizes[worker]:
            return False
        if self._since is None:
            self._since = now
        self._seconds[worker] = [*self._seconds[worker], *(max(step, 1e-9) for step in seconds)][-MOST_STEPS:]
        if len(self._seconds[worker]) >= WINDOW_STEPS:
            self._short.discard(worker)
        if now - self._since < WINDOW_SECONDS or not all(n in self.smallest and self.lags(n) for n in self._short):
            return False
        times = {name: median(steps) for name, steps in self._seconds.items() if name not in self._short}
        if not times or not times.keys() >= set(self._suspects or ()):
            self._suspects = None
            self._new_window()
            return False
        speeds = self._speeds | {name: self.sizes[name] / time for name, time in times.items()}
        sizes, spread = self._sized(speeds), _spread(times.values())
        promised = _spread([max(sizes[name], 1) / speeds[name] for name in times])
        suspects, self._suspects = self._suspects, None
        slow, fast = suspects or (max(times, key=times.__getitem__), min(times, key=times.__getitem__))
        apart = times[slow] > TOLERANCE * times[fast] and spread > GAIN * promised
        if apart and not _beyond_noise(self._seconds, slow, fast):
            self._suspects, self._since = suspects, now  # the window goes on, until it has enough steps to tell
            return False
        if apart and suspects:
            self._resize(speeds)
            return True
        self._suspects = (slow, fast) if apart else None
        self._new_window()
        return False

    def _resize(self, speeds: dict[str, float]) -> None:
        if not self._groups.keys() - self._left_out - self._away:
            self._left_out = set()
        self.sizes, self._speeds, self._suspects = self._sized(speeds), speeds, None
        least = self._reference / len(self.sizes) / _SMALL_PART if self._sync else least_batch(self._reference)
        self.smallest = {name for name in speeds if self.sizes[name] <= least < self._reference}
        self.paces.resize(self.sizes)
        self._new_window()

    def _new_window(self) -> None:
        names = [
            name for name, group in self._groups.items() if self.sizes[name] and not (group.batch_size or group.speed)
        ]
        self._seconds = {name: [] for name in names} if self._cut == "free" and len(names) > 1 else {}
        self._short, self._since = set(self._seconds), None

    def _sized(self, speeds: Mapping[str, float]) -> dict[str, int]:
        if self._cut == "whole":
            return dict.fromkeys(self._groups, self._reference)
        caps = {name: group.max_batch_size for name, group in self._groups.items() if group.max_batch_size}
        absent = dict.fromkeys((self._left_out | self._away) & self._groups.keys(), 0)
        speeds = {name: speed for name, speed in speeds.items() if name not in absent}
        if not self._sync:
            sizes = batch_sizes(self._groups, self._reference)
            return sizes | by_measured_speed(speeds, self._reference, caps) | absent
        uncapped = {name: group.model_copy(update={"max_batch_size": None}) for name, group in self._groups.items()}
        parts = batch_sizes(uncapped, self._reference) | by_measured_speed(speeds, self._reference, {})
        return parts | split(self._reference, {n: part for n, part in parts.items() if n not in absent}, caps) | absent


def _spread(times: Collection[float]) -> float:
    return max(times) / min(times)


def _beyond_noise(seconds: Mapping[str, Sequence[float]], slow: str, fast: str) -> bool:
    """Whether two workers' medians differ by more than three standard errors."""
    jumps = [abs(math.log(one / other)) for steps in seconds.values() for one, other in pairwise(steps)]
    # The standard error of a median is 1.31 median jumps from step to step, over the root of the count.
    error = 1.31 * median(jumps) * math.sqrt(1 / len(seconds[slow]) + 1 / len(seconds[fast]))
    return math.log(median(seconds[slow]) / median(seconds[fast])) > 3 * error
