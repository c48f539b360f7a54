"""The program of the peers benchmark: `python -m benchmarks.peers [CASE...]`. A missed goal fails it."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import program
from benchmarks.errors import BenchmarkError
from benchmarks.peers import choices, comparison
from benchmarks.peers.fleets import FLEETS
from benchmarks.peers.runs import Runs
from benchmarks.peers.search import SEEDS, Search
from benchmarks.peers.spaces import PEERS, SPACES
from benchmarks.peers.workloads import EPOCHS, WORKLOADS
from heteps.errors import HetepsError, suggestion
from tests.support import namespaces

CASES = {f"{fleet}-{workload}": (fleet, workload) for fleet in FLEETS for workload in WORKLOADS}
DATA = Path("/usr/share/datasets/fashion-mnist")


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Starts of {', '.join(CASES)}. By default all.")] = None,
    data: Annotated[Path, typer.Option(help="A folder with the Fashion-MNIST files.")] = DATA,
    peer: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(SPACES)}. By default all.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="By default 3 on the slow link, and 1 on the fast.")] = None,
    search: Annotated[bool, typer.Option("--search", help=f"Tune the peers, and write {choices.PATH.name}.")] = False,
    sweeps: Annotated[int, typer.Option(min=1, help="Of the search, over all of a peer's knobs.")] = 2,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the times that the last command measured.")] = False,
    folder: Annotated[Path, typer.Option(help="Where finished runs are kept.")] = Path("build/peers"),
) -> None:
    for start in cases or ():
        if not any(name.startswith(start) for name in CASES):
            sys.exit(f"No case starts with '{start}'. {suggestion(start, CASES)}")
    for name in peer or ():
        if name not in SPACES:
            sys.exit(f"There is no peer '{name}'. {suggestion(name, SPACES)}")
    peers = {fleet: [name for name in names if name in (peer or SPACES)] for fleet, names in PEERS.items()}
    chosen = {case: each for case, each in CASES.items() if case.startswith(tuple(cases or [""])) and peers[each[0]]}
    namespaces.enter()
    for case, (_, workload) in chosen.items():
        try:
            WORKLOADS[workload].parts(data)
        except HetepsError as error:
            sys.exit(str(error))
        if not (search or resume):
            shutil.rmtree(folder / "timed" / case, ignore_errors=True)

    missed = []
    for case, (fleet, workload) in chosen.items():
        timed = folder / ("search" if search else "timed") / case
        hosts = FLEETS[fleet].for_search() if search else FLEETS[fleet]
        hosts = hosts._replace(seeds=seeds or hosts.seeds)
        with Runs(workload, hosts, data.resolve(), folder / "losses", timed) as runs:
            if search:
                losses = ", ".join(f"{runs.loss_alone(EPOCHS, SEEDS[0], factor):.4f}" for factor in (0.5, 1.0, 2.0))
                print(f"{case}: one machine's loss at half, once and twice its rate is {losses}", flush=True)
                for name in peers[fleet]:
                    choices.save(f"{case}/{name}", choice := Search(runs, SPACES[name]).choose(sweeps))
                    print(f"{case}/{name}: {choice.engine}", flush=True)
                    comparison.peer_length(runs, name, choice)  # so that the timed command has only to time
            else:
                report = comparison.measure(runs, _choices(case, peers[fleet]), goals=fleet == "slow")
                print(report, flush=True)
                missed += [case] * (not all(target.met for target in report.targets))
    if missed:
        sys.exit(f"A goal was missed in: {', '.join(missed)}.")


def _choices(case: str, peers: list[str]) -> dict[str, choices.Choice]:
    saved = choices.load()
    if lacking := [name for name in peers if f"{case}/{name}" not in saved]:
        raise BenchmarkError(f"{choices.PATH} has no settings for {', '.join(lacking)} in {case}. Run with --search.")
    return {name: saved[f"{case}/{name}"] for name in peers}


if __name__ == "__main__":
    program.run(lambda: typer.run(main))
