"""The rules of local mode, in which workers step by themselves and push how far their weights have moved."""

import math

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush
from heteps.optimizers.kernels.loops import KernelLaunch, KernelSpec
from heteps.optimizers.rule import Rule
from heteps.optimizers.staleness import Step


class Outer(Rule):
    """The outer optimizer of local SGD."""

    name = "outer"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        share, n = step.share, step.workers
        now = n ** (-1 / 3)
        factors = (1 - math.exp(-share / n), 1 / n**2, n - now, 6 * n)
        coefficients = (share * now, share, n * (1 - math.exp(-1 / n)), 0.5 * (1 - 1 / n), 0)
        return KernelLaunch(
            KernelSpec(_outer, slots=(0, 1)), tuple(map(Float, factors)), tuple(map(Float, coefficients))
        )


@device_function
def _outer(_: bool, factors: Factors, coefficients: Factors, w: Float, change: Float, old: Moments) -> Updated:
    take, noise, rest, caution = factors
    now, share, along, towards, _unused = coefficients
    mean = flush(old[0] + take * (change - old[0]))
    square = old[1] + take * (change * change - old[1]) + Float(1e-25)
    pace = rest * mean / (Float(1) + caution * max(ZERO, mean * mean / square - noise))
    w = w + (now * change + share * pace)
    return w, w + along * pace + towards * change, (mean, square, ZERO)


class Average(Rule):
    """The rule for state that each step renews, such as batch-normalisation statistics: w += share * (value - w).

    A worker pushes its value and not its change. The result is then an average of real values however late they
    come, so a variance stays positive.
    """

    name = "average"

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        return KernelLaunch(KernelSpec(_average), (Float(1 - step.share), Float(step.share)))


@device_function
def _average(_: bool, factors: Factors, coefficients: Factors, w: Float, value: Float, old: Moments) -> Updated:
    w = factors[0] * w + factors[1] * value
    return w, w, old
