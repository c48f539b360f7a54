"""A job's speed-up: its examples a second over those of its fastest worker alone.

A worker's speed alone is its examples over its seconds of input and compute. The job's seconds run from the first push
of any worker to the end of the last exchange, less the script's serial work, which one machine would do too. Each
process's first push is left out, since its step may have compiled, and its meter has not timed it.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Mapping
from operator import add, itemgetter, sub
from typing import NamedTuple

from heteps.coordinator.reporting.gauges import GRAIN_SECONDS, WINDOW_SECONDS, Reading
from heteps.protocol.status import PHASES

_ENOUGH_STEPS = 10  # of a worker, to even out their times
_LEAST_STEPS = 2  # of the busiest worker, for any figure
_LEAST_SECONDS = 3.0  # for the figure of a running job, whose workers' last steps are not heard of yet


class Work(NamedTuple):
    """What a worker has done between its first push and its last. The phases are in seconds."""

    examples: float = 0.0
    steps: float = 0.0
    alone: float = 0.0  # input and compute
    exchange: float = 0.0
    waiting: float = 0.0
    other: float = 0.0

    @classmethod
    def of(cls, reading: Reading) -> "Work":
        loading, compute, *rest = (reading.get(f"trained {phase}", 0.0) for phase in PHASES)
        examples = reading.get("examples", 0) - reading.get("first examples", 0)
        return cls(examples, reading["pushes"] - 1, loading + compute, *rest)

    @property
    def seconds(self) -> float:
        return self.alone + self.exchange + self.waiting + self.other

    def plus(self, more: "Work") -> "Work":
        return Work(*map(add, self, more))

    def since(self, earlier: "Work") -> "Work":
        return Work(*map(sub, self, earlier))


class Account(NamedTuple):
    """The work of one worker, over all the processes that have had its name. Times are on the job's clock."""

    instance_id: str = ""  # of its last process
    first_push: float = math.inf  # of that process
    current: Work = Work()  # of that process
    total: Work = Work()
    start: float = math.inf
    end: float = -math.inf
    serial: float = 0.0  # the job's seconds of serial work, up to the last that this worker has done
    serial_end: float = -math.inf  # when that was over


class _Totals(NamedTuple):
    """A job's seconds of training and each worker's work, at one moment."""

    seconds: float
    work: Mapping[str, Work]


_NOTHING = _Totals(0.0, {})


class SpeedupLedger:
    """The accounts of a job's workers. Those outlive the coordinator, and the window for a recent figure does not."""

    def __init__(self, accounts: Mapping[str, Account]) -> None:
        self.accounts = dict(accounts)
        self._serial = sorted((each.serial_end, each.serial) for each in accounts.values() if each.serial)
        self._window = deque([_NOTHING])
        self._sampled = -math.inf

    def hear(self, name: str, instance_id: str, reading: Reading, now: float) -> None:
        if not reading.get("pushes"):
            return
        if now - self._sampled >= GRAIN_SECONDS:
            self._sampled = now
            self._slide_window()
        account, current = self.accounts.get(name, Account()), Work.of(reading)
        if account.instance_id != instance_id:
            account = account._replace(first_push=math.inf, current=Work())
        # The reading that has travelled fastest tells best when the first push was.
        first_push = min(account.first_push, now - sum(reading.get(phase, 0.0) for phase in PHASES))
        last_push, done = first_push + current.seconds, current.since(account.current)
        serial, serial_end = account.serial, account.serial_end
        if done.other > 0:
            serial, serial_end = max(serial, self._serial_until(last_push - done.seconds)) + done.other, last_push
            if account.serial:
                del self._serial[bisect_left(self._serial, (account.serial_end, account.serial))]
            insort(self._serial, (serial_end, serial))
        start = min(account.start, first_push)
        end = last_push + reading.get("exchange", 0.0) - current.exchange  # the last epoch's end follows the last push
        total = account.total.plus(done)
        self.accounts[name] = Account(instance_id, first_push, current, total, start, end, serial, serial_end)

    def whole(self) -> float | None:
        """The speed-up of the whole job, or None if it has made too few steps."""
        return _speedup(_NOTHING, self._totals())

    def recent(self) -> float | None:
        """The speed-up in the last seconds of training. It stands still while the script does other work."""
        totals = self._totals()
        return _speedup(self._window[0], totals) if totals.seconds >= _LEAST_SECONDS else None

    def _serial_until(self, time: float) -> float:
        """The serial work that was over by then. It adds up where workers take turns, and not where they overlap."""
        return max(map(itemgetter(1), self._serial[: bisect_right(self._serial, (time, math.inf))]), default=0.0)

    def _totals(self) -> _Totals:
        accounts = self.accounts.values()
        if not accounts:
            return _NOTHING
        span = max(each.end for each in accounts) - min(each.start for each in accounts)
        seconds = span - max(each.serial for each in accounts)
        return _Totals(seconds, {name: each.total for name, each in self.accounts.items()})

    def _slide_window(self) -> None:
        window, totals = self._window, self._totals()
        if totals.work != window[-1].work:
            window.append(totals)
        while len(window) > 1 and _enough(window[1], totals):
            window.popleft()


def _between(first: _Totals, last: _Totals) -> _Totals:
    work = {name: each.since(first.work.get(name, Work())) for name, each in last.work.items()}
    # What one worker does aside while another trains is not serial work.
    stepping = max((each.alone + each.exchange for each in work.values()), default=0.0)
    return _Totals(max(last.seconds - first.seconds, stepping), work)


def _enough(first: _Totals, last: _Totals) -> bool:
    seconds, work = _between(first, last)
    return seconds >= WINDOW_SECONDS and any(each.steps >= _ENOUGH_STEPS for each in work.values())


def _speedup(first: _Totals, last: _Totals) -> float | None:
    """A worker that has made far fewer steps than others is not taken for the fastest: it may have been lucky."""
    seconds, work = _between(first, last)
    most = max((each.steps for each in last.work.values()), default=0.0)
    timed = (work[name] for name, each in last.work.items() if each.steps >= min(_ENOUGH_STEPS, most / 2))
    fastest = max((each.examples / each.alone for each in timed if each.steps > 0 and each.alone > 0), default=0.0)
    if most < _LEAST_STEPS or fastest <= 0:
        return None
    return float(f"{sum(each.examples for each in work.values()) / seconds / fastest:.4g}")
