"""A simulated cluster whose network takes time, and whose epochs are short enough for their ends to count."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from benchmarks.convergence.fleets import CARD_BITS, EPOCH_BATCHES, STEP_SECONDS
from heteps.testing import Result, SimulatedCluster
from heteps.testing.models import Indices, SimulatedModel
from heteps.testing.script import TrainingSpec


class NetworkedCluster(SimulatedCluster):
    """A cluster on which any model's weights take `crossing` steps of the fastest worker over one card.

    Each byte of a tiny model stands for many, so that headers count as little as they do for a real one. The passes
    through the data are cut into epochs of EPOCH_BATCHES. The server "sg0-1" shares the card of the worker "g0-1".
    """

    def __init__(self, crossing: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._bytes = crossing * STEP_SECONDS * CARD_BITS / 8

    def _run(self, spec: TrainingSpec, simulated: SimulatedModel) -> Result:
        inflation, size = self._bytes / simulated.layout.pushed_size, EPOCH_BATCHES * spec.reference
        self._hardware = {
            name: own._replace(inflation=inflation, host=name.removeprefix("s")) for name, own in self._hardware.items()
        }
        random = np.random.RandomState(self._seed)
        passes = np.concatenate([random.permutation(spec.examples) for _ in range(spec.epochs)])

        @cache
        def order(epoch: int) -> Indices:
            return passes[epoch * size : (epoch + 1) * size]

        return super()._run(replace(spec, examples=size, epochs=len(passes) // size, order=order), simulated)
