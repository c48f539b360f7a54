"""A file for each finished trial, so that a run can be stopped and resumed."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean

import numpy as np

from benchmarks.convergence.fleets import FLEETS, STEP_SECONDS
from benchmarks.convergence.speedup import LENGTHS, Curve, equivalent_length, speed_up
from benchmarks.convergence.trial import Outcome, Reading, Trial
from benchmarks.convergence.workloads import MODELS, Workload
from heteps import optimizers
from heteps.optimizers.outer import Outer, local_step
from heteps.optimizers.staleness import Clock
from heteps.protocol.messages.local import Fleet
from heteps.workers.local.pacing import WIDTHS, Pacing

TrainAll = Callable[[list[Trial]], Iterable[tuple[Trial, Outcome]]]


class Results:
    """The outcomes of trials, each with every seed.

    One machine's and sync mode's are kept whatever becomes of the staleness correction. The others lie in a folder
    for each version of it, so a changed rule starts those afresh.
    """

    def __init__(self, folder: Path, seeds: range, train_all: TrainAll) -> None:
        self._folder, self._seeds, self._train_all = folder, seeds, train_all

    def with_one_seed(self) -> "Results":
        return Results(self._folder, self._seeds[:1], self._train_all)

    def each_seed(self) -> list["Results"]:
        return [Results(self._folder, range(seed, seed + 1), self._train_all) for seed in self._seeds]

    def complete(self, trials: Iterable[Trial]) -> None:
        """Train those that have no outcome yet."""
        distinct = list(trials)
        seeded = {self._path(each): each for seed in self._seeds for t in distinct if (each := replace(t, seed=seed))}
        missing = [trial for path, trial in seeded.items() if not path.exists()]
        for number, (trial, outcome) in enumerate(self._train_all(missing), 1):
            path = self._path(trial)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(outcome._asdict()))
            path.with_suffix(".part").replace(path)
            print(f"{number}/{len(missing)}  {trial.name}  {outcome.loss(trial):.4f}", file=sys.stderr)

    def outcomes(self, trial: Trial) -> list[Outcome]:
        """One for each seed."""
        saved = [json.loads(self._path(replace(trial, seed=seed)).read_text()) for seed in self._seeds]
        return [Outcome([Reading(*reading) for reading in each["readings"]], each["seconds"]) for each in saved]

    def losses(self, trial: Trial) -> list[float]:
        return [outcome.loss(trial) for outcome in self.outcomes(trial)]

    def loss(self, trial: Trial) -> float:
        return mean(self.losses(trial))

    def curve(self, workload: Workload) -> Curve:
        return {trial.length: self.loss(trial) for trial in baseline(workload)}

    def equivalent_length(self, workload: Workload, trial: Trial) -> float:
        return equivalent_length(self.curve(workload), self.loss(trial))

    def speed_up(self, workload: Workload, trial: Trial) -> float:
        """Of a trial against one machine on `workload`, from the seeds' mean losses and times."""
        seconds = mean(outcome.seconds for outcome in self.outcomes(trial))
        return speed_up(self.curve(workload), self.loss(trial), seconds, MODELS[workload.model].steps * STEP_SECONDS)

    def _path(self, trial: Trial) -> Path:
        rule = f"rule-{rule_digest(trial.workload.optimizer_class[0])}" if trial.stale else "baselines"
        if FLEETS[trial.fleet].crossing:
            rule = f"outer-{outer_digest()}"
        return self._folder / rule / f"{trial.name}.json"


def baseline(workload: Workload) -> list[Trial]:
    """The runs of one machine that a fleet is measured against."""
    return [Trial(workload, length=length) for length in LENGTHS]


@cache
def rule_digest(optimizer: str) -> str:
    """A digest of what an optimizer makes of some stale pushes. Unlike one of the source, it outlives a new comment."""
    rule, random, digest = optimizers.named(optimizer, {}), np.random.RandomState(0), hashlib.sha256()
    for lag in (2, 15, 63):
        for iterations in (0, 1000, 100_000):
            clock, scalars = Clock(4, lag, iterations, 1000, grown=iterations / 10), rule.scalars(iterations)
            weights, reply, *_ = state = np.zeros((2 + len(rule.slots), 4), np.float32)
            for number, gradient in enumerate(random.normal(size=(20, 4)).astype(np.float32)):
                step = clock.advance(1 + number % 8, clock.examples - random.randint(8 * lag), 0.1 / (1 + number))
                rule.apply(step._replace(ahead=bool(number % 5)), scalars, weights, state[2:], gradient, reply)
                digest.update(state.tobytes())
    return digest.hexdigest()[:12]


def outer_digest() -> str:
    """Likewise for the outer rule of local mode, with the length of a round and the bits of its rounding."""
    fleets = [Fleet(workers=workers, step_seconds=step) for workers in (1.5, 3, 16) for step in (0.02, 1)]
    pushes = [Pacing(None, 1, 0).due(1000, fleet, 8) for fleet in fleets]
    random, digest = np.random.RandomState(0), hashlib.sha256(str((pushes, WIDTHS)).encode())
    for workers in (1.5, 8):
        for grown in (0, 100, 10_000):
            clock, (weights, reply, *_) = Clock(4, 0, 0, 1000, grown=grown), (state := np.zeros((3, 4), np.float32))
            for number, change in enumerate(random.normal(size=(20, 4)).astype(np.float32)):
                step = local_step(clock, 1 + 4 * number, clock.examples - random.randint(400), 1 / workers, workers)
                Outer().apply(step, [], weights, state[2:], change, reply)
                digest.update(state.tobytes())
    return digest.hexdigest()[:12]
