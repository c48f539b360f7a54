"""The cases of the accuracy benchmark: the example's short run, and the convergence benchmark's runs on images."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras

from benchmarks.convergence import data, networks
from benchmarks.convergence.workloads import MODELS, WORKLOADS
from examples import fashion_mnist

EXAMPLES = {"Example, Adam": "adam", "Example, momentum": "momentum"}
ON_IMAGES = {workload.title: workload for workload in WORKLOADS if MODELS[workload.model].load is data.images}


class Case(NamedTuple):
    """A Keras model and how it is trained."""

    build: Callable[[int], Any]  # a compiled model, from a seed
    parts: list[Any]  # the training and the test data
    batch: int
    epochs: int

    def accuracy(self, model: Any) -> float:
        """On the test data, in percent."""
        x, y = self.parts[1]
        return 100 * float((model(x).numpy().argmax(1) == y).mean())


def load(title: str, folder: Path | None) -> Case:
    if title in EXAMPLES:
        return Case(partial(_example, EXAMPLES[title]), fashion_mnist.load(folder), batch=64, epochs=3)
    model, parts = MODELS[ON_IMAGES[title].model], data.images(data.Folders(folder))
    epochs = model.steps * model.batch // len(parts[0].x)
    return Case(partial(networks.compiled, ON_IMAGES[title], model.steps), parts, model.batch, epochs)


def _example(optimizer: str, seed: int) -> Any:
    keras.utils.set_random_seed(seed)
    return fashion_mnist.build(optimizer)
