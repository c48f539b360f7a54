"""The start of a job in auto or local mode, in which workers probe their links and the coordinator chooses the mode.

No model is declared, and a probe is small whatever the model. So this part is simulated at full size, in real seconds.
"""

import random
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.training import Mode
from heteps.testing.hardware import Hardware, Machine
from heteps.testing.loop import EventLoop, Process
from heteps.testing.members import Members
from heteps.testing.network import Network
from heteps.workers.local.choice import TRIAL_STEPS, choose
from heteps.workers.worker import Worker

NO_TIMEOUTS = Deadlines(timeout=1e6, silence=1e6)  # a slow link is no fault


class Probed(NamedTuple):
    """What the coordinator has made of the workers' measurements."""

    mode: Mode
    reason: str | None  # unless the mode was named
    bandwidths: Mapping[str, float | None]  # by server, where they count for placement


def probe(
    cluster: Cluster, hardware: Mapping[str, Hardware], asked: Mode, size: int, reference: int, seed: int
) -> Probed:
    """Run the job until it has chosen the mode for a model of `size` exchanged bytes."""
    loop, chosen = EventLoop(), list[Mode]()
    machines = {name: Machine(loop, own) for name, own in hardware.items()}
    members = Members(Network(loop, machines), JobConfig(cluster, NO_TIMEOUTS))

    def script(name: str, worker: Worker) -> Coroutine[None]:
        trial = partial(_trial_steps, hardware[name], reference, random.Random(f"{seed} jitter {name}"))
        chosen.append((yield from choose(worker, asked, size, time_step=trial)))
        loop.stop()

    for name in cluster.server_members:
        members.start_server(Process(loop, name))
    for name in cluster.worker_members:
        members.start_worker(Process(loop, name), script)
    loop.run()
    if not chosen:
        members.report()  # which raises the reason
    job = next(node.election.leader.coordinator.job for node in members.nodes.values() if node.election.leader)
    bandwidths = {server.name: server.measured_bandwidth for server in job.membership.servers()}
    return Probed(chosen[0], (job.choice and job.choice.reason) or None, bandwidths)


def _trial_steps(hardware: Hardware, reference: int, noise: random.Random) -> Coroutine[float]:
    """The shortest of them. They take no virtual time, since a long step would cost its worth in heartbeats."""
    yield from ()
    return min(hardware.step_seconds(reference, noise) for _ in range(TRIAL_STEPS))
