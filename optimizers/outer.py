"""The rules of local mode, in which workers step by themselves and push how far their weights have moved.

Averaging the workers' changes, as local SGD does, is safe but gains little from more workers: one machine would have
moved by their sum. Adding them all at once overshoots, since n workers correct the same error n times. So the outer
rule applies a small part at once and pays out the rest slowly, like the block momentum of BMUF (Chen and Huo,
"Scalable Training of Deep Learning Machines by Incremental Block Training", 2016) and the outer optimizer of DiLoCo
(Douillard et al., 2023). As in async mode, the memory and the gain grow with time, and a reply looks ahead.
"""

import math

from heteps.optimizers.kernels.compilation import device_function
from heteps.optimizers.kernels.element import ZERO, Factors, Float, Moments, Updated, flush
from heteps.optimizers.kernels.loops import KernelLaunch, KernelSpec
from heteps.optimizers.rule import Rule
from heteps.optimizers.staleness import MEMORY_GROWTH, Clock, Step

FIRST_GAIN_POWER = -1 / 3  # the gain starts as n to this power,
LAST_GAIN = 1.2  # and ends as 1, and this much for each further worker
GROWTH_BATCHES = 500.0  # in so many batches it grows by 1,
GROWTH_ROUNDS = 12.0  # and this many rounds more
AT_ONCE_POWER = 0.3  # of the gain's growth, which the part that is applied at once shares
MEMORY_OF_AGE = 0.12  # the memory is a round, and this part of the time that the gain has grown for
HORIZON_ROUNDS = 1.5  # a reply has what will be paid out in so many rounds,
OWN_STEPS_AHEAD = 3.0  # and so many steps more along the worker's own change


class Outer(Rule):
    """The outer optimizer of local mode, for the weights that workers train.

    pending += share * (gain - now) * change;  paid = part * pending;  pending -= paid
    w += share * now * change + paid
    reply = w + ahead * pending + towards * change

    A gain of 1 averages the workers' changes, and one of n adds them. For a lone worker it is w += change.
    """

    name = "outer"

    @property
    def slots(self) -> tuple[str, ...]:
        return ("pending",)

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        n, round_ = step.workers, step.size + step.staleness  # in reference batches of the whole job
        first, slowness = _first_gain(n), GROWTH_BATCHES + GROWTH_ROUNDS * round_
        age = min(step.grown / MEMORY_GROWTH, _warm_up(n, round_))
        gain, memory = first + age / slowness, round_ + MEMORY_OF_AGE * age
        now = first * math.pow(gain / first, AT_ONCE_POWER)
        factors = (
            step.share * now,
            step.share * (gain - now),
            1 - math.exp(-step.size / memory),
            1 - math.exp(-HORIZON_ROUNDS * round_ / memory),
            (1 - 1 / n) * OWN_STEPS_AHEAD / max(step.size, round_ / n),
        )
        return KernelLaunch(KernelSpec(_outer, slots=(0,)), tuple(map(Float, factors)))


def local_step(clock: Clock, examples: int, pulled_at: int, share: float, workers: float) -> Step:
    """Count a change that holds the steps of so many examples. A small fleet gains little age, so it warms up again."""
    size, staleness = examples / clock.reference, max(clock.examples - pulled_at, 0) / clock.reference
    clock.examples += examples
    if clock.grown < MEMORY_GROWTH * _warm_up(workers, size + staleness):
        clock.grown += MEMORY_GROWTH * size
    return Step(0.0, size, staleness, 0.0, grown=clock.grown, share=share, workers=workers)


def _warm_up(workers: float, round_: float) -> float:
    """The reference batches in which the gain grows to its last value, with rounds of so many batches."""
    return (1 + LAST_GAIN * (workers - 1) - _first_gain(workers)) * (GROWTH_BATCHES + GROWTH_ROUNDS * round_)


def _first_gain(workers: float) -> float:
    return math.pow(workers, FIRST_GAIN_POWER)


@device_function
def _outer(_: bool, factors: Factors, coefficients: Factors, w: Float, change: Float, old: Moments) -> Updated:
    now, later, part, ahead, towards = factors
    pending = old[0] + later * change
    paid = part * pending
    pending = flush(pending - paid)
    w = w + (now * change + paid)
    return w, w + (ahead * pending + towards * change), (pending, ZERO, ZERO)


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
