"""Time, staleness and batch weight: the part of the update rule that all optimizers share.

Time is counted in reference batches. A push of b examples has weight k = b / reference. Its staleness
is the time applied since its weights were pulled, lag is the running mean of that, and span = 1 + lag.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from heteps.errors import HetepsError, suggestion

CORRECTIONS = ("full", "divide", "none")
LAG_SMOOTHING = 0.05
LOOK_AHEAD = 2.0  # times the worker's staleness
FURTHEST_SPANS = 4.0  # staleness beyond this many spans is not extrapolated
SMOOTHING_LAGS = 10  # without momentum, the path is smoothed over this many lags
TOO_STALE_SPANS = 10  # a push is too stale beyond this many spans,
TOO_STALE_BATCHES = 100  # if that is also this many reference batches


def known_correction(name: object, mode: str = "async") -> str:
    """The correction for staleness that a user asks for."""
    if not isinstance(name, str) or name not in CORRECTIONS:
        raise HetepsError(f"There is no correction '{name}'. {suggestion(str(name), CORRECTIONS)}")
    if mode == "sync" and name != "full":
        raise HetepsError(f'correction="{name}" is for stale pushes, and mode="sync" has none. Leave it out.')
    return name


class Step(NamedTuple):
    """What a rule needs to know of one push."""

    rate: float
    weight: float
    staleness: float
    lag: float  # the one to correct for: 0 turns off stretching, smoothing and looking ahead
    time: float = 0.0  # reference batches that the optimizer has applied before this push, over all its life
    trust: float = 1.0  # the part of its step that this push takes

    @property
    def span(self) -> float:
        return 1 + self.lag

    @property
    def stride(self) -> float:
        """How far the weights move along the rule's direction."""
        return self.trust * self.weight / math.sqrt(self.span)

    @property
    def ahead(self) -> float:
        """How much further along that direction the reply lies."""
        if not self.lag:
            return 0.0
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
    """One optimizer's time at one shard.

    Every correction weights a push by its batch. "none" does no more, and "divide" also divides the step by a
    staleness above 1.
    """

    reference: int
    lag: float
    iterations: int = 0  # those made before the variables came here
    examples: int = 0
    correction: str = "full"

    def too_stale(self, pulled_at: int) -> bool:
        """Whether a push is so far beyond the lag that its batch is better computed again."""
        return self._staleness(pulled_at) > max(TOO_STALE_BATCHES, TOO_STALE_SPANS * (1 + self.lag))

    def advance(self, examples: int, pulled_at: int, rate: float) -> Step:
        staleness = self._staleness(pulled_at)
        self.lag += LAG_SMOOTHING * (staleness - self.lag)
        time = self.iterations + self.examples / self.reference
        self.examples += examples
        lag = self.lag if self.correction == "full" else 0.0
        trust = 1 / max(1.0, staleness) if self.correction == "divide" else 1.0
        return Step(rate, examples / self.reference, staleness, lag, time, trust)

    def _staleness(self, pulled_at: int) -> float:
        return (self.examples - pulled_at) / self.reference
