"""Runs of the script: under plain Keras, and as a job on hosts behind slow links."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from benchmarks.convergence.processes import ENVIRONMENT
from benchmarks.errors import BenchmarkError
from benchmarks.network import hosts
from benchmarks.network.training import Outcome, Training
from tests.support.commands import ROOT, Command, temporary_commands
from tests.support.counting_job import member

LAB = (10, 9, 5)  # the workers' speeds
_ENVIRONMENT = ENVIRONMENT | {"TF_NUM_INTEROP_THREADS": "2", "PYTHONPATH": str(ROOT), "NO_GCE_CHECK": "true"}
_SECONDS = 1800  # far above what any run takes


class Run(NamedTuple):
    """A finished job: what its first worker has measured, and its report."""

    outcome: Outcome
    report: dict[str, Any]

    @property
    def steps_a_round(self) -> float:
        """The first worker's reference batches for each time that it has pushed the whole model."""
        worker = member(self.report, "worker-0")
        return float(worker["examples"] / self.outcome.batch / worker["pushes"])


@cache
def plain(training: Training) -> Outcome:
    with temporary_commands() as commands:
        script = commands.python(*_arguments(replace(training, mode="plain")), env=_environment(training))
        script.succeed(_SECONDS)
        return _outcome(script)


def on_hosts(
    training: Training, speeds: Sequence[float], rates: Sequence[float | None], servers: Sequence[int] = ()
) -> Run:
    """Train with a worker on each of the first hosts, the fastest of which has the pace of `training`.

    `rates` are the bits a second of each host's link. By default every host has a server.
    """
    with hosts.job(rates, servers or range(len(rates)), len(speeds)) as job:
        paced = (replace(training, step_seconds=training.step_seconds * max(speeds) / speed) for speed in speeds)
        workers = [job.start_worker(n, *_arguments(each), env=_environment(each)) for n, each in enumerate(paced)]
        report, outcome = job.finish(_SECONDS), _outcome(workers[0])
    applied = [epoch["examples"] for epoch in report["epochs"]]
    expected = [training.batches * outcome.batch] * training.epochs
    if applied != expected or sum(worker["examples"] for worker in report["workers"]) != sum(expected):
        trained = [worker["examples"] for worker in report["workers"]]
        raise BenchmarkError(f"The epochs applied {applied} examples, not {expected}. The workers trained {trained}.")
    return Run(outcome, report)


def rate(weight_bytes: int, step_seconds: float, crossing: float) -> float:
    """The bits a second of a link that the weights need `crossing` steps to cross, one way."""
    return 8 * weight_bytes / (crossing * step_seconds)


def _arguments(training: Training) -> list[str]:
    return ["-m", "benchmarks.network.script", msgspec.json.encode(training).decode()]


def _environment(training: Training) -> dict[str, str]:
    return _ENVIRONMENT | ({"MALLOC_MMAP_THRESHOLD_": str(1 << 20)} if training.returns_memory else {})


def _outcome(script: Command) -> Outcome:
    return msgspec.json.decode(script.out.splitlines()[-1], type=Outcome)
