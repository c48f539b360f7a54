"""The open epoch's leases as the job's workers get them: who may take one, and at which batch size."""

from heteps.coordinator.job import Job
from heteps.coordinator.leases.table import LeaseTable
from heteps.coordinator.membership.members import Member
from heteps.errors import ProtocolError
from heteps.protocol.messages.leases import EpochResult, Lease, RequestLease


def lease(job: Job, worker: Member, request: RequestLease) -> Lease | EpochResult | None:
    """A worker's next lease, or the epoch's result. None means "not yet"."""
    if request.epoch >= len(job.epochs):
        raise ProtocolError(f"{worker.name} asks for a lease of an epoch that has not started.")
    leases = job.epochs[request.epoch]
    if leases.record.result is not None:
        return leases.record.result
    if worker.collective > leases.record.collective:  # a late duplicate: nobody would work on its lease
        raise ProtocolError(f"{worker.name} has left this epoch, so it gets no lease.")
    if leases.hear(worker.incarnation, request):
        job.dirty |= leases.drained
        if job.sizer.observe(worker.name, request.batch, request.seconds, job.now):
            leases.batches = {}
    if worker.incarnation not in leases.batches:
        job.size_batches()
        leases.batches = {taker.incarnation: job.sizer.sizes[taker.name] for taker in takers(job, leases)}
    if granted := leases.lease(worker.incarnation, request, leases.batches):
        granted.lone = job.sizer.lone and len(job.batch_sizes) == 1 and leases.has_whole_batches(granted)
        granted.counted = leases.counted
    return granted


def takers(job: Job, leases: LeaseTable) -> list[Member]:
    """The workers that can take leases of an epoch: those that have not gone on in the script."""
    return [worker for worker in job.membership.workers() if worker.collective <= leases.record.collective]


def review(job: Job, leases: LeaseTable) -> None:
    """Take back the leases of workers that have gone, or have moved on in the script."""
    leases.batches, present = {}, takers(job, leases)
    job.changes += leases.keep_only({taker.incarnation for taker in present})
    if not present and job.membership.workers():
        leases.abandon()
