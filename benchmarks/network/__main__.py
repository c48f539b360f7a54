"""The program of the network benchmark: `python -m benchmarks.network [CASE...]`. A missed goal fails it."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import program
from benchmarks.convergence.data import Folders, images
from benchmarks.convergence.processes import train_all
from benchmarks.convergence.results import Results
from benchmarks.network import lone, memory, quality, speed
from benchmarks.network.settings import BATCHES, STEP_SECONDS, Settings
from benchmarks.report import Report
from heteps.config import machine
from heteps.errors import HetepsError, suggestion
from tests.support import namespaces

CASES: dict[str, Callable[[Settings], Report]] = {
    **{name: partial(speed.measure, case) for name, case in speed.CASES.items()},
    "lone-computing": lone.computing,
    "lone-paced": lone.paced,
    "memory": memory.measure,
    **{name: partial(quality.measure, title) for name, title in quality.CASES.items()},
}


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Starts of {', '.join(CASES)}. By default all.")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder with the Fashion-MNIST files.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Of the speed-up at equal quality.")] = 3,
    epochs: Annotated[int, typer.Option(min=1, help="To time for a speed, after the first.")] = 3,
    batches: Annotated[int, typer.Option(min=1, help="Of an epoch. The goals are for the default.")] = BATCHES,
    step_seconds: Annotated[float, typer.Option(min=0.001, help="Of the fastest worker.")] = STEP_SECONDS,
    baselines: Annotated[Path, typer.Option(help="The convergence benchmark's trials.")] = Path("build/convergence"),
) -> None:
    for start in cases or ():
        if not any(name.startswith(start) for name in CASES):
            sys.exit(f"No case starts with '{start}'. {suggestion(start, CASES)}")
    chosen, folders = (
        [name for name in CASES if name.startswith(tuple(cases or [""]))],
        Folders(data and data.resolve()),
    )
    if "quality-mlp" in chosen and namespaces.ENTERED not in os.environ:
        _fetch(folders)
    namespaces.enter()
    in_processes = partial(train_all, folders=folders, processes=max(1, int(machine.cores())))
    results = Results(baselines, range(seeds), in_processes)
    settings, missed = Settings(epochs, batches, step_seconds, range(seeds), folders, results), []
    for name in chosen:
        print(report := CASES[name](settings), flush=True)
        missed += [name] * (not all(target.met for target in report.targets))
    if missed:
        sys.exit(f"A goal was missed in: {', '.join(missed)}.")


def _fetch(folders: Folders) -> None:
    """Keras cannot download the images from within the namespace. And a wrong folder is told before any case."""
    try:
        images(folders)
    except HetepsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    program.run(lambda: typer.run(main))
