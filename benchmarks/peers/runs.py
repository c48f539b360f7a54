"""Runs whose outcomes are kept on disk, so that a stopped command resumes."""

import hashlib
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import msgspec

from benchmarks.peers import processes
from benchmarks.peers.fleets import Fleet
from benchmarks.peers.training import AnyEngine, Outcome, PeerTraining, ScriptTraining
from benchmarks.peers.workloads import WORKLOADS


class Runs(ExitStack):
    """The runs of one workload on one fleet. Each is made once, and a peer's workers start when they are first needed.

    A peer waits for its exchanges at fixed steps, so its losses do not depend on timing. They come from runs on
    loopback with no pace, and are kept in `untimed`. All other outcomes are kept in `timed`.
    """

    def __init__(self, name: str, fleet: Fleet, images: Path, untimed: Path, timed: Path) -> None:
        super().__init__()
        self.workload, self.fleet = WORKLOADS[name], fleet
        self._name, self._images, self._untimed, self._timed = name, images, untimed, timed
        self._hosts = self.enter_context(ExitStack())
        self._on_hosts: processes.Workers | None = None

    def loss_alone(self, epochs: int, seed: int, rate_factor: float = 1.0) -> float:
        training = ScriptTraining(self._name, epochs, seed, rate_factor=rate_factor)
        return loss_of(self._kept(self._untimed, training, lambda: processes.alone(training, self._images)))

    def loss(self, engine: AnyEngine, rounds: int, seed: int) -> float:
        training = PeerTraining(self._name, engine, rounds, seed)
        return loss_of(self._kept(self._untimed, training, lambda: self._on_loopback.train(training), timed=False))

    def epoch_seconds_alone(self) -> float:
        training = ScriptTraining(self._name, 1, 0, step_seconds=self.fleet.fastest_step_seconds)
        return self._kept(self._timed, training, lambda: processes.alone(training, self._images)).seconds[0]

    def timed(self, engine: AnyEngine, rounds: int) -> Outcome:
        training = PeerTraining(self._name, engine, rounds, 0, self.fleet.step_seconds)

        def train() -> Outcome:
            if not self._on_hosts:
                self._on_hosts = self._hosts.enter_context(processes.on_hosts(self.fleet, self._name, self._images))
            return self._on_hosts.train(training)

        return self._kept(self._timed, training, train)

    def with_heteps(self, epochs: int, seed: int) -> Outcome:
        self._hosts.close()  # a job has hosts of its own
        self._on_hosts = None
        training = ScriptTraining(self._name, epochs, seed, heteps=True, step_seconds=self.fleet.fastest_step_seconds)
        return self._kept(self._timed, training, lambda: processes.with_heteps(training, self.fleet, self._images))

    @cached_property
    def _on_loopback(self) -> processes.Workers:
        return self.enter_context(processes.on_loopback(len(self.fleet.speeds), self._images))

    def _kept(
        self, folder: Path, training: PeerTraining | ScriptTraining, train: Callable[[], Outcome], timed: bool = True
    ) -> Outcome:
        training = msgspec.json.decode(msgspec.json.encode(training), type=type(training))  # so that 0 is 0.0
        settings = self.workload.batch, self.workload.rate, self.workload.beta_2, self.workload.clip_norm
        path = folder / f"{hashlib.sha256(msgspec.json.encode([training, settings])).hexdigest()[:16]}.json"
        if not path.exists():
            outcome = train()
            print(f"{training}: loss {loss_of(outcome):.4f}, {sum(outcome.seconds):.1f} s", file=sys.stderr)
            folder.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_bytes(msgspec.json.encode(outcome if timed else Outcome(outcome.loss, [])))
            path.with_suffix(".part").replace(path)
        return msgspec.json.decode(path.read_bytes(), type=Outcome)


def loss_of(outcome: Outcome) -> float:
    return math.inf if outcome.loss is None else outcome.loss
