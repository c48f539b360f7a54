"""The prediction of one case, and its real run."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.prediction import cards
from benchmarks.prediction.cases import BATCH, CASES
from benchmarks.prediction.pace import JITTER
from heteps.config.cluster import load
from tests.support import forks
from tests.support.commands import output_of, python_path, temporary_commands

_PORT = 7070  # nothing else is in the namespace
_SECONDS = 30
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), "1")


class Figures(NamedTuple):
    """What is compared between a prediction and a run."""

    examples_per_second: float
    staleness: float


def prepare(names: Sequence[str]) -> None:
    """Import what the workers of these cases need, once for all of them."""
    forks.prepare(sorted({_module(name) for name in names}), os.environ | _ONE_THREAD | {"PYTHONPATH": python_path()})


def predict(name: str, cluster: Path) -> Figures:
    """The command is told what the case sets, and nothing that a run of heteps has shown."""
    case = CASES[name]
    speeds = [f"{group}={speed}" for group, speed in case.speeds.items()] or [_measured_speed(case.parameters)]
    options = {"cluster": cluster, "parameters": case.parameters, "batch-size": BATCH, "steps": case.steps}
    options |= {"jitter": JITTER, "mode": case.mode, "max-staleness": case.max_staleness}
    arguments = [f"--{key}={value}" for key, value in options.items() if value is not None]
    arguments += [f"--speed={speed}" for speed in speeds]
    forecast = json.loads(_python("-m", "heteps", "simulate", "--json", "--no-what-if", *arguments))
    return Figures(forecast["examples_per_second"], forecast["staleness_mean"])


def run(name: str, cluster: Path) -> Figures:
    case, members, report = CASES[name], load(cluster), cluster.with_name("report.json")
    hosts = {server: f"127.0.1.{number}" for number, server in enumerate(members.server_members, 1)}
    rates = {hosts[server]: group.bandwidth for server, group in members.server_members.items() if group.bandwidth}
    first = f"127.0.1.1:{_PORT}"
    shared = {"HETEPS_ADDRESS": first, "HETEPS_LINK": "socket"}
    with cards.limited(rates), temporary_commands() as commands, ExitStack() as stack:
        for server, host in hosts.items():
            role = (
                [f"--join={first}"]
                if commands.started
                else [f"--cluster={cluster}", f"--report={report}", "--linger=0"]
            )
            commands.heteps(
                "server", f"--listen={host}:{_PORT}", *role, env=_ONE_THREAD | shared | {"HETEPS_NAME": server}
            )
        task = partial(forks.call, f"{_module(name)}.train", case)
        started = (
            forks.forked(each, task, shared | {"HETEPS_NAME": each}, commands.folder) for each in members.worker_members
        )
        forks.results([stack.enter_context(fork) for fork in started], _SECONDS)
        for command in commands.started:
            command.succeed(forks.limit(_SECONDS))
    status = json.loads(report.read_text())
    epoch, workers = status["epochs"][-1], status["workers"]
    if epoch["examples"] != case.examples(case.steps):
        raise BenchmarkError(f"The job applied {epoch['examples']} examples, not {case.examples(case.steps)}.")
    staleness = sum(w["staleness_mean"] * w["pushes"] for w in workers) / sum(w["pushes"] for w in workers)
    return Figures(epoch["examples"] / epoch["seconds"], staleness)


def _module(name: str) -> str:
    return f"benchmarks.prediction.{CASES[name].script}_worker"


def _measured_speed(parameters: int) -> str:
    return _python("-c", f"from benchmarks.prediction.network import speed; print(speed({parameters}, {BATCH}, 2))")


def _python(*arguments: str) -> str:
    return output_of(sys.executable, *arguments, seconds=10 * _SECONDS).strip()
