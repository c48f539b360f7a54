"""Gradient descent, with or without momentum."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import flush, kernel, move
from heteps.optimizers.policy import CAUTIOUS, Step
from heteps.optimizers.rule import Floats, Optimizer


@dataclass(frozen=True)
class SGD(Optimizer):
    """m = keep * m - (1 - keep) * rate * g / (1 - momentum); the direction is -m.

    Nesterov's form takes that average once more for the direction.
    Without momentum, m only smooths, and is the plain step while the lag is 0.
    """

    name = "sgd"
    default_rate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.momentum >= 1:
            raise HetepsError(f"momentum of sgd must be below 1, not {self.momentum}.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ("smoothing",)

    @property
    def caution(self) -> float:
        return CAUTIOUS

    def update(
        self,
        step: Step,
        scalars: list[float],
        weights: Floats,
        slots: Floats,
        gradient: Floats,
        reply: Floats,
    ) -> None:
        keep = step.keep(self.momentum)
        factors = tuple(map(np.float32, (keep, 1 - keep, step.rate / (1 - self.momentum))))
        nesterov = self.nesterov and self.momentum > 0
        _sweep(self._motion(step, self.momentum), factors, nesterov, weights, slots[0], gradient, reply)


@kernel
def _sweep(motion: Any, factors: Any, nesterov: bool, w: Floats, m: Floats, g: Floats, reply: Floats) -> None:
    keep, take, gain = factors
    for i in range(w.size):
        fresh = gain * g[i]
        m[i] = velocity = flush(keep * m[i] - take * fresh)
        w[i], reply[i] = move(w[i], take * fresh - keep * velocity if nesterov else -velocity, fresh, motion)
