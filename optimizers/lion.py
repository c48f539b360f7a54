"""Lion: steps of one size, along the sign of a momentum."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class Lion(Optimizer):
    """The direction is rate * sign(m + (1 - beta_1^k) * (g - m)); then m += (1 - keep) * (g - m).

    Only beta_2 is a memory, so only it is stretched. The part of g under the sign is what turns the direction
    in time, so the look-ahead needs no bend. The batch weight scales the rate, not what is under the sign.
    """

    name = "lion"
    default_rate = 0.001
    beta_1: float = 0.9
    beta_2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta_1 == 0 or max(self.beta_1, self.beta_2) > 1:
            raise HetepsError("beta_1 and beta_2 of lion must be at most 1, and beta_1 above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum",)

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        factors = tuple(map(np.float32, (1 - self.beta_1**step.weight, 1 - step.keep(self.beta_2), step.rate)))
        _sweep(self._motion(step, self.beta_2), factors, weights, slots[0], gradient, reply)


@kernel
def _sweep(motion: Any, factors: Any, w: Floats, m: Floats, g: Floats, reply: Floats) -> None:
    take_1, take_2, rate = factors
    for i in range(w.size):
        mean = m[i]
        change = g[i] - mean
        m[i] = flush(mean + take_2 * change)
        direction = rate * np.sign(mean + take_1 * change)
        w[i], reply[i] = move(w[i], direction, direction, motion)
