"""Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023)."""

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush, move
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step


class Lion(Optimizer):
    """Sign momentum: every weight takes a step of the same length.

    The direction is rate * sign(m + (1 - beta_1^k) * (g - m)); then m += (1 - keep) * (g - m).
    Only beta_2 is a memory, so only it is lengthened. The g under the sign already turns the direction in time, so
    the look-ahead is a straight line. A push's size scales the step, and not what is under the sign.
    """

    name = "lion"
    moments = ("momentum",)
    beta_1: float = 0.9
    beta_2: float = 0.99

    def _validate(self) -> None:
        valid = 0 < self.beta_1 <= 1 and self.beta_2 <= 1
        self._require(valid, "beta_1 and beta_2 of lion must be at most 1, and beta_1 above 0.")

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        factors = (1 - self.beta_1**step.size, 1 - step.keep(self.beta_2), step.rate)
        return self._launch(_element, factors, step, self.beta_2)


@device_function
def _element(_: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    take_1, take_2, rate = factors
    m = old[0]
    under = m + take_1 * (g - m)
    direction = rate if under > ZERO else -rate if under < ZERO else ZERO
    w, reply = move(w, direction, direction, coefficients)
    return w, reply, (flush(m + take_2 * (g - m)), ZERO, ZERO)
