"""FTRL-Proximal (McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013)."""

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import Factors, Float, Moments, Updated, flush, square_root
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step


class Ftrl(Optimizer):
    """Follow the regularized leader: each weight is solved from a sum of gradients z, under L1 and L2 penalties.

    n += (k * g)^2;  m += (1 - keep) * (g + 2 * shrinkage * w - m).
    With s(n) = n^-learning_rate_power, z += stride * m - (s(n) - s(n before)) * w / rate.
    Then w = (clip(z, -l1, l1) - z) / ((s(n) + beta) / rate + 2 * l2).
    Since w follows from z, it is z whose path is smoothed, shortened and extrapolated.
    Where the formula would divide by 0, as it does with a rate of 0, the weight stays.
    """

    name = "ftrl"
    moments = ("accumulator", "linear", "smoothing")
    signed = ("learning_rate_power",)
    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0

    def _validate(self) -> None:
        valid = self.learning_rate_power <= 0
        self._require(valid, f"learning_rate_power of ftrl must be at most 0, not {self.learning_rate_power}.")

    @property
    def adaptive(self) -> bool:
        return self.learning_rate_power <= -0.5

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        if Float(step.rate) == 0:
            return self._launch(_stay, (0.0,), step, 0)
        keep, shrinkage = step.keep(0), 2 * self.l2_shrinkage_regularization_strength
        l1, l2 = self.l1_regularization_strength, 2 * self.l2_regularization_strength + self.beta / step.rate
        factors = (step.size**2, keep, 1 - keep, step.rate, shrinkage, l1, l2)
        return self._launch(_element, (*factors, -self.learning_rate_power), step, 0, self.learning_rate_power == -0.5)


@device_function
def _element(root: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    """With `root` the power is the square root, which unlike other powers has a vector instruction."""
    decay, stride, lead, along, towards = coefficients
    k_squared, keep, take, rate, shrinkage, l1, l2, power = factors
    n, z, m = old
    w, total = w - decay * w, n + k_squared * g * g
    before, after = (square_root(n), square_root(total)) if root else (n**power, total**power)
    fresh = g + shrinkage * w
    m = flush(keep * m + take * fresh)
    z = z + (stride * (m + lead * (fresh - m)) - (after - before) / rate * w)
    ahead = z + along * m + towards * fresh
    quadratic = after / rate + l2
    weight = (min(max(z, -l1), l1) - z) / quadratic if quadratic else w
    reply = (min(max(ahead, -l1), l1) - ahead) / quadratic if quadratic else w
    return weight, reply, (total, z, m)


@device_function
def _stay(_: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    return w, w, old
