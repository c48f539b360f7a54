"""RMSprop, with or without momentum and centering."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """v += (1 - rho^k) * (k * g^2 - v);  m = keep * m + (1 - keep) * rate * g / sqrt(v + epsilon) / (1 - momentum).

    The direction is m. Without momentum, m only smooths, and is the plain step while the lag is 0.
    The centered form takes v - a^2 for v, where a += (1 - rho^k) * (sqrt(k) * g - a). Since a is the mean of
    what v is the mean square of, that is a variance whatever the batch sizes.
    """

    name = "rmsprop"
    default_rate = 0.001
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho > 1 or self.momentum >= 1 or np.float32(self.epsilon) == 0:
            raise HetepsError("rho of rmsprop must be at most 1, momentum below 1, and epsilon above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity", "momentum" if self.momentum else "smoothing", "average_gradient")[: 2 + self.centered]

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        keep = step.keep(self.momentum)
        gain = step.rate / (1 - self.momentum)
        take_v, root_k = 1 - self.rho**step.weight, math.sqrt(step.weight)
        factors = tuple(map(np.float32, (take_v, root_k, keep, 1 - keep, gain, self.epsilon)))
        center = slots[2] if self.centered else None
        _sweep(self._motion(step, self.momentum), factors, weights, slots[0], slots[1], center, gradient, reply)


@kernel
def _sweep(
    motion: Any, factors: Any, w: Floats, v: Floats, m: Floats, a: Floats | None, g: Floats, reply: Floats
) -> None:
    take, root_k, keep, take_m, gain, epsilon = factors
    for i in range(w.size):
        gradient = g[i]
        scaled = root_k * gradient
        v[i] = square = flush(v[i] + take * (scaled * scaled - v[i]))
        if a is not None:
            a[i] = mean = flush(a[i] + take * (scaled - a[i]))
            square = max(square - mean * mean, np.float32(0))  # rounding can take it below 0
        fresh = gain * gradient / np.sqrt(square + epsilon)
        m[i] = direction = flush(keep * m[i] + take_m * fresh)
        w[i], reply[i] = move(w[i], direction, fresh, motion)
