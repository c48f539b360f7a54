"""The diagnosis of a job's bottleneck: one sentence that says what holds the job back, and what would help."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from heteps.config.units import show_bandwidth
from heteps.errors import listed
from heteps.protocol.status import STEP_PHASES, Bottleneck, ServerStatus, Status, WorkerStatus

_STRAGGLING = 0.2  # of their time: how much longer the others wait than the one that they wait for
_WORTH_MENTIONING = 0.25
_MOST = 0.5
_FULL = 0.7  # of a declared bandwidth
_NAMES_SHOWN = 3
_FEED = "prefetch or cache the data, or read it in parallel"


def diagnose(status: Status, silent: Sequence[str]) -> Bottleneck | None:
    """None until a worker has trained. `silent` are members that have not been heard lately, and are not yet lost."""
    workers = status.workers
    if silent and any(worker.pushes for worker in workers):
        what = f"{_names(silent)} {'has' if len(silent) == 1 else 'have'} stopped answering"
        return Bottleneck(kind="silence", text=f"{what}: check the process, its machine and its network.")
    slow = [worker for worker in workers if worker.slowdown and worker.state != "lost"]
    # A slow worker that is given no steps waits for the others, which says nothing about them.
    measured = [w for w in workers if w.time and not (w.slowdown and sum(map(w.share, STEP_PHASES)) < _MOST)]
    if not measured:
        return None
    found = _bottleneck(status.mode, status.servers, measured)
    return Bottleneck(kind=found.kind, text=f"{found.text} {_slow(slow)}") if slow else found


def _slow(workers: list[WorkerStatus]) -> str:
    """The job does not wait for these, so they are no bottleneck. But they are of little use."""
    least, one = min(worker.slowdown or 0.0 for worker in workers), len(workers) == 1
    causes = {_largest(worker) if worker.time else None for worker in workers}
    cause = f" (slow {causes.pop()})" if len(causes) == 1 and None not in causes else ""
    return (
        f"{_names(worker.name for worker in workers)} {'is' if one else 'are at least'} {least:,g} times slower than "
        f"the others{cause}, and {'gets' if one else 'get'} only the steps that nobody has to wait for."
    )


def _bottleneck(mode: str, servers: Sequence[ServerStatus], measured: list[WorkerStatus]) -> Bottleneck:
    shares = {phase: _mean(measured, phase) for phase in STEP_PHASES}
    # Whatever one worker does between epochs, the others wait for.
    busiest = max(measured, key=lambda worker: worker.share("other"))
    shares["other"] = busiest.share("other")
    shares["waiting"] = _mean(measured, "waiting") + _mean(measured, "other") - shares["other"]
    largest = max(shares, key=shares.__getitem__)
    if largest == "other":
        return Bottleneck(
            kind="other",
            text=f"Work outside training is the bottleneck ({shares['other']:.0%} of the time of {busiest.name}): "
            "validate or save less often, or make epochs longer.",
        )
    if mode != "async" and (straggler := _straggler(mode, measured)):
        return straggler
    if largest == "waiting":
        return _waiting(mode, shares["waiting"])
    if largest == "compute":
        for phase in ("input", "exchange"):
            if some := [worker for worker in measured if worker.share(phase) > _MOST]:
                return _input(some, measured) if phase == "input" else _exchange(servers, some, measured)
        return _compute(measured, shares)
    most = [worker for worker in measured if _largest(worker) == largest] or measured
    return _input(most, measured) if largest == "input" else _exchange(servers, most, measured)


def _straggler(mode: str, workers: list[WorkerStatus]) -> Bottleneck | None:
    least = min(worker.share("waiting") for worker in workers)
    waiting = [worker for worker in workers if worker.share("waiting") >= least + _STRAGGLING]
    if not waiting:
        return None
    slow = sorted((worker for worker in workers if worker not in waiting), key=lambda w: w.share("waiting"))
    cause, remedy = {
        "input": ("input", _FEED),
        "compute": ("compute", "give slow workers smaller batches"),
        "exchange": ("exchange", "get slow workers a faster link"),
    }[_largest(slow[0])]
    loosen = 'use mode="async"' if mode == "sync" else "raise max_staleness"
    return Bottleneck(
        kind="straggler",
        text=f"Slow {cause} on {_names(worker.name for worker in slow)} is the bottleneck (the rest wait "
        f"{_mean(waiting, 'waiting'):.0%} of their time): {remedy}, or {loosen}.",
    )


def _waiting(mode: str, share: float) -> Bottleneck:
    reason, remedy = {
        "sync": ("at every step", 'use a larger batch_size, or mode="async"'),
        "bounded": ("at every step", 'raise max_staleness, or use mode="async"'),
    }.get(mode, ("at epochs' ends and for the coordinator", "make epochs longer, or batches larger"))
    return Bottleneck(
        kind="waiting", text=f"Waiting {reason} is the bottleneck ({share:.0%} of the workers' time): {remedy}."
    )


def _input(some: list[WorkerStatus], workers: list[WorkerStatus]) -> Bottleneck:
    return Bottleneck(kind="input", text=f"Input is the bottleneck ({_part(some, workers, 'input')}): {_FEED}.")


def _compute(workers: list[WorkerStatus], shares: dict[str, float]) -> Bottleneck:
    second = max(("input", "exchange", "waiting"), key=shares.__getitem__)
    detail = f", against {shares[second]:.0%} for {second}" if shares[second] >= _WORTH_MENTIONING else ""
    unsplit = any(worker.time and worker.time["input"] is None for worker in workers)
    return Bottleneck(
        kind="compute",
        text=f"Compute{', with loading data,' if unsplit else ''} is the bottleneck "
        f"({_part(workers, workers, 'compute')}{detail}): add workers, or use faster ones.",
    )


def _exchange(servers: Sequence[ServerStatus], some: list[WorkerStatus], workers: list[WorkerStatus]) -> Bottleneck:
    """Blames a server if most requests in flight are being handled there, and otherwise the network."""
    part, serving = _part(some, workers, "exchange"), [server for server in servers if server.traffic]
    exchanging = sum(worker.share("exchange") for worker in workers)
    if busy := [server for server in serving if (server.queue or 0) > _MOST * exchanging]:
        return Bottleneck(
            kind="server",
            text=f"Applying pushes on {_names(server.name for server in busy)} is the bottleneck (load "
            f"{max(server.load or 0 for server in busy):.0%}; exchange takes {part}): "
            "add servers or cores, or use larger batches.",
        )
    for server in sorted(serving, key=_filled, reverse=True)[:1]:
        if server.bandwidth and _filled(server) >= _FULL:
            return Bottleneck(
                kind="link",
                text=f"The network of {server.name} is the bottleneck ({_filled(server):.0%} of its "
                f"{show_bandwidth(server.bandwidth)}; exchange takes {part}): "
                "add servers, or use larger batches or HETEPS_COMPRESSION.",
            )
    kinds = {kind for worker in some for kind in worker.links.values()}
    what, remedy = "The network", "use a faster one, larger batches or HETEPS_COMPRESSION"
    if kinds == {"shm"}:
        what, remedy = "Handing over gradients", "use larger batches, or leave the servers more free cores"
    elif "grpc" in kinds:
        remedy = "let workers reach the servers' direct socket in place of gRPC, or use larger batches"
    return Bottleneck(kind="link", text=f"{what} is the bottleneck (exchange takes {part}): {remedy}.")


def _filled(server: ServerStatus) -> float:
    """The fraction of its declared bandwidth that a server uses, in the busier direction."""
    traffic = server.traffic
    return 8 * max(traffic.received, traffic.sent) / server.bandwidth if traffic and server.bandwidth else 0.0


def _part(some: list[WorkerStatus], workers: list[WorkerStatus], phase: str) -> str:
    whose = "the workers' time" if len(some) == len(workers) else f"the time of {_names(w.name for w in some)}"
    return f"{_mean(some, phase):.0%} of {whose}"


def _largest(worker: WorkerStatus) -> str:
    return max(STEP_PHASES, key=worker.share)


def _mean(workers: list[WorkerStatus], phase: str) -> float:
    return fmean(worker.share(phase) for worker in workers)


def _names(names: Iterable[str]) -> str:
    return listed(names, _NAMES_SHOWN)
