"""Adamax (Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2014)."""

import math

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush, move
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step


class Adamax(Optimizer):
    """Adam on the infinity norm: the step is divided by the largest recent gradient.

    m += (1 - keep) * (g - m);  u = max(keep_2 * u, sqrt(k) * |g|).
    The direction is rate * m / (u + epsilon), with m debiased as on one machine.
    The factor sqrt(k) gives every batch size the noise of a reference batch.
    """

    name = "adamax"
    moments = ("momentum", "norm")
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def _validate(self) -> None:
        valid = self.beta_1 < 1 and self.beta_2 <= 1 and Float(self.epsilon) > 0
        self._require(valid, "beta_1 of adamax must be below 1, beta_2 at most 1, and epsilon above 0.")

    def scalars(self, iterations: int) -> list[float]:
        return [self.beta_1**iterations]

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        keep_m, keep_u = step.keep(self.beta_1), step.keep(self.beta_2)
        scalars[0] *= self.beta_1**step.size
        alpha = step.rate / (1 - scalars[0])
        factors = (1 - keep_m, keep_u, math.sqrt(step.size), alpha, self.epsilon)
        return self._launch(_element, factors, step, self.beta_1)


@device_function
def _element(_: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    take_m, keep_u, root_k, alpha, epsilon = factors
    m = flush(old[0] + take_m * (g - old[0]))
    u = flush(max(keep_u * old[1], root_k * abs(g)))
    scale = alpha / (u + epsilon)
    w, reply = move(w, scale * m, scale * g, coefficients)
    return w, reply, (m, u, ZERO)
