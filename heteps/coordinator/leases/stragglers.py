"""The policy that keeps a slow worker from slowing the job: what it may be leased, and when that is taken over.

A takeover is the same as for a lost worker. The holder is fenced, the shards say what they lack of its lease, and that
is leased again. The holder then joins again by itself. Meanwhile it is a straggler, which collectives do not wait for.
In local mode a takeover would train steps twice, so only a worker that has stalled meets one.
"""

import math
from typing import NamedTuple

from heteps.config.deadlines import PARK_SECONDS
from heteps.coordinator.job import Job
from heteps.coordinator.leases.pace import SLOW, Typical
from heteps.coordinator.leases.table import Holding, LeaseTable
from heteps.coordinator.membership.members import Member
from heteps.optimizers.staleness import TOO_STALE_BATCHES, TOO_STALE_SPANS
from heteps.protocol.messages.leases import Reach

_SERVER_SECONDS = 1.5 * PARK_SECONDS  # a server that is not heard for longer may be what the workers wait for
_STALE_MARGIN = 0.8  # of the staleness at which shards refuse a push


class _Patience(NamedTuple):
    """How late a worker may be before the job goes on without it."""

    seconds: float
    factor: float  # times what it was expected to take


_WORKER = _Patience(1.0, SLOW)
_CHIEF = _Patience(3.0, 10.0)  # another worker then becomes chief, and files are written on that one's machine


def most_batches(job: Job, leases: LeaseTable, worker: Member) -> float:
    """How many steps a worker can be leased without holding the others up. With less than 1 it gets none."""
    paces, name = job.sizer.paces, worker.name
    if not job.sizer.sizes[name]:
        return 0.0
    # In async mode a worker that only seems slow loses little: its last step of the epoch.
    lags = job.sizer.lags(name) or (not leases.lock_step and paces.ratio(name) > SLOW)
    if not (lags and (typical := paces.typical)):
        return math.inf
    # The examples that the others train during one of its steps.
    passing = max(paces.seconds(name) * (typical.total - paces.speed(name)), 1.0)
    spans = TOO_STALE_SPANS * typical.total * typical.seconds
    fresh = passing <= _STALE_MARGIN * max(TOO_STALE_BATCHES * job.signature.reference, spans)
    most = leases.headroom(_expected_size(job, leases)) / passing if fresh else 0.0
    return max(most, paces.rested(name, job.now))


def classify(job: Job, worker: Member) -> None:
    """Note whether a worker that has just been heard is a straggler, and what the status is to say of it."""
    sizer, name = job.sizer, worker.name
    typical, slow = sizer.paces.typical, _is_slow(job, worker)
    slowdown = (
        typical.speed / sizer.paces.speed(name)
        if typical and (slow or name in sizer.smallest or not sizer.sizes[name])
        else 0.0
    )
    worker.slowdown = float(f"{slowdown:.2g}") if slowdown > SLOW else None
    worker.straggler = slow and slowdown > _patience(job, worker).factor


def take_over(job: Job, leases: LeaseTable, takers: list[Member], *, serving: bool) -> None:
    """Go on without the workers that an idle one would have to wait for."""
    paces = job.sizer.paces
    leases.clock.advance(job.now)
    leases.clock.running = serving and all(job.now - s.seen < _SERVER_SECONDS for s in job.membership.servers())
    idle = [taker for taker in takers if taker.incarnation in leases.waiting]
    if not (idle and leases.clock.running and (typical := paces.typical)):
        return
    fastest, now = max(idle, key=lambda taker: paces.speed(taker.name)), leases.clock.seconds
    speed = paces.speed(fastest.name)
    for worker in takers:
        if holding := leases.holding(worker.incarnation):
            expected = max(holding.steps * paces.seconds(worker.name), holding.examples / speed)
            rewind = _rewind_seconds(leases.waiting.get(fastest.incarnation, Reach()), holding)
            overdue = _overdue(job, worker, now - holding.since - rewind, expected, typical)
            if job.is_local:
                late = overdue = overdue and _stalled(job, worker, now - holding.since, typical)
            else:
                late = overdue or (not rewind and _outpaced(job, leases, worker, holding, speed))
            fits = job.signature.mode.name != "sync" or job.sizer.allows(fastest.name, holding.lease.batch)
            if late and fits and worker is not fastest and leases.take_over(worker.incarnation, fastest.incarnation):
                job.membership.renew(worker)
                worker.straggler |= overdue
                job.changed()
        elif worker.collective < leases.record.collective and not leases.has_heard(worker.incarnation):
            worker.straggler |= _overdue(job, worker, now, 0.0, typical)  # it has joined late, and is replaying


def should_give_up(job: Job, leases: LeaseTable, worker: Member) -> bool:
    """Whether a worker in local mode is to leave the rest of its file to a far faster one that is idle."""
    paces, holding = job.sizer.paces, leases.holding(worker.incarnation)
    if not (leases.waiting and holding and _is_slow(job, worker)):
        return False
    idle = [other for other in job.membership.workers() if other.incarnation in leases.waiting]
    return bool(idle) and _outpaced(job, leases, worker, holding, max(paces.speed(other.name) for other in idle))


def _stalled(job: Job, worker: Member, elapsed: float, typical: Typical) -> bool:
    """Whether a worker in local mode has long made no step, and has had no reply."""
    pace = worker.statistics.pace
    usual = typical.first + (pace.step_seconds + pace.round_seconds if pace else 0.0)
    return min(elapsed, job.now - worker.active) > max(job.deadlines.lost, _CHIEF.factor * usual)


def _rewind_seconds(reach: Reach, holding: Holding) -> float:
    """The most that an idle worker needs to go back to a lease: reading takes no longer than training did.

    Without a fault no example is given up for speed, so where it cannot go back, the job waits.
    """
    if reach.kept <= min((start for start, stop in holding.ranges if start < stop), default=0):
        return 0.0
    return holding.since if reach.reopens else math.inf


def _overdue(job: Job, worker: Member, elapsed: float, expected: float, typical: Typical) -> bool:
    """Any step may have to be compiled again, as the first was."""
    patience = _patience(job, worker)
    return elapsed > max(patience.seconds, patience.factor * (expected + typical.first))


def _outpaced(job: Job, leases: LeaseTable, worker: Member, holding: Holding, speed: float) -> bool:
    """Whether a worker is known to be slow, and is not just about to finish, while a far faster one is idle."""
    paces = job.sizer.paces
    if not _is_slow(job, worker) or speed <= SLOW * paces.speed(worker.name) or not leases.exhausted:
        return False
    left = holding.since + holding.steps * paces.seconds(worker.name) - leases.clock.seconds
    assert paces.typical
    return bool(leases.signature.unit) or abs(left) > max(holding.examples / speed, paces.typical.seconds) * SLOW


def _is_slow(job: Job, worker: Member) -> bool:
    return job.sizer.paces.ratio(worker.name) > SLOW and job.sizer.lags(worker.name)


def _patience(job: Job, worker: Member) -> _Patience:
    return _CHIEF if worker is job.membership.live_chief() else _WORKER


def _expected_size(job: Job, leases: LeaseTable) -> int:
    """The positions that the data had in the epoch before, if a worker found its end there."""
    before = job.epochs[leases.number - 1].record if leases.number else None
    return before.size if before and before.ran_out and before.collective > job.model else 0
