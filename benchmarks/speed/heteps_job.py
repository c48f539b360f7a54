"""One measurement of heteps, through `heteps run`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Any

from benchmarks.speed import processes
from benchmarks.speed.errors import BenchmarkError
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import SERVERS, WORKERS, Threads, Workload


class Link(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    SOCKET = "socket"
    GRPC = "grpc"


def measure(work: Workload, seconds: float, threads: Threads, link: Link, folder: Path) -> Timing:
    report, timing_file = folder / "report.json", folder / "timing.json"
    # A stated batch size, so that a push is a step of the same size as TensorFlow's.
    groups = {"servers": {"server": {"replicas": SERVERS}}, "workers": {"worker": {"replicas": WORKERS}}}
    groups["workers"]["worker"]["batch_size"] = work.batch_size
    cluster = folder / "cluster.yaml"
    cluster.write_text(json.dumps(groups))
    arguments = [
        *("-m", "heteps", "run", "--cluster", str(cluster), "--report", str(report)),
        *(str(Path(__file__).with_name("heteps_script.py")), work.name, str(seconds), str(timing_file)),
    ]
    env = threads.environment() | ({} if link is Link.AUTO else {"HETEPS_LINK": link.value})
    with processes.python("`heteps run`", arguments, env, folder / "run.log") as launcher:
        processes.wait(launcher, seconds)
    timing = Timing.read(timing_file)
    check(json.loads(report.read_text()), work, timing)
    return timing


def check(report: dict[str, Any], work: Workload, timing: Timing) -> None:
    """Refuse a timing unless the report shows that its steps, and the warm-up epoch's, were applied."""
    steps = timing.steps + work.epoch_steps
    expected = [work.examples] * (steps // work.epoch_steps)
    examples = [epoch["examples"] for epoch in report["epochs"]]
    if examples != expected:
        raise BenchmarkError(f"heteps's epochs applied {examples} examples, not {expected}.")
    pushes = [worker["pushes"] for worker in report["workers"]]
    if len(pushes) != WORKERS or not all(pushes) or sum(pushes) != steps:
        raise BenchmarkError(f"heteps's workers made {pushes} pushes, but {WORKERS} were to share {steps}.")
    if report.get("lost_updates"):
        raise BenchmarkError(f"heteps lost {report['lost_updates']} updates.")
