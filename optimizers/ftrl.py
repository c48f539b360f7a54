"""Ftrl: follow the regularized leader."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel
from heteps.optimizers.policy import BOLD, CAUTIOUS, Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """n += (k * g)^2;  m += (1 - keep) * (g + 2 * shrinkage * w - m).

    With s(n) = n^-learning_rate_power, z += stride * m - (s(n) - s(n before)) * w / rate.
    Then w = (clip(z, -l1, l1) - z) / ((s(n) + beta) / rate + 2 * l2).
    The weight is computed from the state, so it is z whose path is smoothed, shortened and extrapolated.
    Where the formula would divide by 0, as it does with a rate of 0, the weight stays.
    """

    name = "ftrl"
    default_rate = 0.001
    signed = ("learning_rate_power",)
    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate_power > 0:
            raise HetepsError(f"learning_rate_power of ftrl must be at most 0, not {self.learning_rate_power}.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("accumulator", "linear", "smoothing")

    @property
    def caution(self) -> float:
        return BOLD if self.learning_rate_power <= -0.5 else CAUTIOUS

    def initial(self, slot: str) -> float:
        return self.initial_accumulator_value if slot == "accumulator" else 0.0

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        if np.float32(step.rate) == 0:
            reply[:] = weights
            return
        keep, shrinkage = step.keep(0), 2 * self.l2_shrinkage_regularization_strength
        l1, l2 = self.l1_regularization_strength, 2 * self.l2_regularization_strength + self.beta / step.rate
        factors = tuple(map(np.float32, (step.weight**2, keep, 1 - keep, step.rate, shrinkage, l1, l2)))
        power = None if self.learning_rate_power == -0.5 else np.float32(-self.learning_rate_power)
        _sweep(self._motion(step, 0), factors, power, weights, slots[0], slots[1], slots[2], gradient, reply)


@kernel
def _sweep(
    motion: Any,
    factors: Any,
    power: np.float32 | None,
    w: Floats,
    n: Floats,
    z: Floats,
    m: Floats,
    g: Floats,
    reply: Floats,
) -> None:
    """A `power` of None is the square root, which unlike other powers has a vector instruction."""
    decay, stride, lead, along, towards = motion
    k_squared, keep, take, rate, shrinkage, l1, l2 = factors
    for i in range(w.size):
        weight, gradient, before = w[i] - decay * w[i], g[i], n[i]
        n[i] = after = before + k_squared * gradient * gradient
        if power is None:
            old, new = np.sqrt(before), np.sqrt(after)
        else:
            old, new = before**power, after**power
        fresh = gradient + shrinkage * weight
        m[i] = direction = flush(keep * m[i] + take * fresh)
        z[i] = linear = z[i] + (stride * (direction + lead * (fresh - direction)) - (new - old) / rate * weight)
        ahead = linear + along * direction + towards * fresh
        quadratic = new / rate + l2
        w[i] = (min(max(linear, -l1), l1) - linear) / quadratic if quadratic else weight
        reply[i] = (min(max(ahead, -l1), l1) - ahead) / quadratic if quadratic else weight
