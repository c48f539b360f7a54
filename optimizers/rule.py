"""What every update rule provides."""

import math
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.policy import Step

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Rule:
    """A value that says how pushes change some bytes. All state is passed in."""

    name: ClassVar[str]
    pushed: ClassVar[bool] = True

    @property
    def slots(self) -> tuple[str, ...]:
        """Arrays of state, each as large as the weights, under the names that Keras gives them."""
        return ()

    def scalars(self, iterations: int) -> list[float]:
        """The state that is not per element, as it stands after so many ordinary steps."""
        return []

    def apply(
        self,
        step: Step,
        scalars: list[float],
        weights: Floats,
        slots: Floats,
        gradient: Floats,
        reply: Floats,
    ) -> None:
        """Update `scalars`, `weights` and `slots` (a row each) in place, and fill `reply`."""
        raise NotImplementedError

    def to_wire(self) -> dict[str, Any]:
        return {"name": self.name, "settings": asdict(self)}


@dataclass(frozen=True)
class Optimizer(Rule):
    """A rule that follows gradients. Decay comes first, as in Keras: w -= stride * rate * weight_decay * w."""

    default_rate: ClassVar[float]
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise HetepsError(f"{field.name} of {self.name} must be a number from 0 up, not {value!r}.")
            object.__setattr__(self, field.name, bool(value) if field.type is bool else float(value))

    def _motion(self, step: Step) -> tuple[np.float32, np.float32, np.float32]:
        """The first arguments of every kernel: decay, stride and look-ahead."""
        stride = step.stride
        return np.float32(stride * step.rate * self.weight_decay), np.float32(stride), np.float32(step.ahead)
