"""A scale model of a job: one simulated epoch, whose cost depends on neither the model's size nor a step's length.

The servers hold a miniature of the model. Time is scaled too, since a long step would otherwise cost its worth in
heartbeats.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import msgspec

from heteps.config.cluster import Cluster, ServerGroup
from heteps.config.job import JobConfig
from heteps.coordinator.leases.sizing import WINDOW_SECONDS, WINDOW_STEPS
from heteps.errors import HetepsError
from heteps.prediction.fleet import Fleet, Workload
from heteps.prediction.miniature import miniature
from heteps.prediction.probing import NO_TIMEOUTS
from heteps.protocol.status import Status, WorkerStatus
from heteps.testing.faults import Schedule
from heteps.testing.hardware import Hardware
from heteps.testing.job import SimulatedJob
from heteps.testing.script import TrainingSpec
from heteps.workers.leases import LEASE_SECONDS

_SIZING_STEPS = 8 * WINDOW_STEPS  # of the slowest worker: a change of sizes takes two windows, and may be corrected
_MOST_SIZING_STEPS = 1000
_MOST_UNEQUAL = 1000  # the longest step over the shortest: the others' heartbeats go on while one computes
_LONGEST_CROSSING = 20.0  # virtual seconds, in local mode. Those of an epoch's end cost heartbeats too
_NO_SHARE = 1e-12
_GC_THRESHOLD = 200_000  # at the usual one, a third of a run with 1,000 workers goes on scanning live objects


class SimulatedEpoch(NamedTuple):
    """What was measured in one epoch of the scale model."""

    examples: int
    seconds: float  # real ones
    busy: dict[str, dict[str, float]]  # the fraction of the time, by member and part
    workers: dict[str, WorkerStatus]
    messages: int

    @property
    def examples_per_second(self) -> float:
        return self.examples / self.seconds


def steady_epoch(fleet: Fleet, workload: Workload, examples: int | None = None) -> SimulatedEpoch:
    """Simulate an epoch in which the batch sizes have settled. It has the workload's steps, or so many `examples`."""
    computing = _computing(fleet, workload)
    slowest, shortest = max(computing, key=computing.__getitem__), _shortest_step(fleet, workload)
    if computing[slowest] > _MOST_UNEQUAL * shortest:
        raise HetepsError(
            f"{slowest} would take {computing[slowest]:g} s over a batch, over {_MOST_UNEQUAL:,} times as long as "
            "the fastest worker's step. Check its speed, or leave it out."
        )
    measured = {name: w for name, w in fleet.workers.items() if not (w.group.batch_size or w.group.speed)}
    messages = 0
    if not fleet.is_local and any(one != other for one, other in pairwise(measured.values())):  # they will be resized
        pace = WINDOW_SECONDS / WINDOW_STEPS / shortest
        sizing = _epoch(fleet, workload, _examples(fleet, workload, _sizing_steps(fleet, workload)), pace)
        for name, worker in measured.items():
            size = max(sizing.workers[name].batch_size or 0, 1)
            measured[name] = worker._replace(group=worker.group.model_copy(update={"batch_size": size}))
        fleet, messages = fleet._replace(workers=fleet.workers | measured), sizing.messages
    epoch = _epoch(fleet, workload, examples or _examples(fleet, workload, workload.steps), _pace(fleet, workload))
    return epoch._replace(messages=epoch.messages + messages)


def _examples(fleet: Fleet, workload: Workload, steps: int) -> int:
    return steps * round(sum(fleet.batches(workload.reference).values()))


def _computing(fleet: Fleet, workload: Workload) -> dict[str, float]:
    sizes = fleet.batches(workload.reference)
    return {name: worker.hardware.step_seconds(sizes[name]) for name, worker in fleet.workers.items()}


def _sizing_steps(fleet: Fleet, workload: Workload) -> int:
    """The steps of a mean worker in the time that the slowest one needs for its batch size to settle."""
    rates = [1 / seconds for seconds in _computing(fleet, workload).values()]
    lead = fmean(rates) / min(rates) if fleet.mode.name == "async" else 1
    return min(round(_SIZING_STEPS * lead), _MOST_SIZING_STEPS)


def _pace(fleet: Fleet, workload: Workload) -> float:
    """The virtual seconds that stand for a real one.

    From one step a lease upwards, the length of a step changes nothing that a worker does: a round of such steps
    lasts the least seconds of one, too. Shorter steps keep their length, unless an epoch's end would dwarf them.
    """
    pace = min(1.0, LEASE_SECONDS / _shortest_step(fleet, workload))
    if not fleet.is_local:
        return pace
    slowest_card = min(worker.hardware.bandwidth for worker in fleet.workers.values())
    return min(pace, _LONGEST_CROSSING / max(8 * fleet.push_bytes / slowest_card, _crowded(fleet)))


def _shortest_step(fleet: Fleet, workload: Workload) -> float:
    """A rough figure, only to choose the scale of time."""
    computing, bits = _computing(fleet, workload), 8 * fleet.push_bytes
    if fleet.is_local:
        return min(computing.values())
    alone = min(computing[name] + 2 * bits / own.bandwidth + own.delay for name, (own, _) in fleet.workers.items())
    return max(alone, _crowded(fleet))


def _crowded(fleet: Fleet) -> float:
    """The seconds that the slowest server needs for an exact push of every worker."""
    return len(fleet.workers) * max(
        max(8 * size / own.bandwidth, own.apply_seconds + size / own.apply_rate)
        for own, size in fleet.servers.values()
        if size
    )


def _epoch(fleet: Fleet, workload: Workload, examples: int, pace: float) -> SimulatedEpoch:
    """A second lasts `pace` virtual ones. Each member is a group of its own, so that it has settings of its own."""
    pulls: list[float] = []
    model, sizes, inflation = miniature(fleet, lambda: pulls.append(run.loop.now))
    servers = {name: ServerGroup(share=size or _NO_SHARE) for name, size in sizes.items()}
    workers = {name: worker.group.model_copy(update={"replicas": 1}) for name, worker in fleet.workers.items()}
    cluster = Cluster.of().model_copy(update={"servers": servers, "workers": workers})
    marks: list[tuple[float, dict[str, dict[str, float]]]] = []

    def worked() -> dict[str, dict[str, float]]:
        return {name[:-2]: machine.busy() for name, machine in run.machines.items()}

    def mark() -> None:
        marks.append((run.loop.now, worked()))

    spec = TrainingSpec(examples, 1, workload.reference, fleet.mode, shuffle=False, mark=mark)
    hardware = _hardware(fleet, inflation, pace)
    run = SimulatedJob(JobConfig(cluster, NO_TIMEOUTS), hardware, Schedule(cluster, ()), workload.seed, spec, model)
    with _collecting_seldom():
        result = run.finish()
    (start, before), (end, after) = marks
    if fleet.is_local:  # the epoch's end lasts until every worker has the true weights. Nothing is busy after that
        end, after = pulls[-1], worked()
    busy = {name: {p: (parts[p] - before[name][p]) / (end - start) for p in parts} for name, parts in after.items()}
    reported = {worker.name[:-2]: worker for worker in msgspec.convert(result.report, Status).workers}
    return SimulatedEpoch(examples, (end - start) / pace, busy, reported, result.messages)


def _hardware(fleet: Fleet, inflation: Mapping[str, float], pace: float) -> dict[str, Hardware]:
    real = {name: server.hardware._replace(inflation=inflation[name]) for name, server in fleet.servers.items()}
    real |= {name: worker.hardware for name, worker in fleet.workers.items()}
    return {
        f"{name}-0": own._replace(
            speed=own.speed / pace,
            overhead=own.overhead * pace,
            bandwidth=own.bandwidth / pace,
            delay=own.delay * pace,
            apply_seconds=own.apply_seconds * pace,
            apply_rate=own.apply_rate / pace,
        )
        for name, own in real.items()
    }


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
