"""The forecast that `heteps simulate` prints. Users keep it as JSON, so a field may be added but never changed."""

from msgspec import Struct

from heteps.config.cluster import Cluster
from heteps.coordinator.mode_choice import local_worth
from heteps.errors import HetepsError
from heteps.prediction.fleet import Fleet, Workload, assemble
from heteps.prediction.scale_model import SimulatedEpoch, steady_epoch

FORMAT = 1


class BusiestPart(Struct):
    """The processor or link, of all members', that is busy for the largest fraction of the time."""

    name: str
    role: str
    part: str
    busy: float


class ServerForecast(Struct):
    """A server's predicted load."""

    name: str
    push_bytes: int
    bandwidth: float
    busy: dict[str, float]  # the fraction of the time, by part


class WorkerForecast(Struct):
    """A worker's predicted batch size, staleness and load."""

    name: str
    speed: float
    bandwidth: float
    batch_size: int | None
    staleness_mean: float
    staleness_max: float
    examples_per_second: float
    busy: dict[str, float]


class EpochForecast(Struct):
    """The epoch that was simulated."""

    examples: int
    seconds: float
    end_seconds: float | None  # in local mode: those beyond what the workers need for their steps


class WhatIf(Struct):
    """The predicted rate with one more member in a group, or why that cluster would be refused."""

    role: str
    group: str
    examples_per_second: float | None = None
    gain: float | None = None  # as a fraction of the rate without that member
    error: str | None = None
    mode: str | None = None  # auto mode may choose another for the larger cluster
    speedup: float | None = None
    speedup_at_equal_quality: float | None = None


class Forecast(Struct, kw_only=True):
    """A cluster's predicted speed, bottleneck and staleness."""

    format: int = FORMAT
    name: str
    mode: str  # the one chosen, never auto
    mode_reason: str | None  # the sentence in which auto mode says why it chose that
    reference_batch: int
    push_bytes: int
    examples_per_second: float
    speedup: float  # those examples a second, over those of the fastest worker alone
    speedup_at_equal_quality: float  # an estimate, which is lower in local mode
    local_speedup_limit: float  # the most that this estimate can be in local mode: with an epoch that has no end
    exchange: float  # the fraction of the workers' time in which they wait for pushes and pulls
    epoch: EpochForecast
    bottleneck: BusiestPart
    staleness_mean: float
    staleness_max: float
    servers: list[ServerForecast]
    workers: list[WorkerForecast]
    messages: int  # that were simulated
    what_if: list[WhatIf] = []


def forecast(cluster: Cluster, workload: Workload) -> Forecast:
    fleet = assemble(cluster, workload)
    epoch = steady_epoch(fleet, workload)
    reported, rate = epoch.workers.values(), epoch.examples_per_second
    examples, pushes = sum(worker.examples for worker in reported), sum(worker.pushes for worker in reported)
    parts = (
        BusiestPart(name, "server" if name in fleet.servers else "worker", part, busy)
        for name, parts in epoch.busy.items()
        for part, busy in parts.items()
    )
    rates, (speedup, at_equal_quality) = _rates(fleet, workload), _speedups(fleet, workload, epoch)
    end_seconds = max(epoch.seconds - epoch.examples / sum(rates), 0.0) if fleet.is_local else None
    return Forecast(
        name=cluster.name,
        mode=fleet.mode.name,
        mode_reason=fleet.reason,
        reference_batch=workload.reference,
        push_bytes=fleet.push_bytes,
        examples_per_second=rate,
        speedup=speedup,
        speedup_at_equal_quality=at_equal_quality,
        local_speedup_limit=sum(rates) / max(rates) * local_worth(rates),
        exchange=_exchange(epoch),
        epoch=EpochForecast(epoch.examples, epoch.seconds, end_seconds),
        bottleneck=max(parts, key=lambda part: part.busy),
        staleness_mean=sum(worker.staleness_mean * worker.pushes for worker in reported) / pushes,
        staleness_max=max(worker.staleness_max for worker in reported),
        servers=[
            ServerForecast(name, s.size, s.hardware.bandwidth, epoch.busy[name]) for name, s in fleet.servers.items()
        ],
        workers=[
            WorkerForecast(
                name=name,
                speed=worker.hardware.speed,
                bandwidth=worker.hardware.bandwidth,
                batch_size=epoch.workers[name].batch_size,
                staleness_mean=epoch.workers[name].staleness_mean,
                staleness_max=epoch.workers[name].staleness_max,
                examples_per_second=rate * epoch.workers[name].examples / examples,
                busy=epoch.busy[name],
            )
            for name, worker in fleet.workers.items()
        ],
        messages=epoch.messages,
    )


def what_if(cluster: Cluster, workload: Workload, base: Forecast) -> list[WhatIf]:
    """Try one more member in each group in turn. `base` is the forecast for the cluster as it is."""
    roles = {"server": list(cluster.servers), "worker": list(cluster.workers)}
    return [_with_one_more(cluster, role, name, workload, base) for role, groups in roles.items() for name in groups]


def _with_one_more(cluster: Cluster, role: str, name: str, workload: Workload, base: Forecast) -> WhatIf:
    groups = getattr(cluster, f"{role}s")
    grown = groups[name].model_copy(update={"replicas": groups[name].replicas + 1})
    larger = cluster.model_copy(update={f"{role}s": groups | {name: grown}})
    try:
        fleet = assemble(larger, workload)
        # In local mode a longer epoch is faster by itself, so another worker must not bring steps of its own.
        epoch = steady_epoch(fleet, workload, base.epoch.examples if fleet.is_local else None)
    except HetepsError as error:  # another worker's buffers may not fit
        return WhatIf(role, name, error=str(error))
    rate, speedups = epoch.examples_per_second, _speedups(fleet, workload, epoch)
    return WhatIf(role, name, rate, rate / base.examples_per_second - 1, None, fleet.mode.name, *speedups)


def _rates(fleet: Fleet, workload: Workload) -> list[float]:
    return [worker.rate(workload.reference) for worker in fleet.workers.values()]


def _speedups(fleet: Fleet, workload: Workload, epoch: SimulatedEpoch) -> tuple[float, float]:
    """In examples a second, and at equal quality."""
    rates = _rates(fleet, workload)
    speedup = epoch.examples_per_second / max(rates)
    return speedup, speedup * (local_worth(rates) if fleet.is_local else 1)


def _exchange(epoch: SimulatedEpoch) -> float:
    timed = [worker.seconds for worker in epoch.workers.values()]
    total = sum(seconds or 0.0 for phases in timed for seconds in phases.values())
    return total and sum(phases.get("exchange") or 0.0 for phases in timed) / total
