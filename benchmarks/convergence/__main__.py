"""The program of the convergence benchmark: `python -m benchmarks.convergence [STUDY...]`.

A missed target fails it, if the run has as many seeds as the targets are for.
"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import program
from benchmarks.convergence.data import Folders, ratings
from benchmarks.convergence.processes import train_all
from benchmarks.convergence.results import Results
from benchmarks.convergence.studies import STUDIES
from benchmarks.convergence.workloads import MODELS, WORKLOADS
from heteps.config import machine
from heteps.errors import suggestion

TARGET_SEEDS = 3  # the targets are for a mean of so many. A single seed may miss them by chance


def main(
    studies: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(STUDIES)}. By default all.")] = None,
    model: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(MODELS)}. By default all.")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder with the Fashion-MNIST files.")] = None,
    ratings_folder: Annotated[Path | None, typer.Option("--ratings", help="The folder of MovieLens 100K.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = TARGET_SEEDS,
    first_seed: Annotated[int, typer.Option(min=0, help="Search with other seeds than those that are reported.")] = 0,
    processes: Annotated[int | None, typer.Option(min=1, help="By default one a core.")] = None,
    out: Annotated[Path, typer.Option(help="For each finished trial.")] = Path("build/convergence"),
) -> None:
    studies, models, folders = studies or list(STUDIES), model or list(MODELS), Folders(data, ratings_folder)
    for kind, given, known in (("study", studies, STUDIES), ("model", models, MODELS)):
        for name in given:
            if name not in known:
                sys.exit(f"There is no {kind} '{name}'. {suggestion(name, known)}")
    if "recommender" in models and not all("network" in name for name in studies):
        ratings(folders)  # they cannot be downloaded, so their absence is told before hours of training
    in_processes = partial(train_all, folders=folders, processes=processes or max(1, int(machine.cores())))
    results, met = Results(out, range(first_seed, first_seed + seeds), in_processes), True
    for name in studies:
        print(report := STUDIES[name](results, [each for each in WORKLOADS if each.model in models]), flush=True)
        met &= all(target.met for target in report.targets)
    if seeds < TARGET_SEEDS:
        print(f"The targets are for a mean of {TARGET_SEEDS} seeds, so this run neither passes nor fails them.")
    elif not met:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    program.run(lambda: typer.run(main))
