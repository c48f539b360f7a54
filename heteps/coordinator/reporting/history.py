"""A job through time, for its report. Its size is bounded: intervals widen, and workers past the first are summed."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from operator import countOf
from typing import NamedTuple

from heteps.coordinator.membership.members import Member
from heteps.coordinator.reporting.speedup import Account, SpeedupLedger
from heteps.protocol import status

Sums = tuple[float, ...]  # examples, pushes, their staleness, examples whose loss is known, and their loss
Interval = dict[str, Sums]  # by worker

MOST_INTERVALS = 200
MOST_NAMED = 32  # of each role
MOST_STATES = 20  # of each member
_FIRST_WIDTH = 0.5
_LEAST_SECONDS_BETWEEN_RECORDS = 1.0
_ACCOUNTS_A_SECOND = 10_000  # that the coordinator sends to the servers, of about 250 bytes each
_OTHERS = ""
_COUNTED = ("examples", "pushes", "staleness")


class HistoryRecord(NamedTuple):
    """The state of a `HistoryRecorder`, without its intervals."""

    width: float
    intervals: int
    heard: dict[str, tuple[str | None, float, Sums]]  # each worker's process, when it was heard, and its counts
    named: dict[str, tuple[str, str]]  # each listed member's role and last process
    states: dict[str, tuple[tuple[float, str], ...]]
    accounts: Mapping[str, Account] = {}  # the journal of an earlier release has none


class HistoryRecorder:
    """A job's time series: what each worker has done in each interval, and when each member changed its state.

    Its `ledger` has the sums for the speed-up, which are recorded with it.
    """

    def __init__(self) -> None:
        self.restore(HistoryRecord(_FIRST_WIDTH, 0, {}, {}, {}), [])
        self._recorded, self._changed = -math.inf, False

    def hear(self, worker: Member, reading: Mapping[str, float], now: float) -> None:
        """What a worker has done since it was last heard is spread evenly over that time."""
        self.ledger.hear(worker.name, worker.info.instance_id, reading, now)
        counts = tuple(reading.get(key, 0) for key in _COUNTED)
        instance_id, since, before = self._heard.get(worker.name, (None, now, ()))
        if instance_id != worker.info.instance_id:
            since, before = now, ()
        self._heard[worker.name] = worker.info.instance_id, now, counts
        done = [new - old for new, old in zip_longest(counts, before, fillvalue=0)]
        if done[1] <= 0:
            return
        loss = worker.statistics.logs.get("loss")
        done += [done[0], done[0] * loss] if isinstance(loss, float) and math.isfinite(loss) else [0, 0]
        self.note_state(worker, now)
        self._spread(worker.name if worker.name in self._named else _OTHERS, done, min(since, now), now)

    def summary(self, now: float) -> status.History:
        """The history in the form of the report. A worker with no name stands for all those past the first."""
        width, intervals = self._width, self.intervals
        while now >= MOST_INTERVALS * width:
            width, intervals = 2 * width, _paired(intervals)
        intervals = intervals + [{}] * (math.ceil(now / width) - len(intervals))
        names = [name for name, (role, _) in self._named.items() if role == "worker"]
        names += [_OTHERS] if any(_OTHERS in interval for interval in intervals) else []
        nothing = (0.0,) * 5
        wholes = (_added(nothing, *interval.values()) for interval in intervals)
        return status.History(
            interval=width,
            loss=[float(f"{whole[4] / whole[3]:.5g}") if whole[3] else None for whole in wholes],
            workers=[_series(name, [interval.get(name, nothing) for interval in intervals]) for name in names],
            states={name: list(changes) for name, changes in self._states.items()},
        )

    def record(self, now: float, servers: int) -> HistoryRecord | None:
        """Its state for the job's record, about once an interval. Every server fetches that, so a large fleet waits."""
        sending = len(self._heard) * servers / _ACCOUNTS_A_SECOND
        if not self._changed or now - self._recorded < max(self._width, _LEAST_SECONDS_BETWEEN_RECORDS, sending):
            return None
        self._recorded, self._changed = now, False
        accounts = self.ledger.accounts
        return HistoryRecord(self._width, len(self.intervals), self._heard, self._named, self._states, accounts)

    def restore(self, record: HistoryRecord, intervals: list[Interval]) -> None:
        self._width, count, self._heard, self._named, self._states, accounts = record
        self.intervals, self.ledger = intervals[:count], SpeedupLedger(accounts)

    def note_state(self, member: Member, now: float) -> None:
        """Record a member's state if it has changed, or if another process has taken the member's name."""
        name, role, instance_id = member.name, member.info.role, member.info.instance_id
        known, changes = self._named.get(name), self._states.get(name, ())
        if not instance_id or (known and known[1] == instance_id and changes[-1][1] == member.state):
            return
        roles = (other for other, _ in self._named.values())
        if not known and (len(self._named) >= 2 * MOST_NAMED or countOf(roles, role) >= MOST_NAMED):
            return
        if known and known[1] != instance_id and changes[-1][1] not in ("lost", "left"):  # it was never missed
            changes += ((round(now, 3), "lost"),)
        changes += ((round(now, 3), member.state),)
        self._named[name], self._changed = (role, instance_id), True
        self._states[name] = (changes[0], *changes[1:][1 - MOST_STATES :])

    def _spread(self, name: str, sums: list[float], start: float, stop: float) -> None:
        while stop >= MOST_INTERVALS * self._width:
            self._width, self.intervals = 2 * self._width, _paired(self.intervals)
        width, self._changed = self._width, True
        first = int(start / width)
        last = max(math.ceil(stop / width) - 1, first)
        self.intervals += [{} for _ in range(len(self.intervals), last + 1)]
        for index in range(first, last + 1):
            overlap = min(stop, (index + 1) * width) - max(start, index * width)
            part, interval = overlap / (stop - start) if last > first else 1.0, self.intervals[index]
            interval[name] = _added(interval.get(name, ()), tuple(part * value for value in sums))


def _added(*sums: Sums) -> Sums:
    return tuple(map(sum, zip_longest(*sums, fillvalue=0.0)))


def _paired(intervals: list[Interval]) -> list[Interval]:
    pairs = zip(intervals[::2], [*intervals[1::2], {}], strict=False)
    return [{name: _added(a.get(name, ()), b.get(name, ())) for name in a | b} for a, b in pairs]


def _series(name: str, sums: list[Sums]) -> status.WorkerHistory:
    return status.WorkerHistory(
        name=name or None,
        examples=[round(each[0], 2) for each in sums],
        staleness=[round(each[2] / each[1], 2) if each[1] else None for each in sums],
    )
