"""Jobs of heteps: servers started with `heteps server`, and workers that are forks."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import Workload
from heteps.config.cluster import parse
from tests.support import forks
from tests.support.commands import Command, temporary_commands
from tests.support.namespaces import Machine

Groups = Mapping[str, Mapping[str, Any]]  # as in a cluster file

_PORT = 7070  # nothing else is in the namespace


class Job(NamedTuple):
    """A job whose servers are running, and whose workers are yet to start."""

    servers: list[Command]
    workers: list[str]
    env: dict[str, str]
    folder: Path

    def work(self, task: forks.Task, seconds: float) -> tuple[list[Any], dict[str, Any]]:
        """Run `task` on every worker. Returns what each returned, and the job's report."""
        with ExitStack() as stack:
            started = (forks.forked(name, task, self.env | {"HETEPS_NAME": name}, self.folder) for name in self.workers)
            results = forks.results([stack.enter_context(fork) for fork in started], seconds)
        for server in self.servers:
            server.succeed(forks.limit(seconds))
        return results, json.loads((self.folder / "report.json").read_text())


class Trained(NamedTuple):
    """The speed and the report of a finished job."""

    steps_per_second: float  # in reference batches
    report: dict[str, Any]


@contextmanager
def job(
    servers: Groups, workers: Groups, env: Mapping[str, str] | None = None, machines: Sequence[Machine] = ()
) -> Iterator[Job]:
    """Start the servers: one on each of `machines`, or all on this one."""
    groups = {"servers": servers, "workers": workers}
    members = parse(groups, "The benchmark's cluster")
    places = [(machine.address, machine.inside) for machine in machines]
    places = places or [(f"127.0.0.{1 + index}", []) for index in range(len(members.server_members))]
    first = f"{places[0][0]}:{_PORT}"
    shared = {"HETEPS_ADDRESS": first, "HETEPS_TOKEN": secrets.token_hex(16), **(env or {})}
    with temporary_commands() as commands:
        commands.write("cluster.yaml", json.dumps(groups))
        for name, (host, inside) in zip(members.server_members, places, strict=True):
            role = [f"--join={first}"] if commands.started else ["--cluster=cluster.yaml", "--report=report.json"]
            options = [f"--listen={host}:{_PORT}", f"--name={name}", "--linger=0", *role]
            commands.heteps("server", *options, env=os.environ | shared, inside=inside)
        yield Job(commands.started, list(members.worker_members), shared, commands.folder)


def train(job: Job, work: Workload, seconds: float, paces: Mapping[str, float] | None = None) -> Trained:
    results, report = job.work(
        partial(forks.call, "benchmarks.speed.keras_workers.train", work, seconds, paces or {}), seconds
    )
    (timing,) = filter(None, results)
    _check(report, work, timing, whole_batches=not paces)
    return Trained(timing.steps_per_second, report)


def equal_workers(count: int, work: Workload) -> Groups:
    """With a stated batch size, so that a push is a step of the same size as a peer's."""
    return {"worker": {"replicas": count, "batch_size": work.batch_size}}


def _check(report: dict[str, Any], work: Workload, timing: Timing, whole_batches: bool) -> None:
    """Refuse a timing unless the report shows that its steps, and the warm-up epoch's, were applied."""
    steps = timing.steps + work.epoch_steps
    expected = [work.examples] * (steps // work.epoch_steps)
    examples = [epoch["examples"] for epoch in report["epochs"]]
    if examples != expected:
        raise BenchmarkError(f"heteps's epochs applied {examples} examples, not {expected}.")
    pushes = [worker["pushes"] for worker in report["workers"]]
    if not all(pushes) or (whole_batches and sum(pushes) != steps):
        raise BenchmarkError(f"heteps's workers made {pushes} pushes, but were to share {steps} steps.")
