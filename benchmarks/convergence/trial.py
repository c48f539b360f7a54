"""A trial, which is one training run, and its outcome."""

import math
from dataclasses import dataclass, replace
from statistics import mean
from typing import NamedTuple

from benchmarks.convergence.workloads import MODELS, Workload

READINGS = 100  # times in a run at which the held-out loss may be read
LAST_READINGS = 10  # at a constant rate the loss swings, so a run's loss is the mean of these


@dataclass(frozen=True)
class Trial:
    """The settings of one training run. `method` is a correction of async mode, "sync", or an ablation."""

    workload: Workload
    fleet: str = "one"
    method: str = "full"
    length: float = 1.0  # the fraction of a whole run's examples, with a whole schedule of its own
    batch: float = 1.0  # the factor on the reference batch, for one machine that stands for a round of sync mode
    watched: bool = False  # whether the loss is read all along, and not only at the end
    seed: int = 0

    @property
    def examples(self) -> int:
        model = MODELS[self.workload.model]
        return round(self.length * model.steps * model.batch)

    @property
    def name(self) -> str:
        model, optimizer, schedule, rate = vars(self.workload).values()
        parts = (model, optimizer, schedule, f"{rate:.3g}", self.fleet, self.method, self.examples, f"{self.batch:g}")
        return "-".join(map(str, (*parts, *["watched"] * self.watched, self.seed))).replace(" ", "_")

    @property
    def stale(self) -> bool:
        """Whether its outcome depends on the staleness correction."""
        return self.fleet != "one" and self.method != "sync"

    @property
    def scored_from(self) -> float:
        """The examples from which on a reading counts towards the run's loss."""
        last = LAST_READINGS if self.workload.schedule == "constant" else 1
        return self.examples * (1 - (last - 1) / READINGS)

    def at_rate(self, factor: float) -> "Trial":
        return replace(self, workload=replace(self.workload, rate=self.workload.rate * factor))


class Reading(NamedTuple):
    """The held-out loss of the true weights, after so many examples."""

    examples: int
    loss: float


class Outcome(NamedTuple):
    """What a trial has measured. One with no readings has diverged: a gradient was not finite, which ended the job."""

    readings: list[Reading]
    seconds: float = math.inf  # virtual

    def loss(self, trial: Trial) -> float:
        losses = [reading.loss for reading in self.readings if reading.examples >= trial.scored_from]
        return mean(losses) if losses and all(map(math.isfinite, losses)) else math.inf
