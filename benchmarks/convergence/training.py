"""The training of one trial on the simulated cluster."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.convergence.ablations import ABLATIONS, ablated
from benchmarks.convergence.data import Folders, Part
from benchmarks.convergence.fleets import FLEETS
from benchmarks.convergence.networked import NetworkedCluster
from benchmarks.convergence.recommender import Recommender
from benchmarks.convergence.trial import READINGS, Outcome, Reading, Trial
from benchmarks.convergence.workloads import MODELS
from heteps import HetepsError, optimizers
from heteps.testing import Result, SimulatedCluster
from heteps.testing.script import Observer, TrainingSpec
from heteps.workers.modes import checked_mode


def train(trial: Trial, folders: Folders) -> Outcome:
    run = _Run(trial, *MODELS[trial.workload.model].load(folders))
    try:
        with ablated(trial.method), np.errstate(all="ignore"):
            result = run.recommender() if trial.workload.model == "recommender" else run.keras_model()
    except HetepsError as error:
        if "NaN or infinity" not in str(error):
            raise
        return Outcome([])
    assert all(result.fired.values()), "a fault did not happen"
    start = result.report["epochs"][0]["started"] if FLEETS[trial.fleet].crossing else 0.0  # after the measuring
    return Outcome(run.readings, run.seconds - start)


class _Run:
    """A trial's job, and the readings that it has made so far."""

    def __init__(self, trial: Trial, train: Part, held_out: Part) -> None:
        self.readings: list[Reading] = []
        self.seconds = math.inf
        self._trial, self._held_out = trial, held_out
        fleet = FLEETS[trial.fleet].balanced() if trial.method == "sync" else FLEETS[trial.fleet]
        reference = round(trial.batch * MODELS[trial.workload.model].batch)
        cluster = fleet.cluster(reference, trial.examples // reference)
        cluster["seed"] = trial.seed
        self._cluster = NetworkedCluster(fleet.crossing, **cluster) if fleet.crossing else SimulatedCluster(**cluster)
        self._mode = "sync" if trial.method == "sync" else "auto" if fleet.crossing else "async"
        self._correction = "full" if trial.method in ("sync", *ABLATIONS) else trial.method
        self._batch = round(fleet.round * reference) if self._mode == "sync" else reference
        self._train = Part(*(array[: trial.examples] for array in train))  # a short run has a part of one epoch
        self._epochs = trial.examples // len(self._train.x)
        self._steps = self._epochs * math.ceil(len(self._train.x) / self._batch)
        self._every = trial.examples // READINGS

    def keras_model(self) -> Result:
        import keras

        from benchmarks.convergence import networks

        keras.utils.clear_session()
        model = networks.compiled(self._trial.workload, self._steps, self._trial.seed)
        return self._cluster.fit(
            model,
            *self._train,
            batch_size=self._batch,
            epochs=self._epochs,
            mode=self._mode,
            correction=self._correction,
            observe=self._observer(lambda _: float(model.loss(self._held_out.y, model(self._held_out.x)))),
            every=self._every,
        )

    def recommender(self) -> Result:
        workload = self._trial.workload
        model = Recommender(
            self._train,
            optimizers.named(*workload.optimizer_class),
            lambda iteration: workload.rate * workload.fraction_of_rate(iteration / self._steps),
            self._trial.seed,
        )
        mode = checked_mode(self._mode, None, self._correction)
        observe = self._observer(lambda weights: model.loss(weights, self._held_out))
        spec = TrainingSpec(len(self._train.x), self._epochs, self._batch, mode, observe=observe, every=self._every)
        return self._cluster._run(spec, model)

    def _observer(self, loss: Callable[[Any], float]) -> Observer:
        def observe(weights: Any, examples: int, seconds: float) -> None:
            if self._trial.watched or examples >= self._trial.scored_from:
                self.readings.append(Reading(examples, loss(weights)))
                self.seconds = seconds

        return observe
