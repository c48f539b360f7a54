"""A worker's part in one epoch: its lease, cut into batches, and the times of its steps."""

import math
from typing import NamedTuple

from heteps.protocol.messages.base import Range
from heteps.protocol.messages.leases import EpochResult, Lease, RequestLease
from heteps.protocol.messages.training import Broadcast, EpochSignature

LEASE_SECONDS = 0.5  # of work: the coordinator stays off the path of each step, and little is redone after a fault
_MOST_TIMES = 50


class Batch(NamedTuple):
    """A range of positions in an epoch's order, which one step trains on."""

    epoch: "Epoch"
    start: int
    stop: int
    full: bool  # it has this worker's batch size
    lone: bool  # one worker at the reference batch: even a short batch takes a full step, as it does in Keras
    round: Range | None  # in sync mode
    inexact: int = 0  # as in `Loaded`

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def progress(self) -> int:
        """The examples that the job has counted in this epoch, as far as this worker has heard."""
        return self.round[0] if self.round else self.epoch.counted + self.epoch.unpushed


class Epoch:
    """An epoch as one worker sees it. The lease holds only while the worker has the `incarnation` that took it."""

    def __init__(
        self, signature: EpochSignature, opened: Broadcast, step_seconds: float | None, incarnation: int
    ) -> None:
        self.signature, self.number, self.seed = signature, opened.epoch, opened.chief.seed
        self.opened, self.listed = opened, opened.chief.listed
        self.incarnation = incarnation
        self.step_seconds = step_seconds  # the last measure of it, if there is one
        self.counted = 0  # examples of the whole job that count towards its iterations, as last heard
        self.unpushed = 0  # and those that this worker has only accumulated so far
        self.seen = 0  # those that this worker's weights are known to hold
        self.result: EpochResult | None = None
        self.stop = False  # set it to end the epoch early for every worker
        self.lease_end = self._next = self._sequence = 0
        self._steps = 0  # that are left before the coordinator is asked again
        self._lease = Lease((0, 0), 0)
        self._end: int | None = None  # of the data, if this worker has found it
        self._told: tuple[bool, int | None] = (False, None)
        self._started: float | None = None
        self._seconds: list[float] = []

    @property
    def uneven(self) -> bool:
        """Whether some shards have applied this worker's last lease before."""
        return self._lease.uneven

    @property
    def batch_size(self) -> int:
        return self._lease.batch

    @property
    def rest(self) -> Range | None:
        """What is left of the lease."""
        return (self._next, self.lease_end) if self._next < self.lease_end else None

    @property
    def has_news(self) -> bool:
        """Whether the coordinator has yet to hear that the epoch is to stop, or where the data ends."""
        return self._told != (self.stop, self._end)

    @property
    def is_due(self) -> bool:
        """Whether the worker has made all the steps that it last asked for."""
        return self._steps <= 0

    def time_step(self, now: float) -> None:
        """Note that a step has ended, whether its push was applied or not."""
        if self._started is not None:
            self._seconds.append(now - self._started)
            self._started = None

    def skip_timing(self) -> None:
        """Leave the step in hand out of the times."""
        self._started = None

    def request(self) -> RequestLease | None:
        """What to ask of the coordinator, if the lease has no more to give.

        A file may take long, so the coordinator is told of the progress in it as often as of other leases.
        """
        goes_on = self._next < self.lease_end and not self.has_news
        if goes_on and not (self.signature.unit and self.is_due):
            return None
        request = self.next_request()
        request.rest = self._next if goes_on else None
        return request

    def next_request(self) -> RequestLease:
        """A request for another lease, with the times of the steps since the last."""
        seconds, self._seconds, first = self._seconds[-_MOST_TIMES:], [], self.step_seconds is None
        if seconds:
            self.step_seconds = max(sum(seconds) / len(seconds), 1e-6)
        self._sequence, self._told = self._sequence + 1, (self.stop, self._end)
        self._steps = math.ceil(LEASE_SECONDS / (self.step_seconds or LEASE_SECONDS))
        request = RequestLease(self.number, self._sequence, self._steps, *self._told, self.seen, self._lease.batch)
        request.seconds, request.first = seconds, first
        return request

    def retract(self, request: RequestLease) -> None:
        """Keep the times in a request that the coordinator has refused, for the next one."""
        self._seconds, self.step_seconds = [*request.seconds], None if request.first else self.step_seconds

    def end_at(self, position: int) -> None:
        """Note that the data has no example from here on."""
        self._end = min(position, position if self._end is None else self._end)
        self._next, self._started = self.lease_end, None

    def accept(self, lease: Lease) -> None:
        self._lease, (self._next, self.lease_end), self.counted = lease, lease.range, max(self.counted, lease.counted)

    def forfeit(self, incarnation: int) -> None:
        """Drop the lease, which the coordinator has taken back from a worker that had to join again."""
        self.incarnation, self.seen, self._next = incarnation, 0, self.lease_end

    def give_up(self) -> None:
        """Leave the rest of the lease to others, after the batch in hand."""
        self.lease_end = self._next

    def batch(self, now: float) -> Batch:
        lease, start = self._lease, self._next
        self._next, self._steps = min(start + lease.batch, self.lease_end), self._steps - 1
        full = self._next - start == lease.batch
        self._started = now if full else None
        return Batch(self, start, self._next, full, lease.lone, lease.round)

    def shortened(self, batch: Batch, size: int) -> Batch:
        """The batch with at most `size` positions: the data may end inside it."""
        if size >= batch.size:
            return batch
        self._next, self._started = batch.start + size, None
        return batch._replace(stop=self._next, full=False)

    def with_rest(self, batch: Batch) -> Batch:
        """The batch, stretched over what is left of the lease: a file has ended."""
        self._next, self._started = self.lease_end, None
        return batch._replace(stop=self._next)
