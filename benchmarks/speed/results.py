"""Measurements taken in turns, and their medians as Markdown tables."""

import platform
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.speed.workloads import cores


@dataclass
class Turns:
    """Measurements by label. A part takes all of them once and then all again, so a slow minute hits each alike."""

    count: int
    seconds: float  # roughly how long a measurement is timed
    taken: dict[str, list[float]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))

    def __getitem__(self, label: str) -> float:
        return statistics.median(self.taken[label])

    def note(self, label: str, value: float) -> None:
        self.taken.setdefault(label, []).append(value)
        print(f"turn {len(self.taken[label])} of {self.count}, {label}: {number(value)}", file=sys.stderr, flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def aim(shown: str, target: str, met: bool) -> str:
    return f"{shown} ({target}{'' if met else ', **missed**'})"


def times(value: float, least: float | None) -> str:
    return f"{value:.2f}x" if least is None else aim(f"{value:.2f}x", f"{least:g}x", value >= least)


def share(value: float, least: float | None) -> str:
    return f"{value:.0%}" if least is None else aim(f"{value:.0%}", f"{least:.0%}", value >= least)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = psutil.virtual_memory().total / 2**30
    return f"{next(names, platform.machine())}, {cores()} cores, {memory:.0f} GiB, Linux {platform.release()}"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("heteps", "tensorflow", "keras", "tf-keras", "ray", "numpy", "numba", "grpcio"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "unknown"
    return found
