"""The members of a predicted job: how fast each is, and which part of the model each server holds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from heteps.config import settings
from heteps.config.cluster import Cluster, WorkerGroup
from heteps.coordinator.placement.dense import Capacity, place
from heteps.coordinator.placement.reserve import Part, Reserve
from heteps.optimizers.batches import batch_sizes
from heteps.prediction.probing import Probed, probe
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.messages.training import Mode
from heteps.testing.groups import group_of
from heteps.testing.hardware import Hardware, described
from heteps.workers.local.variables import for_mode

_UNLIMITED = 1 << 60  # the memory of a server that declares none: this machine's says nothing about it


@dataclass(frozen=True)
class Workload:
    """Everything that a prediction depends on, except the cluster."""

    variables: Sequence[Variable]
    reference: int
    mode: Mode  # as asked for, so perhaps auto
    speeds: Mapping[str, float]  # by group, where `machines` has no speed
    machines: Mapping[str, object]  # the settings of SimulatedCluster that describe them
    steps: int  # of an epoch, for each worker
    seed: int


class ServerProfile(NamedTuple):
    """A server's speed, and its share of each push."""

    hardware: Hardware
    size: int  # bytes


class WorkerProfile(NamedTuple):
    """A worker's speed, and what the cluster file says of it."""

    hardware: Hardware
    group: WorkerGroup

    def rate(self, reference: int) -> float:
        """Its examples a second if it never waits, at the batch that it would have alone."""
        size = batch_sizes({"": self.group}, reference)[""]
        return size / self.hardware.step_seconds(size)


class Fleet(NamedTuple):
    """The profiles of all members, by name, and the mode that they train in."""

    servers: dict[str, ServerProfile]
    workers: dict[str, WorkerProfile]
    mode: Mode
    reason: str | None  # the sentence in which auto mode says why it chose that

    @property
    def push_bytes(self) -> int:
        return sum(server.size for server in self.servers.values())

    @property
    def is_local(self) -> bool:
        return self.mode.name == "local"

    def batches(self, reference: int) -> dict[str, float]:
        """The batch size that each worker starts with. In local mode a worker's speed shows in its number of steps."""
        if self.is_local:
            return {name: batch_sizes({name: w.group}, reference)[name] for name, w in self.workers.items()}
        sizes = batch_sizes({name: worker.group for name, worker in self.workers.items()}, reference)
        part = reference / sum(sizes.values()) if self.mode.name == "sync" else 1
        return {name: size * part for name, size in sizes.items()}


def assemble(cluster: Cluster, workload: Workload) -> Fleet:
    """Choose the mode and place the model as the coordinator would. A model that does not fit is refused."""
    servers, workers = cluster.server_members, cluster.worker_members
    given = described(cluster, servers, workers, workload.machines)
    for name in workers:
        given[name] = given[name]._replace(speed=given[name].speed or workload.speeds[group_of(name)])
    probed = Probed(workload.mode, None, {})
    if workload.mode.name in ("auto", "local"):
        size = Layout(workload.variables).pushed_size
        probed = probe(cluster, given, workload.mode, size, workload.reference, workload.seed)
    sizes = _placed(cluster, workload, probed)
    return Fleet(
        {name: ServerProfile(given[name], size) for name, size in zip(servers, sizes, strict=True)},
        {name: WorkerProfile(given[name], group) for name, group in workers.items()},
        probed.mode,
        probed.reason,
    )


def _placed(cluster: Cluster, workload: Workload, probed: Probed) -> list[int]:
    """Each server's bytes of a push."""
    servers, layout = cluster.server_members, Layout(for_mode(workload.variables, probed.mode))
    cards = {name: group.bandwidth or probed.bandwidths.get(name) for name, group in servers.items()}
    # Where the others are weighed by their memory, one with none counts as the largest of them.
    by_memory = not any(cards[name] or group.share for name, group in servers.items())
    unknown = (by_memory and max(group.memory or 0 for group in servers.values())) or _UNLIMITED
    capacities = [
        Capacity(name, g.memory or unknown, cards[name], g.share, blocks=settings.buffers({**os.environ, **g.env}))
        for name, g in servers.items()
    ]
    placements = place(Reserve(layout, len(cluster.worker_members), probed.mode.name), capacities)
    return [Part.of(layout, placement.extents).pushed for placement in placements]
