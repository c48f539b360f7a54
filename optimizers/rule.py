"""What every update rule provides."""

import math
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Motion, kernel
from heteps.optimizers.policy import BOLD, Step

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

    def initial(self, slot: str) -> float:
        """What a slot holds before the first push."""
        return 0.0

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
    signed: ClassVar[tuple[str, ...]] = ()  # the settings that may be negative
    weight_decay: float = 0.0
    use_ema: bool = False
    ema_momentum: float = 0.99
    ema_overwrite_frequency: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, Real) or not math.isfinite(value) or (value < 0 and field.name not in self.signed):
                raise HetepsError(f"{field.name} of {self.name} must be a number from 0 up, not {value!r}.")
            object.__setattr__(self, field.name, bool(value) if field.type is bool else float(value))

    @property
    def moments(self) -> tuple[str, ...]:
        """The slots that `update` is given."""
        raise NotImplementedError

    @property
    def slots(self) -> tuple[str, ...]:
        return (*self.moments, "average") if self.use_ema else self.moments

    @property
    def caution(self) -> float:
        """The step is divided by span to this power. This one suits a step that is scaled by its own gradients."""
        return BOLD

    def counters(self, iterations: int) -> dict[str, float]:
        """The scalar variables of the Keras optimizer, by attribute, after so many steps."""
        return {}

    def update(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        """`apply`, without the moving average of the weights."""
        raise NotImplementedError

    def apply(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        self.update(step, scalars, weights, slots, gradient, reply)
        if self.use_ema:
            _average(np.float32(self.ema_momentum**step.weight if step.time else 0), weights, slots[-1])
            every = self.ema_overwrite_frequency
            if every and (step.time + step.weight) // every > step.time // every:
                reply[:] = weights[:] = slots[-1]

    def _motion(self, step: Step, beta: float) -> Motion:
        """What `move` needs, for a momentum of `beta`."""
        stride, lead, along, towards = step.path(beta, self.caution)
        decay = stride * step.rate * self.weight_decay
        return np.float32(decay), np.float32(stride), np.float32(lead), np.float32(along), np.float32(towards)


@kernel
def _average(keep: np.float32, w: Floats, average: Floats) -> None:
    for i in range(w.size):
        average[i] = keep * average[i] + (np.float32(1) - keep) * w[i]
