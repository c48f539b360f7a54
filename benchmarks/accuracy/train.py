"""A script that trains each case with each seed, on one side of the comparison: `train.py SIDE PLAN_FILE`.

It writes the accuracy and the pushes of each run beside the plan. The sides are:

- `plain`, for Keras alone. Its `fit` shuffles arrays into one order, whatever the seed;
- `permuted`, the same with the examples first permuted by the seed;
- a compression, for a job of real processes;
- `simulated`, and `replayed`, where the simulator follows the order of the pushes of the side `none`.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import heteps
from benchmarks.accuracy import cases, order
from benchmarks.accuracy.runs import CLUSTER, Plan, Run
from benchmarks.convergence.fleets import JITTER, NO_NETWORK
from heteps.config import cluster
from heteps.config.settings import COMPRESSIONS
from heteps.testing import SimulatedCluster


def main(side: str, plan: Plan, folder: Path) -> None:
    strategy = heteps.Strategy("async") if side in COMPRESSIONS else None
    for title in plan.titles[side]:
        case = cases.load(title, Path(plan.data) if plan.data else None)
        for run in (Run(folder, side, title, seed) for seed in range(plan.seeds)):
            with strategy.scope() if strategy else nullcontext():
                model = case.build(run.seed)
            with order.recorded() as pushes:
                if side in ("simulated", "replayed"):
                    _simulate(model, case, run)
                else:
                    x, y = case.parts[0]
                    rows = np.random.RandomState(run.seed).permutation(len(x)) if side == "permuted" else slice(None)
                    model.fit(x[rows], y[rows], batch_size=case.batch, epochs=case.epochs, verbose=0)
            run.pushes_of(strategy.rank if strategy else 0).write_text(json.dumps(pushes))
            if strategy is None or strategy.is_chief:
                run.accuracy_file.write_text(str(case.accuracy(model)))


def _simulate(model: Any, case: cases.Case, run: Run) -> None:
    """The real job's cluster file names bandwidths, so each of its servers must be told to have no network."""
    bandwidth = dict.fromkeys(["*", *cluster.load(CLUSTER).servers], NO_NETWORK["bandwidth"])
    network: dict[str, Any] = NO_NETWORK | {"bandwidth": bandwidth}
    simulated = SimulatedCluster(CLUSTER, seed=run.seed, jitter=JITTER, **network)
    with order.replayed(run._replace(side="none").order()) if run.side == "replayed" else nullcontext():
        simulated.fit(model, *case.parts[0], batch_size=case.batch, epochs=case.epochs)


if __name__ == "__main__":
    main(sys.argv[1], Plan(*json.loads(Path(sys.argv[2]).read_text())), Path(sys.argv[2]).parent)
