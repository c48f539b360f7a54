"""The base classes of update rules and of optimizers."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, ClassVar, TypedDict, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Floats
from heteps.optimizers.kernels.element import Element, Float
from heteps.optimizers.kernels.loops import ABSENT, KernelLaunch, KernelSpec, run_dense, run_sparse
from heteps.optimizers.staleness import Step


class RuleSpec(TypedDict):
    """A rule as plain data, for messages and checkpoints. `optimizers.from_spec` makes the rule again."""

    name: str
    settings: dict[str, Any]


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Rule:
    """An update rule: an immutable value that says how pushes change a variable. All state is passed in.

    Every subclass is a frozen dataclass, whose fields are the rule's settings.
    """

    name: ClassVar[str]
    pushed: ClassVar[bool] = True  # whether pushes change its variables at all
    signed: ClassVar[tuple[str, ...]] = ()  # the settings that may be negative

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, Real) or not math.isfinite(value) or (value < 0 and field.name not in self.signed):
                raise HetepsError(f"{field.name} of {self.name} must be a number from 0 up, not {value!r}.")
            object.__setattr__(self, field.name, bool(value) if field.type is bool else float(value))
        self._validate()

    def _validate(self) -> None:
        """Check the limits that this rule puts on its settings, which are known to be finite numbers."""

    def _require(self, condition: bool | np.bool_, message: str) -> None:
        if not condition:
            raise HetepsError(message)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of its state arrays, as in Keras. Each array is as large as the weights."""
        return ()

    def initial(self, slot: str) -> float:
        """What a slot holds before the first push: 0, unless a setting such as `initial_accumulator_value` says."""
        return getattr(self, f"initial_{slot}_value", 0.0)

    def scalars(self, iterations: int) -> list[float]:
        """The state that is not per element, as it stands after so many ordinary steps."""
        return []

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        """Advance `scalars` in place, and return the kernel launch that applies the push to the elements."""
        raise NotImplementedError

    def apply(
        self, step: Step, scalars: list[float], weights: Floats, slots: Floats, gradient: Floats, reply: Floats
    ) -> None:
        """Apply a push on the CPU: update `scalars`, `weights` and each of `slots` in place, and fill `reply`."""
        run_dense(self.prepare(step, scalars), weights, slots, gradient, reply)

    def spec(self) -> RuleSpec:
        return {"name": self.name, "settings": asdict(self)}


class Optimizer(Rule):
    """An update rule that follows gradients, with the names, defaults and one-machine results of Keras.

    In the subclasses' formulas, g is the gradient, k is `Step.size`, and keep is `Step.keep` of the momentum's
    beta. A momentum must not outlast the mean square that divides it, so keep_2 is `Step.keep` of `beta_2`.
    Each gives a direction, which `StepCoefficients` turns into new weights.
    Weight decay comes first: w -= stride * rate * weight_decay * w.
    """

    default_rate: ClassVar[float] = 0.001
    weight_decay: float = 0.0
    use_ema: bool = False
    ema_momentum: float = 0.99
    ema_overwrite_frequency: int = 0

    @property
    def moments(self) -> tuple[str, ...]:
        """The slots that its element function is given, in order. There are at most three."""
        raise NotImplementedError

    @property
    def slots(self) -> tuple[str, ...]:
        return (*self.moments, "average") if self.use_ema else self.moments

    @property
    def row_slots(self) -> tuple[str, ...]:
        """The slots of a table's row. Rows have no lag, so they need none that only smooths."""
        return tuple(name for name in self.moments if name != "smoothing")

    @property
    def adaptive(self) -> bool:
        """Whether its step shrinks when gradients grow, which damps an oscillation by itself."""
        return True

    def counters(self, iterations: int) -> dict[str, float]:
        """The scalar variables of the Keras optimizer, by attribute, after so many steps."""
        return {}

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        """The optimizer's own part of `prepare`: all but the moving average of the weights."""
        raise NotImplementedError

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        launch = self.prepare_update(step if self.adaptive else step._replace(adaptive=False), scalars)
        if not self.use_ema:
            return launch
        every = self.ema_overwrite_frequency
        return launch._replace(
            spec=launch.spec._replace(averaged=True),
            keep_average=Float(self.ema_momentum**step.size if step.time else 0),
            overwrite=bool(every and (step.time + step.size) // every > step.time // every),
        )

    def apply_rows(
        self, step: Step, scalars: list[float], rows: Floats, at: NDArray[np.int64], gradient: Floats
    ) -> None:
        """Update `scalars` once, and each `rows[at[i]]` with `gradient[i]` as `apply` would at lag 0.

        A row is its weights and then its `row_slots`. `at` has no repeats.
        """
        slots = self.row_slots
        if rows.shape[1] != 1 + len(slots) or gradient.shape != (at.size, rows.shape[2]):
            raise ValueError(f"Gradients of {gradient.shape} do not fit {at.size} rows of {rows.shape[1:]}.")
        if at.size and not 0 <= at.min() <= at.max() < len(rows):
            raise ValueError(f"A row to update is not among the {len(rows)} that there are.")
        launch = self.prepare_update(step._replace(lag=0.0), scalars)
        indices = tuple(1 + slots.index(name) if name in slots else ABSENT for name in self.moments)
        run_sparse(launch._replace(spec=launch.spec._replace(slots=indices)), rows, at, gradient)

    def _launch(
        self, element: Element, factors: Iterable[float], step: Step, beta: float, variant: bool = False
    ) -> KernelLaunch:
        """The launch of `element`, with the coefficients that `move` needs for a momentum of `beta`."""
        coefficients = step.coefficients(beta)
        decay = coefficients.stride * step.rate * self.weight_decay
        spec = KernelSpec(element, variant, tuple(range(len(self.moments))))
        return KernelLaunch(spec, tuple(map(Float, factors)), tuple(map(Float, (decay, *coefficients))))
