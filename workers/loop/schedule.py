"""The number of steps that a schedule is to make, so that it follows the whole job's batches."""

import math
from typing import NamedTuple

_ROUNDING = 1e-6


class Tally(NamedTuple):
    """How a script has stepped a schedule in some batches. The shards add it up, once for each position."""

    workers: float = 0.0  # whose first batch of the epoch is among them
    batches: float = 0.0
    calls: float = 0.0
    gaps: float = 0.0  # between two calls of one worker
    gap_batches: float = 0.0


class Schedule:
    """One schedule's steps within an epoch, on one worker.

    A script may step it after each batch, or after every few, as under gradient accumulation. So each call stands for
    the job's batches since the last call, over this worker's. After the epoch all workers go on to the same count,
    which is known from the job's tally. That includes a worker who has had no batch.
    """

    def __init__(self) -> None:
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._made, self._due = 0, 0.0  # steps
        self._last = 0, 0.0  # this worker's batches and the job's, at the last call
        self._calls = self._gaps = self._gap_batches = 0  # since the last `take`

    def call(self, own_batches: int, job_batches: float) -> int:
        """The steps to make for a call of the script's, in the last of so many batches."""
        own, job = self._last
        gap, job_batches = own_batches - own, max(job_batches, job)
        self._due += (job_batches - job) / gap if gap else 1
        self._last, self._calls = (own_batches, job_batches), self._calls + 1
        if own:
            self._gaps, self._gap_batches = self._gaps + 1, self._gap_batches + gap
        return self._up_to(self._due)

    def take(self, *, first: bool) -> Tally:
        """The tally of the batch that has just ended."""
        tally = Tally(first, 1, self._calls, self._gaps, self._gap_batches)
        self._calls = self._gaps = self._gap_batches = 0
        return tally

    def end_epoch(self, job: Tally, batches: float) -> int:
        """The steps that are left to make, after an epoch of so many batches."""
        if not job.calls:
            return 0
        period = job.gap_batches / job.gaps if job.gaps else math.inf
        # Each worker ends with a part of a period, which one machine would have joined to the others.
        is_periodic = job.workers > 1 and 0 <= job.batches - job.calls * period < job.workers * period
        return self._up_to(batches / period if is_periodic else job.calls * batches / job.batches)

    def _up_to(self, due: float) -> int:
        steps = max(math.floor(due + _ROUNDING) - self._made, 0)
        self._made += steps
        return steps
