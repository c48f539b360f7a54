"""The command line: `python -m benchmarks.speed`."""

import json
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from rich.console import Console

from benchmarks.speed import heteps_job, isolation, results, tensorflow_job
from benchmarks.speed.errors import BenchmarkError
from benchmarks.speed.heteps_job import Link
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import SERVERS, WORKERS, WORKLOADS, Threads

# Each process gets its share of the cores, as under `heteps run`. The exception is in TensorFlow's favour:
# its cluster hangs with one inter-op thread, and was fastest with eight on two cores.
_SHARE = max(1, results.cores() // (WORKERS + SERVERS))
_HETEPS_THREADS = (_SHARE, _SHARE)
_TENSORFLOW_THREADS = (_SHARE, max(8, _SHARE))

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    work: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(WORKLOADS)}; repeat for more. Default: all.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Measurements of each side.")] = 3,
    link: Annotated[Link, typer.Option(help="The link that heteps uses.")] = Link.AUTO,
    seconds: Annotated[float, typer.Option(min=1, help="Roughly how long each measurement is timed.")] = 8,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Save every turn.")] = None,
    heteps_threads: Annotated[tuple[int, int], typer.Option(metavar="INTRA INTER")] = _HETEPS_THREADS,
    tensorflow_threads: Annotated[tuple[int, int], typer.Option(metavar="INTRA INTER")] = _TENSORFLOW_THREADS,
) -> None:
    """Compare the steps a second of heteps and of TensorFlow's ParameterServerStrategy, in turns."""
    names = list(dict.fromkeys(work or WORKLOADS))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise typer.BadParameter(f"There is no workload {unknown[0]!r}. Choose from {', '.join(WORKLOADS)}.")
    if json_file is not None and not json_file.parent.is_dir():
        raise typer.BadParameter(f"There is no folder {json_file.parent} for --json.")
    ours, theirs = Threads(*heteps_threads), Threads(*tensorflow_threads)
    if min(*heteps_threads, *tensorflow_threads) < 1 or theirs.inter_op < 2:
        raise typer.BadParameter("Every pool needs a thread, and TensorFlow's inter-op pool needs two.")
    isolation.enter()

    comparisons = [results.Comparison(WORKLOADS[name]) for name in names]
    for turn in range(1, turns + 1):
        for row in comparisons:
            label = f"turn {turn} of {turns}, {row.work.name}"
            for form, timings in row.tensorflow.items():
                shaped = row.work if form == results.UNROLLED else replace(row.work, steps_per_call=1)
                baseline = partial(tensorflow_job.measure, shaped, seconds, theirs)
                timings.append(_take(f"{label}, TensorFlow's PS, {form}", baseline))
            candidate = partial(heteps_job.measure, row.work, seconds, ours, link)
            row.heteps.append(_take(f"{label}, heteps", candidate))

    hardware, versions = results.hardware(), results.versions()
    Console(width=120).print(results.table(comparisons))
    print(f"Job: {WORKERS} workers, {SERVERS} server, link {link}, oneDNN on, {turns} x about {seconds:g} s")
    print(f"Threads (intra-op, inter-op): heteps {heteps_threads}, TensorFlow's PS {tensorflow_threads}")
    print(f"Hardware: {hardware}")
    print("Versions:", ", ".join(f"{package} {version}" for package, version in versions.items()))
    if json_file is not None:
        record = {
            "workloads": [row.as_json() for row in comparisons],
            "workers": WORKERS,
            "servers": SERVERS,
            "link": link,
            "threads": {"heteps": asdict(ours), "tensorflow": asdict(theirs)},
            "hardware": hardware,
            "versions": versions,
        }
        json_file.write_text(json.dumps(record, indent=2) + "\n")


def _take(label: str, measure: Callable[[Path], Timing]) -> Timing:
    with TemporaryDirectory(prefix="heteps-speed-") as folder:
        timing = measure(Path(folder))
    print(f"{label}: {timing.steps_per_second:,.1f} steps a second", file=sys.stderr)
    return timing


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except BenchmarkError as error:
        sys.exit(str(error))
