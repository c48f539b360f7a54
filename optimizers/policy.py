"""Time, staleness and batch weight: the part of the update rule that all optimizers share.

Time is counted in reference batches. A push of b examples has weight k = b / reference. Its staleness
is the time applied since its weights were pulled, lag is the running mean of that, and span = 1 + lag.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

LAG_SMOOTHING = 0.05
LOOK_AHEAD = 2.0  # times the worker's staleness
FURTHEST_SPANS = 4.0  # staleness beyond this many spans is not extrapolated
SMOOTHING_LAGS = 10  # without momentum, the path is smoothed over this many lags


class Step(NamedTuple):
    """What a rule needs to know of one push."""

    rate: float
    weight: float
    staleness: float
    lag: float
    time: float = 0.0  # reference batches that the optimizer has applied before this push, over all its life

    @property
    def span(self) -> float:
        return 1 + self.lag

    @property
    def stride(self) -> float:
        """How far the weights move along the rule's direction."""
        return self.weight / math.sqrt(self.span)

    @property
    def ahead(self) -> float:
        """How much further along that direction the reply lies."""
        return LOOK_AHEAD * min(self.staleness, FURTHEST_SPANS * self.span) / math.sqrt(self.span)

    def keep(self, beta: float) -> float:
        """The part of a momentum that outlives this push: it remembers `span` times as long."""
        return math.pow(beta, self.weight / self.span)

    def keep_or_smooth(self, momentum: float = 0.0) -> float:
        """`keep`, or without momentum the part of a smoothing slot that outlives this push: none while the lag is 0."""
        if momentum:
            return self.keep(momentum)
        return math.pow(1 - 1 / (1 + SMOOTHING_LAGS * self.lag), self.weight)


@dataclass
class Clock:
    """One optimizer's time at one shard."""

    reference: int
    lag: float
    iterations: int = 0  # those made before the variables came here
    examples: int = 0

    def advance(self, examples: int, pulled_at: int, rate: float) -> Step:
        staleness = (self.examples - pulled_at) / self.reference
        self.lag += LAG_SMOOTHING * (staleness - self.lag)
        time = self.iterations + self.examples / self.reference
        self.examples += examples
        return Step(rate, examples / self.reference, staleness, self.lag, time)
