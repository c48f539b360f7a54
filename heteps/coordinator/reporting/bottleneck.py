"""The diagnosis of a job's bottleneck: one sentence that says what holds the job back, and what would help."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from heteps.config.units import show_bandwidth
from heteps.coordinator.leases.shares import effective_workers
from heteps.coordinator.mode_choice import MOST_LOCAL_WORKERS
from heteps.errors import listed
from heteps.protocol.status import STEP_PHASES, Bottleneck, ServerStatus, Status, WorkerStatus

_STRAGGLING = 0.2  # of their time: how much longer the others wait than the one that they wait for
_WORTH_MENTIONING = 0.25
_MOST = 0.5
_FULL = 0.7  # of a declared bandwidth, or of a server's time
_NAMES_SHOWN = 3
_FEED = "prefetch or cache the data, or read it in parallel"
_LOCAL = 'use mode="local"'
_LONGER = "make epochs longer"


class _Finding(NamedTuple):
    """A bottleneck, and its remedies with the best first."""

    kind: str
    what: str
    remedies: Sequence[str]

    @property
    def text(self) -> str:
        *others, last = self.remedies
        return f"{self.what}: {', '.join([*others, f'or {last}']) if others else last}."


def diagnose(status: Status, silent: Sequence[str]) -> Bottleneck | None:
    """None until a worker has trained. `silent` are members that have not been heard lately, and are not yet lost."""
    workers = status.workers
    if silent and any(worker.pushes for worker in workers):
        what = f"{_names(silent)} {'has' if len(silent) == 1 else 'have'} stopped answering"
        remedy = f"check {_names(silent)}" if status.slower_than_alone else None
        return Bottleneck(
            kind="silence", text=f"{what}: check the process, its machine and its network.", remedy=remedy
        )
    slow = [worker for worker in workers if worker.slowdown and worker.state != "lost"]
    # A slow worker that is given no steps waits for the others, which says nothing about them.
    measured = [w for w in workers if w.time and not (w.slowdown and sum(map(w.share, STEP_PHASES)) < _MOST)]
    if not measured:
        return None
    found, remedy = _bottleneck(status, measured), None
    if status.slower_than_alone:
        # Input, compute and work between epochs take one machine as long, so they never make a job the slower.
        remedy = (_against_overhead(status, measured) if found.kind in ("input", "other") else found.remedies)[0]
    return Bottleneck(kind=found.kind, text=f"{found.text} {_slow(slow)}" if slow else found.text, remedy=remedy)


def _slow(workers: list[WorkerStatus]) -> str:
    """The job does not wait for these, so they are no bottleneck. But they are of little use."""
    least, one = min(worker.slowdown or 0.0 for worker in workers), len(workers) == 1
    causes = {_largest(worker) if worker.time else None for worker in workers}
    cause = f" (slow {causes.pop()})" if len(causes) == 1 and None not in causes else ""
    return (
        f"{_names(worker.name for worker in workers)} {'is' if one else 'are at least'} {least:,g} times slower than "
        f"the others{cause}, and {'gets' if one else 'get'} only the steps that nobody has to wait for."
    )


def _bottleneck(status: Status, measured: list[WorkerStatus]) -> _Finding:
    shares = {phase: _mean(measured, phase) for phase in STEP_PHASES}
    busiest = max(measured, key=lambda worker: worker.share("other"))
    shares["other"], shares["waiting"] = busiest.share("other"), fmean(_idle(measured))
    largest = max(shares, key=shares.__getitem__)
    if largest == "other":
        what = f"Work outside training is the bottleneck ({shares['other']:.0%} of the time of {busiest.name})"
        return _Finding("other", what, ["validate or save less often", _LONGER])
    if straggler := _straggler(status, measured):
        return straggler
    if largest == "waiting":
        return _waiting(status, shares["waiting"])
    if largest == "compute":
        for phase in ("input", "exchange"):
            if some := [worker for worker in measured if worker.share(phase) > _MOST]:
                return _input(some, measured) if phase == "input" else _exchange(status, some, measured)
        return _compute(status, measured, shares)
    most = [worker for worker in measured if _largest(worker) == largest] or measured
    return _input(most, measured) if largest == "input" else _exchange(status, most, measured)


def _straggler(status: Status, workers: list[WorkerStatus]) -> _Finding | None:
    least = min(worker.share("waiting") for worker in workers)
    waiting = [worker for worker in workers if worker.share("waiting") >= least + _STRAGGLING]
    if status.mode not in ("sync", "bounded") or not waiting:
        return None
    slow = sorted((worker for worker in workers if worker not in waiting), key=lambda w: w.share("waiting"))
    cause = _largest(slow[0])
    remedies = {
        "input": [_FEED],
        "compute": ["give slow workers smaller batches"],
        "exchange": [*_local(status, slow), "get slow workers a faster link"],
    }[cause]
    return _Finding(
        "straggler",
        f"Slow {cause} on {_names(worker.name for worker in slow)} is the bottleneck (the rest wait "
        f"{_mean(waiting, 'waiting'):.0%} of their time)",
        [*remedies, 'use mode="async"' if status.mode == "sync" else "raise max_staleness"],
    )


def _waiting(status: Status, share: float) -> _Finding:
    network = [] if _link_kinds(status.workers) == {"shm"} else ["use a faster network"]
    reason, remedies = {
        "sync": ("at every step", ["use a larger batch_size", 'mode="async"']),
        "bounded": ("at every step", ["raise max_staleness", 'use mode="async"']),
        "local": ("at epochs' ends", [_LONGER, *network]),
    }.get(status.mode, ("at epochs' ends and for the coordinator", [_LONGER, "batches larger"]))
    return _Finding("waiting", f"Waiting {reason} is the bottleneck ({share:.0%} of the workers' time)", remedies)


def _input(some: list[WorkerStatus], workers: list[WorkerStatus]) -> _Finding:
    return _Finding("input", f"Input is the bottleneck ({_part(some, workers, 'input')})", [_FEED])


def _compute(status: Status, workers: list[WorkerStatus], shares: dict[str, float]) -> _Finding:
    """Advises more workers only where nothing that is measured speaks against them."""
    second = max(("input", "exchange", "waiting"), key=shares.__getitem__)
    detail = f", against {shares[second]:.0%} for {second}" if shares[second] >= _WORTH_MENTIONING else ""
    fleet = effective_workers([worker.rate or 0.0 for worker in workers])
    unsplit = any(worker.time and worker.time["input"] is None for worker in workers)
    overhead = shares["exchange"] + shares["waiting"]
    if status.slower_than_alone or overhead >= _WORTH_MENTIONING * (1 - shares["other"]):
        remedies = _against_overhead(status, workers)
    elif status.mode == "local" and round(fleet) >= MOST_LOCAL_WORKERS:
        remedies = [f"use faster workers, since local mode gains little from more than {MOST_LOCAL_WORKERS}"]
    elif full := [each.name for each in status.servers if max(each.load or 0, _filled(each, workers)) >= _FULL]:
        remedies = [f"add servers first, since there is little room on {_names(full)}"]
    elif status.shares_cores:
        remedies = ["use more machines", "faster ones"]
    elif all(worker.devices for worker in workers):
        remedies = ["add workers", "use faster ones"]
    else:
        remedies = ["add workers on other machines", "use faster ones"]
    what = f"Compute{', with loading data,' if unsplit else ''} is the bottleneck"
    return _Finding("compute", f"{what} ({_part(workers, workers, 'compute')}{detail})", remedies)


def _against_overhead(status: Status, workers: list[WorkerStatus]) -> Sequence[str]:
    """The remedies for exchange or for waiting, whichever costs more. One machine would have neither."""
    exchange, idle = [worker.share("exchange") for worker in workers], _idle(workers)
    training = 1 - max(worker.share("other") for worker in workers)
    lacking = 1 - (status.speedup or 0.0) if status.slower_than_alone else 0.0
    if max(map(sum, zip(exchange, idle, strict=True))) < _MOST * lacking * training:  # those do not explain it
        return ["keep the fastest worker in the job from start to end"]
    if sum(exchange) >= sum(idle):
        most = [worker for worker in workers if worker.share("exchange") >= _MOST * max(exchange)]
        return _exchange(status, most, workers).remedies
    return (_straggler(status, workers) or _waiting(status, fmean(idle))).remedies


def _exchange(status: Status, some: list[WorkerStatus], workers: list[WorkerStatus]) -> _Finding:
    """Blames a server if most requests in flight are being handled there, and otherwise the network."""
    part, serving = _part(some, workers, "exchange"), [server for server in status.servers if server.traffic]
    exchanging, is_local = sum(worker.share("exchange") for worker in workers), status.mode == "local"
    if is_local:  # most requests travel while the workers compute, so a queue says nothing
        busy = [server for server in serving if (server.load or 0) >= _FULL]
    else:
        busy = [server for server in serving if (server.queue or 0) > _MOST * exchanging]
    fewer = _LONGER if is_local else "use larger batches"  # for fewer exchanges that a worker waits for
    if busy:
        what = (
            f"Applying pushes on {_names(server.name for server in busy)} is the bottleneck (load "
            f"{max(server.load or 0 for server in busy):.0%}; exchange takes {part})"
        )
        return _Finding("server", what, ["add servers or cores", fewer])
    kinds, detail = _link_kinds(some), f"exchange takes {part}"
    if kinds == {"shm"}:
        what = f"Handing over {'weights' if is_local else 'gradients'} is the bottleneck ({detail})"
        return _Finding("link", what, [fewer, "leave the servers more free cores"])
    network, faster, smaller = "The network", "use a faster network", "use larger batches or HETEPS_COMPRESSION"
    fullest = max(serving, key=lambda server: _filled(server, workers), default=None)
    if fullest and fullest.bandwidth and (filled := _filled(fullest, workers)) >= _FULL:
        network, faster = f"The network of {fullest.name}", "add servers"
        detail = f"{filled:.0%} of its {show_bandwidth(fullest.bandwidth)}; {detail}"
    elif "grpc" in kinds:
        faster, smaller = "let workers reach the servers' direct socket in place of gRPC", fewer
    remedies = [_LONGER, faster] if is_local else [*_local(status, some), faster, smaller]
    return _Finding("link", f"{network} is the bottleneck ({detail})", remedies)


def _local(status: Status, workers: list[WorkerStatus]) -> list[str]:
    """Local mode as a remedy for these workers' links, if the job can use it and they cross a network."""
    return [] if status.tables or _link_kinds(workers) == {"shm"} else [_LOCAL]


def _link_kinds(workers: list[WorkerStatus]) -> set[str]:
    return {kind for worker in workers for kind in worker.links.values()}


def _filled(server: ServerStatus, workers: list[WorkerStatus]) -> float:
    """The fraction of its declared bandwidth that a server uses, in the busier direction. Shared memory uses none."""
    traffic = server.traffic
    if not (traffic and server.bandwidth) or all(worker.links.get(server.name) == "shm" for worker in workers):
        return 0.0
    return 8 * max(traffic.received, traffic.sent) / server.bandwidth


def _idle(workers: list[WorkerStatus]) -> list[float]:
    """Each worker's share of waiting, less that for work between epochs: whatever one does there, all wait for."""
    serial = max(worker.share("other") for worker in workers)
    return [worker.share("waiting") + worker.share("other") - serial for worker in workers]


def _part(some: list[WorkerStatus], workers: list[WorkerStatus], phase: str) -> str:
    whose = "the workers' time" if len(some) == len(workers) else f"the time of {_names(w.name for w in some)}"
    return f"{_mean(some, phase):.0%} of {whose}"


def _largest(worker: WorkerStatus) -> str:
    return max(STEP_PHASES, key=worker.share)


def _mean(workers: list[WorkerStatus], phase: str) -> float:
    return fmean(worker.share(phase) for worker in workers)


def _names(names: Iterable[str]) -> str:
    return listed(names, _NAMES_SHOWN)
