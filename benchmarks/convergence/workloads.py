"""The workloads of the convergence benchmark: a model, an optimizer and a schedule, as one machine trains them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.convergence import data

WARM_UP = 0.05  # of a run with cosine decay


class Model(NamedTuple):
    """A model's data, and the length of its runs."""

    title: str
    load: Callable[[data.Folders], list[data.Part]]
    batch: int  # the reference batch
    steps: int  # of a whole run: at least 500 rounds of 16 workers, and a number of epochs that is a power of 2


MODELS = {
    "mlp": Model("MLP", data.images, batch=32, steps=15_000),
    "cnn": Model("CNN", data.images, batch=24, steps=10_000),
    "transformer": Model("Transformer", data.text, batch=8, steps=8_000),
    "recommender": Model("Recommender", data.ratings, batch=40, steps=8_000),
}

# Each optimizer's class in Keras and its settings. A name that is not here stands for that class as it comes.
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "momentum": ("sgd", {"momentum": 0.9}),
    "clipped Adam": ("adam", {"beta_2": 0.99, "global_clipnorm": 1.0}),
    "eager Adagrad": ("adagrad", {"initial_accumulator_value": 1e-5}),
}


@dataclass(frozen=True)
class Workload:
    """A way to train a model. Its `rate` is the best for one machine, to within a factor of 2."""

    model: str
    optimizer: str
    schedule: str  # "cosine", which warms up first, or "constant"
    rate: float

    @property
    def title(self) -> str:
        return f"{MODELS[self.model].title}, {self.optimizer.split()[-1]}, {self.schedule}"

    @property
    def optimizer_class(self) -> tuple[str, dict[str, Any]]:
        """The optimizer's name in Keras and heteps, and its settings."""
        return _OPTIMIZERS.get(self.optimizer, (self.optimizer.lower(), {}))

    def fraction_of_rate(self, progress: float) -> float:
        """The schedule, for a `progress` from 0 to 1."""
        if self.schedule == "constant":
            return 1.0
        if progress < WARM_UP:
            return progress / WARM_UP
        return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def _both(model: str, optimizer: str, cosine: float, constant: float) -> list[Workload]:
    return [Workload(model, optimizer, "cosine", cosine), Workload(model, optimizer, "constant", constant)]


WORKLOADS = [
    *_both("mlp", "Adam", cosine=0.002, constant=0.001),
    *_both("mlp", "momentum", cosine=0.03, constant=0.01),
    *_both("cnn", "Adam", cosine=0.002, constant=0.001),
    *_both("cnn", "momentum", cosine=0.02, constant=0.01),
    *_both("transformer", "clipped Adam", cosine=0.005, constant=0.0025),
    *_both("recommender", "eager Adagrad", cosine=0.15, constant=0.1),
]
# The servers' other optimizers. Ftrl solves its weights from the rate, so a warm-up would set them all to 0.
OTHER_OPTIMIZERS = [
    Workload("mlp", optimizer, "constant" if optimizer == "Ftrl" else "cosine", rate)
    for optimizer, rate in {
        "SGD": 0.3,
        "AdamW": 0.002,
        "Nadam": 0.002,
        "Adamax": 0.008,
        "RMSprop": 0.001,
        "Adagrad": 0.2,
        "Ftrl": 0.2,
        "Lion": 0.0003,
    }.items()
]
