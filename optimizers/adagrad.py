"""Adagrad."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """a += (k * g)^2;  m = keep * m + (1 - keep) * rate * g / sqrt(a + epsilon).

    The direction is m, which only smooths, and is the plain step while the lag is 0.
    The accumulator is a sum over time: a push stands for k reference batches, each with the square k * g^2.
    """

    name = "adagrad"
    default_rate = 0.001
    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.float32(self.epsilon) == 0:
            raise HetepsError("epsilon of adagrad must be above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("accumulator", "smoothing")

    def initial(self, slot: str) -> float:
        return self.initial_accumulator_value if slot == "accumulator" else 0.0

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        keep = step.keep(0)
        factors = tuple(map(np.float32, (step.weight**2, keep, 1 - keep, step.rate, self.epsilon)))
        _sweep(self._motion(step, 0), factors, weights, slots[0], slots[1], gradient, reply)


@kernel
def _sweep(motion: Any, factors: Any, w: Floats, a: Floats, m: Floats, g: Floats, reply: Floats) -> None:
    k_squared, keep, take, rate, epsilon = factors
    for i in range(w.size):
        gradient = g[i]
        a[i] = total = a[i] + k_squared * gradient * gradient
        fresh = rate * gradient / np.sqrt(total + epsilon)
        m[i] = direction = flush(keep * m[i] + take * fresh)
        w[i], reply[i] = move(w[i], direction, fresh, motion)
