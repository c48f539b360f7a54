"""The program of the accuracy benchmark: `python -m benchmarks.accuracy [CASE...]`. A missed target fails it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.accuracy.cases import EXAMPLES, ON_IMAGES
from benchmarks.accuracy.order import Staleness
from benchmarks.accuracy.runs import CLUSTER, ROOT, Plan, Run
from benchmarks.report import Report, Target
from heteps.config.settings import COMPRESSION, COMPRESSIONS

MAIN_SIDES = {
    "plain": "Plain Keras",
    "none": "Real processes",
    "replayed": "Simulated, in their order",
    "simulated": "Simulated",
}
EXAMPLE_SIDES = {
    "permuted": "Plain Keras, permuted",
    **{name: f"Real, with `{name}`" for name in COMPRESSIONS if name != "none"},
}
SIDES = MAIN_SIDES | EXAMPLE_SIDES
MOST_POINTS_LOST = 0.5
_SECONDS = 3 * 3600


def main(
    cases: Annotated[list[str] | None, typer.Argument(help="The start of a case's title. By default all.")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder with the Fashion-MNIST files.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    known = [*EXAMPLES, *ON_IMAGES]
    for start in cases or ():
        if not any(title.startswith(start) for title in known):
            sys.exit(f"No case starts with '{start}'. They are: {'; '.join(known)}.")
    chosen = [title for title in known if title.startswith(tuple(cases or [""]))]
    titles = {side: [title for title in chosen if side in MAIN_SIDES or title in EXAMPLES] for side in SIDES}
    plan = Plan(titles, seeds, str(data.resolve()) if data else None)
    with TemporaryDirectory() as folder:
        _train(plan, Path(folder))
        print(accuracy := _accuracy(plan, Path(folder)), _staleness(plan, Path(folder)), sep="\n")
    if not all(target.met for target in accuracy.targets):
        sys.exit("A target was missed.")


def _train(plan: Plan, folder: Path) -> None:
    """The real jobs come first, and have the machine to themselves."""
    script, plan_file, report = Path(__file__).with_name("train.py"), folder / "plan.json", folder / "report.json"
    plan_file.write_text(json.dumps(plan))
    for side in (side for side in COMPRESSIONS if plan.titles[side]):
        _python("-m", "heteps", "run", "--cluster", CLUSTER, "--report", report, script, side, plan_file, rounding=side)
        _python(ROOT / "examples/check_report.py", report)
    in_one_process = [side for side in SIDES if side not in COMPRESSIONS]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda side: _python(script, side, plan_file), in_one_process))


def _python(*arguments: object, rounding: str = "none") -> None:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NO_GCE_CHECK": "true", COMPRESSION: rounding}
    command = [sys.executable, *map(str, arguments)]
    if subprocess.run(command, env=environment, stdout=sys.stderr, timeout=_SECONDS, check=False).returncode:
        raise typer.Exit(1)


def _accuracy(plan: Plan, folder: Path) -> Report:
    rows, leads = [["", *SIDES.values()]], {}
    for title in plan.titles["plain"]:
        found = {
            side: [float(Run(folder, side, title, seed).accuracy_file.read_text()) for seed in range(plan.seeds)]
            for side in SIDES
            if title in plan.titles[side]
        }
        cells = {side: f"{mean(each):.2f} ± {(max(each) - min(each)) / 2:.2f}" for side, each in found.items()}
        rows.append([title, *(cells.get(side, "") for side in SIDES)])
        leads[title] = mean(found["none"]) - mean(found["plain"])
    target = Target.at_least("Real processes' points over plain Keras", leads, -MOST_POINTS_LOST)
    return Report("Test accuracy in percent, as the mean of the seeds ± half their range", rows, [target])


def _staleness(plan: Plan, folder: Path) -> Report:
    rows = [["", "Mean", "Standard deviation", "Greatest", "Correlation with the worker's last"]]
    for side in ("none", "replayed", "simulated"):
        runs = (Run(folder, side, title, seed) for title in plan.titles[side] for seed in range(plan.seeds))
        columns = zip(*(Staleness.of(run.order()) for run in runs), strict=True)
        rows.append([SIDES[side], *(f"{mean(column):.2f}" for column in columns)])
    return Report("Staleness, as the mean of all runs", rows, [])


if __name__ == "__main__":
    typer.run(main)
