"""Nadam."""

import math

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush, move, square_root
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step

WARM_UP_STEPS = 1000  # from here on, 1 - 0.96^t / 2 rounds to 1


class Nadam(Optimizer):
    """Adam with Nesterov's momentum.

    m += (1 - keep) * (g - m);  v += (1 - keep_2) * (k * g^2 - v).
    The direction is rate * (u' * m / (1 - p * u') + (1 - u) * g / (1 - p)) / (sqrt(v) + epsilon), with v debiased.
    u is beta_1 * (1 - 0.96^t / 2) at the time t when this push ends, lengthened as keep is;
    u' is the same one reference batch later, and p is the product of every u so far, as on one machine.
    """

    name = "nadam"
    moments = ("momentum", "velocity")
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def _validate(self) -> None:
        valid = max(self.beta_1, self.beta_2) < 1 and Float(self.epsilon) > 0
        self._require(valid, "beta_1 and beta_2 of nadam must be below 1, and epsilon above 0.")

    def scalars(self, iterations: int) -> list[float]:
        warm_up = math.prod(_warm_up(time) for time in range(1, min(iterations, WARM_UP_STEPS) + 1))
        return [self.beta_1**iterations * warm_up, self.beta_2**iterations]

    def counters(self, iterations: int) -> dict[str, float]:
        return {"_u_product": self.scalars(iterations)[0]}

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        end = step.time + step.size
        u, u_next = (step.keep(self.beta_1 * _warm_up(time)) for time in (end, end + 1))
        keep_m, keep_v = step.keep(self.beta_1), step.keep(self.beta_2)
        scalars[0] *= (self.beta_1 * _warm_up(end)) ** step.size
        scalars[1] *= keep_v
        unbias = 1 / math.sqrt(1 - scalars[1])
        of_m = step.rate * u_next / (1 - scalars[0] * u_next)
        of_g = step.rate * (1 - u) / (1 - scalars[0])
        factors = (1 - keep_m, 1 - keep_v, step.size, of_m, of_g, unbias, self.epsilon)
        return self._launch(_element, factors, step, self.beta_1)


def _warm_up(time: float) -> float:
    return 1 - math.pow(0.96, time) / 2


@device_function
def _element(_: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    take_m, take_v, k, of_m, of_g, unbias, epsilon = factors
    m = flush(old[0] + take_m * (g - old[0]))
    v = flush(old[1] + take_v * (k * g * g - old[1]))
    scale = Float(1) / (unbias * square_root(v) + epsilon)
    w, reply = move(w, scale * (of_m * m + of_g * g), scale * (of_m + of_g) * g, coefficients)
    return w, reply, (m, v, ZERO)
