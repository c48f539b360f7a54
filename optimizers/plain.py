"""The rules of variables that no optimizer trains."""

from dataclasses import dataclass

import numpy as np

from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Rule


@dataclass(frozen=True)
class AddDelta(Rule):
    """A push holds the change that the worker's step made, as to batch-normalisation statistics.

    For a moving average, `forget` is the part of the old value that a step drops. The worker adds that part of
    its own old value to the push, and the server drops that part of the current one: w += push - forget * w.
    However stale the push, the result is then an average of real statistics, and a variance stays positive.
    """

    name = "delta"
    forget: float = 0.0

    def apply(
        self,
        step: Step,
        scalars: list[float],
        weights: Floats,
        slots: Floats,
        gradient: Floats,
        reply: Floats,
    ) -> None:
        weights += gradient - np.float32(self.forget) * weights if self.forget else gradient
        reply[:] = weights


@dataclass(frozen=True)
class Frozen(Rule):
    """Bytes of any dtype that only an assignment changes. They are no part of a step's traffic."""

    name = "frozen"
    pushed = False
