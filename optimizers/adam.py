"""Adam (Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2014), and AdamW."""

import math

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import Factors, Float, Moments, Updated, flush, move, square_root
from heteps.optimizers.kernels.loops import KernelLaunch
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step


class Adam(Optimizer):
    """Gradient descent along a running mean of the gradient, divided by the root of a running mean of its square.

    m += (1 - keep) * (g - m);  v += (1 - keep_2) * (k * g^2 - v).
    The direction is rate * m / (sqrt(v) + epsilon), with v debiased exactly, and m as on one machine. `amsgrad` takes
    the largest v so far. The factor k on g^2 gives every batch size the variance of a reference batch.
    """

    name = "adam"
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    amsgrad: bool = False

    def _validate(self) -> None:
        valid = max(self.beta_1, self.beta_2) < 1 and self.epsilon > 0
        self._require(valid, f"beta_1 and beta_2 of {self.name} must be below 1, and epsilon above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum", "velocity", "velocity_hat")[: 2 + self.amsgrad]

    def scalars(self, iterations: int) -> list[float]:
        return [self.beta_1**iterations, self.beta_2**iterations]

    def prepare_update(self, step: Step, scalars: list[float]) -> KernelLaunch:
        keep_m, keep_v = step.keep(self.beta_1), step.keep(self.beta_2)
        scalars[0] *= self.beta_1**step.size
        scalars[1] *= keep_v
        alpha = step.rate * math.sqrt(1 - scalars[1]) / (1 - scalars[0])
        factors = (1 - keep_m, 1 - keep_v, step.size, alpha, self.epsilon)
        return self._launch(_element, factors, step, self.beta_1, self.amsgrad)


class AdamW(Adam):
    """Adam with weight decay by default (Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2017)."""

    name = "adamw"
    weight_decay: float = 0.004


@device_function
def _element(amsgrad: bool, factors: Factors, coefficients: Factors, w: Float, g: Float, old: Moments) -> Updated:
    take_m, take_v, k, alpha, epsilon = factors
    m, v, peak = old
    m = flush(m + take_m * (g - m))
    v = flush(v + take_v * (k * g * g - v))
    peak = max(peak, v) if amsgrad else v
    scale = alpha / (square_root(peak) + epsilon)
    w, reply = move(w, scale * m, scale * g, coefficients)
    return w, reply, (m, v, peak)
