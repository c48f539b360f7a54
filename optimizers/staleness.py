"""The staleness correction, which all optimizers share.

Time is counted in reference batches. A push of b examples has size k = b / reference. Its staleness
is the time applied since its weights were pulled, lag is the running mean of that, and span = 1 + lag.

Asynchrony acts as extra momentum (Mitliagkas et al., "Asynchrony begets Momentum", 2016), so a step that suits one
machine overshoots. The correction lengthens the momentum's memory until the weights turn slowly enough to be
predicted, and replies with predicted future weights. Computing gradients there is the idea of DANA (Hakimi et al.,
"Taming Momentum in a Distributed Asynchronous Environment", 2019). Early in a run gradients change too fast for so
long a memory. So the memory grows with time, and the step grows with it, until that is one machine's step.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from heteps.errors import HetepsError, suggestion

CORRECTIONS = ("full", "divide", "none")
# The extra memory that a full step needs is MEMORY_LAGS * lag, and lag^2 times one of these two factors.
MEMORY_LAGS = 20.0
ADAPTIVE_SQUARES = 0.2  # for a step that shrinks when gradients grow, as Adam's does
SGD_SQUARES = 2.0  # for a step that grows with them
FIRST_MEMORY_LAGS = 2.0  # the extra memory at the start of a run,
MEMORY_GROWTH = 0.1  # and what it gains with each reference batch,
MOST_GROWTH = 2.0  # up to this many times what SGD needs, so that a dip of the lag takes none of it away
LEAD_LAGS = 1.5  # the true weights run this many lags ahead of their smoothed path,
HORIZON_LAGS = 1.5  # and a reply this many more
CUSTOM_LOOP_LEAD_LAGS = 2.0  # where replies must be the true weights, those lead further,
CUSTOM_LOOP_DAMPING = 0.2  # and SGD's step is divided by span to this power
FURTHEST_SPANS = 4.0  # staleness beyond this many spans is not averaged into the lag
LAG_BATCHES = 20  # the lag is a mean over this many reference batches,
LAG_ROUNDS = 2  # and this many lags more, so that it outlasts the fresh pushes that begin an epoch
TOO_STALE_SPANS = 10  # a push is too stale beyond this many spans,
TOO_STALE_BATCHES = 100  # if that is also this many reference batches


def known_correction(name: object, mode: str = "async") -> str:
    """Check the name of a staleness correction that a user has given, and return it."""
    if not isinstance(name, str) or name not in CORRECTIONS:
        raise HetepsError(f"There is no correction '{name}'. {suggestion(str(name), CORRECTIONS)}")
    if mode == "sync" and name != "full":
        raise HetepsError(f'correction="{name}" is for stale pushes, and mode="sync" has none. Leave it out.')
    if mode == "local" and name == "divide":
        raise HetepsError(
            'correction="divide" is for stale gradients, and mode="local" pushes none. Use "full" or "none".'
        )
    return name


class StepCoefficients(NamedTuple):
    """The coefficients that turn an optimizer's `direction` into new weights and a reply.

    weights -= stride * (direction + lead * (fresh - direction))
    reply = weights - along * direction - towards * fresh
    Here `fresh` is the direction of this one gradient, without momentum.
    """

    stride: float
    lead: float = 0.0
    along: float = 0.0
    towards: float = 0.0


class Step(NamedTuple):
    """One push as an update rule sees it: its learning rate, its size, and its place in time."""

    rate: float
    size: float  # of the push, in reference batches
    staleness: float
    lag: float  # the one to correct for: 0 turns off the longer memory, the shorter step and looking ahead
    time: float = 0.0  # reference batches that the optimizer has applied before this push, over all its life
    rate_scale: float = 1.0  # the fraction of its step that this push takes
    grown: float = 0.0  # as in `Clock`
    ahead: bool = True  # False if the reply must be the true weights
    adaptive: bool = True  # whether the optimizer's step shrinks when gradients grow. `Optimizer.prepare` sets it
    share: float = 1.0  # in local mode: the worker's part of the examples a second,
    workers: float = 1.0  # and the effective number of workers

    @property
    def span(self) -> float:
        return 1 + self.lag

    def keep(self, beta: float) -> float:
        """The part of a running mean that outlives this push. A `beta` of 0 only smooths: at lag 0 it keeps none."""
        return math.pow(self._lengthened(beta), self.size)

    def coefficients(self, beta: float) -> StepCoefficients:
        """How the weights move under a momentum of `beta`, and how far ahead of them the reply lies.

        The reply is where they will be after the horizon, if every push until then is like this one. The horizon
        follows the lag, since a real worker's last staleness says nothing of its next.
        """
        if not self.lag:
            return StepCoefficients(self.rate_scale * self.size)
        forget = 1 - self._lengthened(beta)  # in one reference batch: the inverse of the memory
        # The part of the needed memory that there is. A round still moves as far as one machine's step does.
        scale = (1 + self._extra_memory * (1 - beta)) / (1 + _needed_memory(self.lag, self.adaptive) * (1 - beta))
        if not (self.ahead or self.adaptive):
            scale /= math.pow(self.span, CUSTOM_LOOP_DAMPING)
        scale = max(scale, 1 / self.span)
        if not self.ahead:
            return StepCoefficients(self.size * scale, CUSTOM_LOOP_LEAD_LAGS * self.lag * forget)
        # The time within the horizon for which the present momentum counts. This push's gradient fills the rest.
        horizon, lead = HORIZON_LAGS * self.lag, LEAD_LAGS * self.lag * forget
        inertia = (1 - math.pow(1 - forget, horizon)) / forget if forget else horizon
        return StepCoefficients(self.size * scale, lead, scale * inertia, scale * (horizon - inertia))

    @property
    def _extra_memory(self) -> float:
        """The reference batches that a momentum remembers beyond its own memory."""
        return min(_needed_memory(self.lag, self.adaptive), FIRST_MEMORY_LAGS * self.lag + self.grown)

    def _lengthened(self, beta: float) -> float:
        """The beta whose memory, 1 / (1 - beta), is longer by the extra memory."""
        longer = self._extra_memory * (1 - beta)
        return (beta + longer) / (1 + longer)


def _needed_memory(lag: float, adaptive: bool) -> float:
    """The reference batches that a momentum must remember beyond its own memory, for a full step to be stable."""
    return (MEMORY_LAGS + (ADAPTIVE_SQUARES if adaptive else SGD_SQUARES) * lag) * lag


@dataclass
class Clock:
    """The logical clock of one optimizer at one shard, which turns each push into a Step. Checkpoints store its fields.

    Every correction scales a push by its size, and "none" does no more. "divide" also divides the step by a staleness
    above 1: compare Zhang et al., "Staleness-aware Async-SGD for Distributed Deep Learning", 2015.
    Under "full", a push that is too stale and is applied all the same counts as a smaller batch.
    """

    reference: int
    lag: float
    iterations: int = 0  # those made before the variables came here
    examples: int = 0
    correction: str = "full"
    # The reference batches that the memory has gained. A small fleet gains few, so one that grows warms up again.
    grown: float = 0.0

    def too_stale(self, pulled_at: int) -> bool:
        """Whether a push is so far beyond the lag that its batch is better computed again."""
        return self._staleness(pulled_at) > max(TOO_STALE_BATCHES, TOO_STALE_SPANS * (1 + self.lag))

    def advance(self, examples: int, pulled_at: int, rate: float) -> Step:
        """Count a push whose weights were pulled when the clock stood at `pulled_at` examples."""
        staleness, size = self._staleness(pulled_at), examples / self.reference
        usual = min(staleness, FURTHEST_SPANS * (1 + self.lag))
        discount = usual / staleness if usual < staleness and self.too_stale(pulled_at) else 1.0
        self.lag += (usual - self.lag) * size / (size + LAG_BATCHES + LAG_ROUNDS * self.lag)
        self.grown = min(self.grown + MEMORY_GROWTH * size, MOST_GROWTH * _needed_memory(self.lag, adaptive=False))
        time = self.iterations + self.examples / self.reference
        self.examples += examples
        if self.correction == "full":
            return Step(rate, discount * size, staleness, self.lag, time, grown=self.grown)
        rate_scale = 1 / max(1.0, staleness) if self.correction == "divide" else 1.0
        return Step(rate, size, staleness, 0.0, time, rate_scale)

    def _staleness(self, pulled_at: int) -> float:
        return (self.examples - pulled_at) / self.reference
