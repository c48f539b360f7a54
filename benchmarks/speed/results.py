"""The medians of a run, as a table and as JSON."""

import os
import platform
import statistics
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from rich.table import Table

from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import Workload

ONE_STEP, UNROLLED = "one step a call", "unrolled"  # the forms of TensorFlow's loop


@dataclass
class Comparison:
    """Every turn of both sides on one workload."""

    work: Workload
    tensorflow: dict[str, list[Timing]] = field(default_factory=lambda: {ONE_STEP: [], UNROLLED: []})
    heteps: list[Timing] = field(default_factory=list)

    def ratio(self, form: str) -> float:
        return _median(self.heteps) / _median(self.tensorflow[form])

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratios": {form: self.ratio(form) for form in self.tensorflow}}


def table(comparisons: list[Comparison]) -> Table:
    result = Table("Workload", "TensorFlow's loop", title="Steps a second: median (slowest to fastest turn)")
    for heading in ("TensorFlow's PS", "heteps", "Ratio", "Target"):
        result.add_column(heading, justify="right")
    for row in comparisons:
        for form, timings in row.tensorflow.items():
            ratio = row.ratio(form)
            target = f"{row.work.target:g}x, {'met' if ratio >= row.work.target else 'missed'}"
            result.add_row(row.work.name, form, _cell(timings), _cell(row.heteps), f"{ratio:.2f}x", target)
    return result


def cores() -> int:
    return len(os.sched_getaffinity(0))


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = psutil.virtual_memory().total / 2**30
    return f"{next(names, platform.machine())}, {cores()} cores, {memory:.0f} GiB, Linux {platform.release()}"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("heteps", "tensorflow", "keras", "tf-keras", "numpy", "numba", "grpcio"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "unknown"
    return found


def _median(timings: list[Timing]) -> float:
    return statistics.median(timing.steps_per_second for timing in timings)


def _cell(timings: list[Timing]) -> str:
    speeds = [timing.steps_per_second for timing in timings]
    return f"{_median(timings):,.1f} ({min(speeds):,.0f} to {max(speeds):,.0f})"
