"""Gradient accumulation in simulated jobs, with the counting oracle still adding 1 for each example."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from heteps.testing import SimulatedCluster, cluster
from heteps.testing.script import TrainingSpec


@contextmanager
def accumulating(steps=4):
    """In async mode, workers sum so many batches for each update. `jobs` of what it gives counts the jobs that did.

    An update is the mean of its batches, as in Keras, so the learning rate is raised to match.
    """
    train, seen = SimulatedCluster.train, SimpleNamespace(jobs=0)

    def train_with_sums(self, *arguments, learning_rate, mode="async", **settings):
        if mode != "async":
            return train(self, *arguments, learning_rate=learning_rate, mode=mode, **settings)
        seen.jobs += 1
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster, "TrainingSpec", partial(TrainingSpec, accumulation=steps))
            return train(self, *arguments, learning_rate=steps * learning_rate, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedCluster, "train", train_with_sums)
        yield seen
