"""The part `links`: heteps on each link, against its peers and against workers that exchange nothing."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.speed import heteps_job, ray_job, tensorflow_job
from benchmarks.speed.results import Turns, number, share, table, times
from benchmarks.speed.workloads import DENSE, SERVERS, SMALL, SPARSE, WORKERS, Workload
from heteps.config.settings import LINKS
from tests.support import forks

SIDES = (*LINKS, "tensorflow", "unrolled", "ray", "ceiling")
_PEERS = {"tensorflow": "TensorFlow's PS", "unrolled": "TensorFlow's PS, unrolled", "ray": "Ray actors"}


class Row(NamedTuple):
    """A line of the results: a workload on one link, with its aims."""

    work: Workload
    link: str
    times: float | None = None  # the aim, against the fastest peer
    share: float | None = None  # and of the ceiling


_ROWS = (
    Row(SMALL, "shm", 4.4, 0.6),
    Row(SMALL, "socket", 3.3, 0.45),
    Row(SMALL, "grpc"),
    Row(DENSE, "shm", 2.5, 0.65),
    Row(DENSE, "socket", 1.75, 0.45),
    Row(DENSE, "grpc"),
    Row(SPARSE, "shm", 2.5, 0.68),
)


def measure(turns: Turns, names: Collection[str], sides: Collection[str]) -> str:
    rows = [row for row in _ROWS if row.work.name in names]
    works = list(dict.fromkeys(row.work for row in rows))
    for _ in turns:
        for work in works:
            for side, shaped in (("tensorflow", replace(work, steps_per_call=1)), ("unrolled", work)):
                if side in sides:
                    turns.note(f"{work.name}, {side}", tensorflow_job.measure(shaped, turns.seconds))
            if "ceiling" in sides:
                turns.note(f"{work.name}, ceiling", _ceiling(work, turns.seconds))
            for link in (row.link for row in rows if row.work == work and row.link in sides):
                turns.note(f"{work.name}, {link}", _heteps(work, link, turns.seconds))
        if "ray" in sides:
            for name, speed in ray_job.measure([work.name for work in works], turns.seconds).items():
                turns.note(f"{name}, ray", speed)

    def cell(work: Workload, side: str) -> str:
        return number(turns[f"{work.name}, {side}"]) if side in sides else ""

    others = [[work.name, *(cell(work, side) for side in (*_PEERS, "ceiling"))] for work in works]
    ours = [[row.work.name, row.link, cell(row.work, row.link), *_ratios(turns, row, sides)] for row in rows]
    headings = ("Workload", "Link", "heteps", "Against the fastest peer (aim)", "Against TensorFlow's plain loop")
    return "\n\n".join(
        (
            table(("Workload", *_PEERS.values(), "Ceiling"), others),
            table((*headings, "Of the ceiling (aim)"), [cells for cells in ours if cells[2]]),
        )
    )


def _ratios(turns: Turns, row: Row, sides: Collection[str]) -> list[str]:
    if row.link not in sides:
        return []
    against = {
        side: turns[f"{row.work.name}, {row.link}"] / turns[f"{row.work.name}, {side}"]
        for side in (*_PEERS, "ceiling")
        if side in sides
    }
    return [
        times(min(against[peer] for peer in _PEERS), row.times) if against.keys() >= _PEERS.keys() else "",
        f"{against['tensorflow']:.2f}x" if "tensorflow" in against else "",
        share(against["ceiling"], row.share) if "ceiling" in against else "",
    ]


def _heteps(work: Workload, link: str, seconds: float) -> float:
    workers = heteps_job.equal_workers(WORKERS, work)
    with heteps_job.job({"server": {"replicas": SERVERS}}, workers, {"HETEPS_LINK": link}) as job:
        speed, report = heteps_job.train(job, work, seconds)
    if (used := {kind for worker in report["workers"] for kind in worker["links"].values()}) != {link}:
        raise BenchmarkError(f"heteps was to use {link}, and used {used}.")
    return speed


def _ceiling(work: Workload, seconds: float) -> float:
    task = partial(forks.call, "benchmarks.speed.keras_workers.compute", work, seconds, forks.CONTEXT.Barrier(WORKERS))
    with TemporaryDirectory(prefix="heteps-speed-") as folder, ExitStack() as stack:
        workers = [stack.enter_context(forks.forked(f"worker-{n}", task, {}, Path(folder))) for n in range(WORKERS)]
        return float(sum(timing.steps_per_second for timing in forks.results(workers, seconds)))
