"""The open epoch's leases as the job's workers get them: who may take one, and at which batch size."""

from msgspec import structs

from heteps.coordinator.job import Job
from heteps.coordinator.leases import stragglers
from heteps.coordinator.leases.table import LeaseTable
from heteps.coordinator.membership.members import Member
from heteps.errors import ProtocolError
from heteps.protocol.messages.leases import EpochResult, Lease, RequestLease, Superseded


def lease(job: Job, worker: Member, request: RequestLease) -> Lease | EpochResult | None:
    """A worker's next lease, or the epoch's result. None means "not yet"."""
    if request.epoch >= len(job.epochs):
        raise ProtocolError(f"{worker.name} asks for a lease of an epoch that has not started.")
    leases = job.epochs[request.epoch]
    if (result := leases.record.result) is not None:
        is_current = leases.record.collective > job.model  # of the model that the servers hold
        if is_current and leases.is_new(worker.incarnation, request):
            _observe(job, worker, request)  # the step that was taken over says most about its pace
        return Superseded(*structs.astuple(result)) if is_current and leases is not job.epochs[-1] else result
    if worker.collective > leases.record.collective:  # a late duplicate: nobody would work on its lease
        raise ProtocolError(f"{worker.name} has left this epoch, so it gets no lease.")
    if is_new := leases.is_new(worker.incarnation, request):
        leases.hear(worker.incarnation, request)
        job.dirty |= leases.drained
        _observe(job, worker, request)
    if job.sizer.try_again(worker.name, job.now):
        leases.set_batches({})
    leases.clock.advance(job.now)
    if worker.incarnation not in leases.batches:
        job.size_batches()
        leases.set_batches({taker.incarnation: job.sizer.sizes[taker.name] for taker in takers(job, leases)})
    most = stragglers.most_batches(job, leases, worker)
    if granted := leases.lease(worker.incarnation, request, most):
        granted.lone = job.sizer.lone and len(job.batch_sizes) == 1 and leases.has_whole_batches(granted)
        granted.counted = leases.counted
        granted.give_up = not request.batches and stragglers.should_give_up(job, leases, worker)
        job.sizer.paces.note_step(worker.name, job.now)
    elif is_new and leases.exhausted and not leases.lock_step and most >= 1 and not leases.reviewed:
        job.dirty = leases.reviewed = True  # the first worker to be idle may take over at once
    return granted


def takers(job: Job, leases: LeaseTable) -> list[Member]:
    """The workers that can take leases of an epoch: those that have not gone on in the script."""
    return [worker for worker in job.membership.workers() if worker.collective <= leases.record.collective]


def review(job: Job, leases: LeaseTable, *, serving: bool = True) -> None:
    """Take back the leases of workers that have gone, have moved on in the script, or keep an idle one waiting.

    `serving` is false while the servers carry out a command, and so may be holding pushes.
    """
    leases.set_batches({})
    present = takers(job, leases)
    job.size_batches()
    stragglers.take_over(job, leases, present, serving=serving)
    job.sizer.attend({w.name for w in present if leases.has_heard(w.incarnation) or not w.straggler})
    job.batch_sizes |= job.sizer.sizes
    job.changes += leases.keep_only({taker.incarnation for taker in present})
    if not present and job.membership.workers():
        leases.abandon()


def _observe(job: Job, worker: Member, request: RequestLease) -> None:
    if worker.name not in job.sizer.sizes:
        job.size_batches()
    if job.sizer.observe(worker.name, request.batch, request.seconds, job.now, first=request.first):
        job.batch_sizes |= job.sizer.sizes
        job.epochs[-1].set_batches({})
    stragglers.classify(job, worker)
