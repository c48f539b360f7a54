"""Stochastic gradient descent."""

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush, move
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    m = keep * m - (1 - keep) * rate * g / (1 - momentum), and the direction is -m.
    Nesterov's form takes that average once more for the direction.
    Without momentum, m only smooths, and is the plain step while the lag is 0.
    """

    name = "sgd"
    default_rate = 0.01
    adaptive = False
    momentum: float = 0.0
    nesterov: bool = False

    def _validate(self) -> None:
        self._require(self.momentum < 1, f"momentum of sgd must be below 1, not {self.momentum}.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ("smoothing",)

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        keep = step.keep(self.momentum)
        factors = (keep, 1 - keep, step.rate / (1 - self.momentum))
        return self._launch(_element, factors, step, self.momentum, self.nesterov and self.momentum > 0)


@device_function
def _element(nesterov: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    keep, take, gain = factors
    fresh = gain * g
    m = flush(keep * old[0] - take * fresh)
    w, reply = move(w, take * fresh - keep * m if nesterov else -m, fresh, coefficients)
    return w, reply, (m, ZERO, ZERO)
