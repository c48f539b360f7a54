"""One job, from its first join to its report."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from heteps.config.job import JobConfig
from heteps.errors import JobFailed
from heteps.testing.faults import Fault, Injector, Schedule
from heteps.testing.groups import group_of
from heteps.testing.hardware import Hardware, machines, usual_speeds
from heteps.testing.loop import EventLoop, Process
from heteps.testing.members import Members
from heteps.testing.models import SimulatedModel
from heteps.testing.network import Network
from heteps.testing.script import Script, TrainingSpec


@dataclass(frozen=True)
class Result:
    """What a simulated job ends with."""

    weights: Any = field(repr=False)  # the true ones: a dict from `train`, and a list from `fit`
    report: dict[str, Any] = field(repr=False)  # what `--report` writes
    seconds: float  # virtual
    messages: int
    fired: dict[Fault, int]
    trace: str  # a digest of every message's time, ends and header, and of the final weights


class SimulatedJob:
    """One run of a job on a simulated cluster.

    Each use of randomness has a stream of its own, so that a fault changes neither the data's order nor the jitter.
    """

    def __init__(
        self,
        config: JobConfig,
        hardware: Mapping[str, Hardware],
        schedule: Schedule,
        seed: int,
        spec: TrainingSpec,
        model: SimulatedModel,
    ) -> None:
        self.loop = loop = EventLoop()
        cluster, usual = config.cluster, usual_speeds(config.cluster, spec.reference)
        speeds = {name: own.speed or usual.get(group_of(name), 0.0) for name, own in hardware.items()}
        self.machines = machines(loop, {name: own._replace(speed=speeds[name]) for name, own in hardware.items()})
        self._servers = schedule.servers
        self._network = Network(loop, self.machines)
        self._members = Members(self._network, config)
        self._script = Script(self._members, spec, model, seed)
        self._processes: dict[str, Process] = {}
        for name in (*cluster.server_members, *cluster.worker_members):
            self._start(name)
        self._injector = Injector(loop, schedule.faults, random.Random(f"{seed} faults"), self._processes, self._start)
        self._network.interference = self._injector if schedule.faults else None

    def finish(self) -> Result:
        self.loop.run()
        report, final = self._members.report(), self._script.final
        if final is None:
            raise JobFailed(f"No worker was left at {self.loop.now:g} s, and epochs were.")
        trace = self._network.trace
        trace.update(final.weight_bytes.data)
        with self._script.model.showing(final) as weights:
            fired = self._injector.fired
            return Result(weights, report, report["seconds"], self._network.messages, fired, trace.hexdigest())

    def _start(self, name: str) -> None:
        process = self._processes[name] = Process(self.loop, name)
        if name in self._servers:
            self._members.start_server(process)
        else:
            self._members.start_worker(process, self._script.run)
