"""The rules of variables that no optimizer trains."""

from dataclasses import dataclass

import numpy as np

from heteps.optimizers.policy import Step
from heteps.optimizers.rule import Floats, Rule


@dataclass(frozen=True)
class AddDelta(Rule):
    """A push holds the change that the worker's step made, as to batch-normalisation statistics."""

    name = "delta"

    def apply(
        self,
        step: Step,
        scalars: list[float],
        weights: Floats,
        slots: Floats,
        gradient: Floats,
        reply: Floats,
    ) -> None:
        np.add(weights, gradient, out=weights)
        reply[:] = weights


@dataclass(frozen=True)
class Frozen(Rule):
    """Bytes of any dtype that only an assignment changes. They are no part of a step's traffic."""

    name = "frozen"
    pushed = False
