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

# The constants were searched for on the convergence benchmark's MLP and transformer. The limits among them keep the
# rule from diverging on a quadratic loss, which tests/optimizers/test_outer.py checks.
FIRST_GAIN_POWER = -1 / 3  # the gain starts as n to this power,
LAST_GAIN = 1.2  # and ends as 1, and this much for each further worker
GROWTH_BATCHES = 500.0  # in so many batches it grows by 1,
GROWTH_ROUNDS = 10.0  # and this many rounds more
AT_ONCE = 0.3  # of the gain's growth is applied at once,
MOST_AT_ONCE = 0.7  # but at most this much,
MOST_STEPS_AT_ONCE = 2.5  # and at most so many of a worker's steps
MEMORY_BATCHES = 50.0  # the memory is a round, and for each 1 that the gain has grown by, so many batches
MEMORY_ROUNDS = 4.0  # and rounds
HORIZON_ROUNDS = 0.5  # a reply has what will be paid out in so many rounds,
HORIZON_STEPS = 3.0  # and so many steps of every worker
OWN_STEPS_AHEAD = 4.0  # it also goes on along the worker's own change for so many steps, and at most doubles it

UPDATES_A_STEP = 3  # of one moving average that `Average` leaves room for: a GAN's step runs its critic that often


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
        n, round_ = step.workers, max(step.size + step.staleness, 1.0)  # in reference batches of the whole job
        own_steps = max(step.size, round_ / n)  # of this worker in a round, or of an average one if that makes more
        growth = min(step.grown / MEMORY_GROWTH, _warm_up(n, round_)) / _growth_time(round_)
        at_once = min(AT_ONCE * growth, MOST_AT_ONCE, MOST_STEPS_AT_ONCE / own_steps)
        memory = round_ + growth * (MEMORY_BATCHES + MEMORY_ROUNDS * round_)
        factors = (
            step.share * (_first_gain(n) + at_once),
            step.share * (growth - at_once),
            1 - math.exp(-step.size / memory),
            1 - math.exp(-(HORIZON_ROUNDS * round_ + HORIZON_STEPS * n) / memory),
            (1 - 1 / n) * min(OWN_STEPS_AHEAD / own_steps, 1.0),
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
    return (1 + LAST_GAIN * (workers - 1) - _first_gain(workers)) * _growth_time(round_)


def _growth_time(round_: float) -> float:
    return GROWTH_BATCHES + GROWTH_ROUNDS * round_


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

    For a moving average, `forget` is the part of the old value that a step drops. An average over n workers would
    renew it about 2n times more slowly than one machine does on the same examples, and a model would then be
    validated with statistics that it has long outgrown. So each worker pushes `base + gain * (value - base)`.
    """

    name = "average"
    signed = ("forget",)
    forget: float = 1.0

    def gain(self, steps: int, workers: float) -> float:
        """For a change of so many steps. It stops short of the batches' own statistics, so the push is a real value."""
        return min(2 * workers - 1, 1 / (self._most_renewed(steps) or 1.0))

    def prepare(self, step: Step, scalars: list[float]) -> KernelLaunch:
        weight = max(step.share, self._most_renewed(step.size))  # many steps leave little of the old value
        return KernelLaunch(KernelSpec(_average), (Float(1 - weight), Float(weight)))

    def _most_renewed(self, steps: float) -> float:
        """The greatest part of a moving average that so many steps may have replaced. For other state, 0."""
        return 1 - math.pow(1 - self.forget, UPDATES_A_STEP * steps) if 0 < self.forget < 1 else 0.0


@device_function
def _average(_: bool, factors: Factors, coefficients: Factors, w: Float, value: Float, old: Moments) -> Updated:
    w = w if value == w else factors[0] * w + factors[1] * value  # so that a constant is not rounded
    return w, w, old
