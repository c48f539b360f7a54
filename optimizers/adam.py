"""Adam and AdamW."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class Adam(Optimizer):
    """m += (1 - keep) * (g - m);  v += (1 - beta_2^k) * (k * g^2 - v).

    The direction is rate * m / (sqrt(v) + epsilon), corrected for the moments' initial zeros as on one machine.
    A stretched m fills more slowly than that, which is the warm-up that a fleet needs.
    The factor k on g^2 gives every batch size the variance of a reference batch.
    """

    name = "adam"
    default_rate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.beta_1, self.beta_2) >= 1 or self.epsilon == 0:
            raise HetepsError(f"beta_1 and beta_2 of {self.name} must be below 1, and epsilon above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum", "velocity", "velocity_hat")[: 2 + self.amsgrad]

    def scalars(self, iterations: int) -> list[float]:
        return [self.beta_1**iterations, self.beta_2**iterations]

    def update(
        self,
        step: Step,
        scalars: list[float],
        weights: Floats,
        slots: Floats,
        gradient: Floats,
        reply: Floats,
    ) -> None:
        keep_m, keep_v = step.keep(self.beta_1), self.beta_2**step.weight
        scalars[0] *= self.beta_1**step.weight
        scalars[1] *= keep_v
        alpha = step.rate * math.sqrt(1 - scalars[1]) / (1 - scalars[0])
        factors = tuple(map(np.float32, (1 - keep_m, 1 - keep_v, step.weight, alpha, self.epsilon)))
        peak = slots[2] if self.amsgrad else None
        _sweep(self._motion(step, self.beta_1), factors, weights, slots[0], slots[1], peak, gradient, reply)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with weight decay on by default."""

    name = "adamw"
    weight_decay: float = 0.004


@kernel
def _sweep(
    motion: Any, factors: Any, w: Floats, m: Floats, v: Floats, peak: Floats | None, g: Floats, reply: Floats
) -> None:
    take_m, take_v, k, alpha, epsilon = factors
    for i in range(w.size):
        gradient = g[i]
        m[i] = mean = flush(m[i] + take_m * (gradient - m[i]))
        v[i] = square = flush(v[i] + take_v * (k * gradient * gradient - v[i]))
        if peak is not None:
            peak[i] = square = max(peak[i], square)
        scale = alpha / (np.sqrt(square) + epsilon)
        w[i], reply[i] = move(w[i], scale * mean, scale * gradient, motion)
