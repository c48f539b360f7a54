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


@dataclass
class Comparison:
    """Every turn of both sides on one workload."""

    work: Workload
    tensorflow: list[Timing] = field(default_factory=list)
    heteps: list[Timing] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return _median(self.heteps) / _median(self.tensorflow)

    @property
    def met(self) -> bool:
        return self.ratio >= self.work.target

    def as_json(self) -> dict[str, Any]:
        medians = {"tensorflow": _median(self.tensorflow), "heteps": _median(self.heteps)}
        return asdict(self) | {"steps_per_second": medians, "ratio": self.ratio, "met": self.met}


def table(comparisons: list[Comparison]) -> Table:
    result = Table("Workload", title="Steps a second: median (slowest to fastest turn)")
    for heading in ("TensorFlow's PS", "heteps", "Ratio", "Target"):
        result.add_column(heading, justify="right")
    for row in comparisons:
        target = f"{row.work.target:g}x, {'met' if row.met else 'missed'}"
        result.add_row(row.work.name, _cell(row.tensorflow), _cell(row.heteps), f"{row.ratio:.2f}x", target)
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
