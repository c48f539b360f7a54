"""The timeouts of a job, and the estimate of a network's delay that lengthens them."""

from typing import NamedTuple

DEFAULT_SILENCE = 6.0
LEAST_SILENCE = 3.0
_LONGEST_HEARTBEAT = 0.5  # it also carries what `heteps status` shows
PARK_SECONDS = 0.4  # then a parked request is told what it waits for, and is sent again

_MARGIN = 4  # times the delay. A queue that TCP is filling doubles from one round trip to the next
_USUAL_SECONDS = 0.55  # that a parked request or the gap between two heartbeats may take with no delay
_LONGEST_SAMPLE = 2.0  # which gives every timeout its longest form
_HALF_LIFE_SECONDS = 20.0


class Deadlines(NamedTuple):
    """A job's two timeouts, and the shorter ones that follow from them and from the network's present delay."""

    timeout: float  # any wait with no progress ends in an error after this
    silence: float = DEFAULT_SILENCE
    delay: float = 0.0

    @property
    def heartbeat(self) -> float:
        """The seconds between a worker's heartbeats."""
        return min(self.silence / 12, self.timeout / 5, _LONGEST_HEARTBEAT)

    @property
    def lost(self) -> float:
        """How long a worker may be silent before it is lost."""
        return self._stretched(1, 3 / 2)

    @property
    def control(self) -> float:
        """The timeout of an answer from the coordinator. A server whose shard has a backup is lost after it, too."""
        return self._stretched(1 / 3, 4 / 3)

    @property
    def bulk(self) -> float:
        """How long a shard may give no sign of a request before its link has failed."""
        return self._stretched(1 / 2, 3 / 2)

    @property
    def standstill(self) -> float:
        """The gap between two of a coordinator's ticks from which it takes itself to have been paused."""
        return self.control / 4

    @property
    def ping(self) -> float:
        """How long a connection's far end may leave gRPC's pings unanswered. It answers even while Python is busy."""
        return self.silence * 4 / 3

    def _stretched(self, least: float, most: float) -> float:
        """From the `least` to the `most` part of the silence."""
        return min(least * self.silence + _MARGIN * self.delay, most * self.silence)


class DelayEstimate:
    """The longest delay that control messages have lately met. It fades slowly, since a link fills in waves."""

    def __init__(self) -> None:
        self._peak = self._at = 0.0

    def observe(self, seconds: float, now: float) -> None:
        """Take the time that an answer has taken, or the gap between two of a member's messages."""
        if seconds > _USUAL_SECONDS:
            self.raise_to(seconds - _USUAL_SECONDS, now)

    def raise_to(self, delay: float, now: float) -> None:
        self._peak, self._at = max(min(delay, _LONGEST_SAMPLE), self.at(now)), now

    def at(self, now: float) -> float:
        return self._peak and self._peak * 0.5 ** (max(now - self._at, 0.0) / _HALF_LIFE_SECONDS)
