"""The steps that a worker has made in local mode, for as long as some shard lacks them."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heteps.protocol.messages.base import Range
from heteps.protocol.messages.local import Trained
from heteps.protocol.ranges import RangeSet
from heteps.workers.exchange import Update
from heteps.workers.leases import Batch


@dataclass
class _Run:
    """Consecutive steps of one lease, or of none, between which no fragment was read."""

    lease: tuple[int, int] | None  # its epoch, and its end
    start: int
    stop: int
    last: int = 0  # the number of its last step
    examples: int = 0
    step_examples: int = 0
    counted: int = 0
    inexact: int = 0
    metrics: NDArray[np.float64] | None = None

    def extend(self, other: "_Run") -> None:
        self.stop, self.last = other.stop, other.last
        self.examples += other.examples
        self.step_examples += other.step_examples
        self.counted += other.counted
        self.inexact += other.inexact
        if other.metrics is not None:
            self.metrics = other.metrics if self.metrics is None else self.metrics + other.metrics

    def goes_on_with(self, other: "_Run") -> bool:
        return (self.lease, self.stop) == (other.lease, other.start)


class Steps(NamedTuple):
    """What the steps in one change stand for, as `PushChange` has it."""

    examples: int
    step_examples: int
    epoch: int | None
    trained: list[Trained]


class StepLog:
    """A worker's steps, numbered from 1, of which each push takes those since its fragment's last."""

    def __init__(self) -> None:
        self.count = 0
        self._runs: deque[_Run] = deque()
        self._read_at = 0

    def add(self, update: Update, batch: Batch | None) -> None:
        self.count += 1
        run = _Run(None, 0, 0, self.count, update.examples, update.step_examples or update.examples)
        if batch:
            run.lease, run.start, run.stop = (batch.epoch.number, batch.epoch.lease_end), batch.start, batch.stop
            run.counted, run.inexact = batch.size * update.counts, run.examples if batch.epoch.uneven else batch.inexact
            run.metrics = np.frombuffer(update.metrics, "<f8") if update.metrics else None
        if self._runs and self._runs[-1].last > self._read_at and self._runs[-1].goes_on_with(run):
            self._runs[-1].extend(run)
        else:
            self._runs.append(run)

    def since(self, step: int, *, metrics: bool) -> Steps:
        """The steps after that one, for a fragment that is read now."""
        self._read_at, joined = self.count, list[_Run]()
        for run in (run for run in self._runs if run.last > step):
            if not (joined and joined[-1].goes_on_with(run)):
                joined.append(_Run(run.lease, run.start, run.start))
            joined[-1].extend(run)
        trained = [
            Trained(*(run.start, run.stop, run.examples, run.counted, run.inexact), _sums(run) if metrics else b"")
            for run in joined
            if run.lease
        ]
        epoch = next((run.lease[0] for run in joined if run.lease), None)
        return Steps(sum(run.examples for run in joined), sum(run.step_examples for run in joined), epoch, trained)

    def positions(self) -> list[Range]:
        return RangeSet((run.start, run.stop) for run in self._runs).ranges()

    def forget(self, up_to: int) -> None:
        while self._runs and self._runs[0].last <= up_to:
            self._runs.popleft()


def _sums(run: _Run) -> bytes:
    return b"" if run.metrics is None else run.metrics.tobytes()
