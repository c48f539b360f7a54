"""The choice between async and local mode, from the step and link times that the workers have measured.

Workers first wait for each other, so that all measure at once, and then bring their measurements. The choice stands
for the whole job: a worker that comes late or resumes gets the mode that the model was declared with.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from heteps.config.units import show_bytes
from heteps.coordinator.job import Job
from heteps.coordinator.leases.shares import effective_workers
from heteps.coordinator.membership.members import Member
from heteps.errors import listed
from heteps.protocol.messages.local import MOST_MEASURED, Choice, ChooseMode, Chosen, Measurement
from heteps.protocol.messages.training import ModelSignature

# Async mode learns about as much from an example as one machine does. In local mode, n workers learn about
# n to the power of minus this as much.
_LOCAL_LOSS = 0.3
MOST_LOCAL_WORKERS = 8  # that have been found to help in local mode: 16 reach the same quality later
CLEAR_GAIN = 1.2  # that local mode must promise over async mode
LEAST_EXCHANGE_SECONDS = 0.005  # a shorter one is lost in the noise of a busy machine
_NOTICEABLE = 0.1  # of a step: with a shorter exchange the links do not matter to placement
_ALIKE = 2.0  # links whose rates differ by less count as equal, since two workers' probes may have shared one


def choose(job: Job, worker: Member, message: ChooseMode) -> Choice | None:
    """The mode, or the signal to measure. None means that other workers have yet to come."""
    number = message.collective
    if job.rollback:
        return None
    if known := _known(job, number):
        return known
    entry = number, message.measurement
    last = job.measurements.get(worker.info.instance_id)
    if last is None or last[0] < number or (last[1] is None and entry[1] is not None):
        job.measurements[worker.info.instance_id] = entry
    told = message.measurement is None and job.measuring == number
    if not told and job.membership.any_worker(partial(_is_awaited, job, message)):
        return None
    if message.measurement is None:
        job.changes, job.measuring = job.changes + (not told), number
        return Choice(number)
    measured = {instance: each for instance, (at, each) in job.measurements.items() if at == number and each}
    job.choice, job.measurements, job.measuring = _decide(job, number, measured), {}, -1
    job.changed()
    return job.choice


def awaited(job: Job, message: ChooseMode) -> str:
    """In words, which workers a parked request is waiting for."""
    what = "measure their steps and links" if message.measurement else "reach the same point of the script"
    names = (worker.name for worker in job.membership.workers() if _is_awaited(job, message, worker))
    return f"{listed(names) or 'the workers'} to {what}"


def local_worth(speeds: Sequence[float]) -> float:
    """What workers of these speeds learn from an example in local mode, as a rough fraction of one machine's."""
    workers = effective_workers(speeds)
    return float(min(workers, MOST_LOCAL_WORKERS) ** (1 - _LOCAL_LOSS) / workers)


def _is_awaited(job: Job, message: ChooseMode, worker: Member) -> bool:
    """One that has gone to the collective itself has another script, and the collective will say so."""
    number, measurement = job.measurements.get(worker.info.instance_id, (-1, None))
    has_come = number == message.collective and bool(measurement or not message.measurement)
    return worker.collective < message.collective and not has_come


def _known(job: Job, number: int) -> Choice | None:
    if number >= len(job.collectives):
        return job.choice if job.choice and job.choice.collective == number else None
    signature, source = job.collectives[number].signature, job.collectives[number].checkpoint
    recorded = signature.mode.name if isinstance(signature, ModelSignature) else "async"
    mode: Chosen = "local" if recorded == "local" else "async"
    if job.choice and (job.choice.collective, job.choice.mode) == (number, mode):
        return job.choice
    if recorded != mode:  # the declaration is refused, with both modes' names
        return Choice(number, mode)
    known = Choice(number, mode, f"Training in {mode} mode, as {source or 'the job'} does.")
    job.choice = known if number == job.model else job.choice
    return known


def _decide(job: Job, number: int, by_instance: Mapping[str, Measurement]) -> Choice:
    servers = {server.info.address: server for server in job.membership.servers()}
    hosts = {worker.info.instance_id: worker.info.host for worker in job.membership.workers()}
    measured = list(by_instance.values())
    cards = _cards([(hosts.get(instance), each) for instance, each in by_instance.items()], servers)
    exchanges = [_exchange_seconds(each, cards) for each in measured]
    timed = [
        (each.step_seconds, seconds) for each, seconds in zip(measured, exchanges, strict=True) if each.step_seconds
    ]
    required = next((each for each in measured if each.required), None)
    gain = _gain(timed) if timed and max(exchanges) >= LEAST_EXCHANGE_SECONDS else 0.0
    mode = (required and required.required) or ("local" if gain > CLEAR_GAIN else "async")
    if mode == "local" or any(seconds > _NOTICEABLE * step for step, seconds in timed):
        remote = {address for each in measured for address, link in each.links.items() if not link.loopback}
        for address in remote & servers.keys():
            servers[address].measured_bandwidth = float(f"{8 * cards[address]:.2g}")
            job.membership.updated(servers[address])
    if required and not required.because:
        return Choice(number, mode)
    if not any(each.links for each in measured):
        times = "the workers share memory with the servers"
    else:
        times = f"an exchange of the {show_bytes(measured[0].size)} of weights takes {_time(max(exchanges))}"
        times += f", and a step {_time(min(timed)[0])}" if timed else ""
    if required is None:
        return Choice(number, mode, f"Training in {mode} mode, since {times}.")
    reason = f"Training in {mode} mode, since {required.because}."
    if mode == "async" and gain > CLEAR_GAIN:
        reason += f' mode="local" would be about {gain:.1f} times as fast: {times}.'
    return Choice(number, mode, reason)


def _cards(measured: Sequence[tuple[str | None, Measurement]], servers: Mapping[str, Member]) -> dict[str, float]:
    """Each server's bytes a second: the best that a worker has seen, if possible one on another host.

    A server that none has measured counts as the best. `measured` has each worker's host.
    """
    best = {}
    for address, server in servers.items():
        seen = ((host != server.info.host, own.links[address].rate) for host, own in measured if address in own.links)
        best[address] = max(seen, default=(False, 0.0))[1]
    fastest = max(best.values(), default=0.0) or 1.0
    return {address: rate if 0 < rate * _ALIKE < fastest else fastest for address, rate in best.items()}


def _exchange_seconds(worker: Measurement, cards: Mapping[str, float]) -> float:
    """The time of a push and its reply in async mode, where each server has a part in proportion to its card."""
    links, total = {address: link for address, link in worker.links.items() if address in cards}, sum(cards.values())
    crossing = sum(worker.size * cards[address] / total / link.rate for address, link in links.items())
    crossing *= max(len(cards) / MOST_MEASURED, 1)  # the others are taken to be alike
    return 2 * crossing + max((link.round_trip for link in links.values()), default=0.0)


def _gain(timed: Sequence[tuple[float, float]]) -> float:
    """Local mode's speed at equal quality over async mode's, from each worker's seconds of a step and an exchange."""
    speeds = [1 / step for step, _ in timed]
    return sum(speeds) * local_worth(speeds) / sum(1 / (step + exchange) for step, exchange in timed)


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{float(f'{1000 * seconds:.2g}'):g} ms"
