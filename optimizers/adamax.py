"""Adamax: Adam with the largest recent gradient for its scale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class Adamax(Optimizer):
    """m += (1 - keep) * (g - m);  u = max(beta_2^k * u, sqrt(k) * |g|).

    The direction is rate * m / (u + epsilon), corrected for the initial zero of m as on one machine.
    The factor sqrt(k) gives every batch size the noise of a reference batch.
    """

    name = "adamax"
    default_rate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta_1 >= 1 or self.beta_2 > 1 or np.float32(self.epsilon) == 0:
            raise HetepsError("beta_1 of adamax must be below 1, beta_2 at most 1, and epsilon above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum", "norm")

    def scalars(self, iterations: int) -> list[float]:
        return [self.beta_1**iterations]

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        keep_m, keep_u = step.keep(self.beta_1), self.beta_2**step.weight
        scalars[0] *= self.beta_1**step.weight
        alpha = step.rate / (1 - scalars[0])
        factors = tuple(map(np.float32, (1 - keep_m, keep_u, math.sqrt(step.weight), alpha, self.epsilon)))
        _sweep(self._motion(step, self.beta_1), factors, weights, slots[0], slots[1], gradient, reply)


@kernel
def _sweep(motion: Any, factors: Any, w: Floats, m: Floats, u: Floats, g: Floats, reply: Floats) -> None:
    take_m, keep_u, root_k, alpha, epsilon = factors
    for i in range(w.size):
        gradient = g[i]
        m[i] = mean = flush(m[i] + take_m * (gradient - m[i]))
        u[i] = norm = flush(max(keep_u * u[i], root_k * abs(gradient)))
        scale = alpha / (norm + epsilon)
        w[i], reply[i] = move(w[i], scale * mean, scale * gradient, motion)
