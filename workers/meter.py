"""Where a worker's time goes. A step reads the clock a few times for it, and the heartbeat carries the sums."""

from heteps.protocol.effects import Now
from heteps.protocol.status import PHASES

INPUT, COMPUTE, EXCHANGE, WAITING, OTHER = range(len(PHASES))


class PhaseMeter:
    """A worker's seconds in each phase. They count from its first push, so loading and tracing are left out."""

    def __init__(self, now: Now) -> None:
        self._now = now
        self._phase, self._since = OTHER, now()
        self._seconds = [0.0] * len(PHASES)
        self._trained = self._seconds.copy()  # as they stood at the last push
        self._examples = self._pushes = self._stale_at = 0
        self._first_examples = 0  # of the first push, whose step is not timed
        self._staleness = 0.0

    def enter(self, phase: int) -> int:
        """Switch to a phase. Returns the one that it was in."""
        before = self._phase
        if phase != before:
            self._start(phase)
        return before

    def pushed(self, examples: int, staleness: float) -> None:
        self._start(COMPUTE)  # also from that phase itself, so that the sums hold the whole step
        if not self._pushes:
            self._seconds, self._first_examples = [0.0] * len(PHASES), examples
        if examples:  # as a shard counts them
            self._examples += examples
            self._pushes += 1
            self._staleness += staleness
            self._trained = self._seconds.copy()

    def note_staleness(self, staleness: float) -> None:
        """Take that of a change in local mode, which holds for each step since the last."""
        self._staleness += staleness * (self._pushes - self._stale_at)
        self._stale_at = self._pushes

    @property
    def has_pushed(self) -> bool:
        return self._pushes > 0

    @property
    def spent(self) -> tuple[float, ...]:
        """The seconds in each phase, up to the last change of phase."""
        return tuple(self._seconds)

    def reading(self) -> dict[str, float]:
        """Sums that only grow, and the time `at` which they held. Any thread may ask."""
        phase, since, *seconds = self._phase, self._since, *self._seconds
        now = self._now()
        if not self._pushes:
            return {"at": now}
        seconds[phase] += now - since
        sums = {"at": now, "examples": self._examples, "pushes": self._pushes, "staleness": self._staleness}
        sums["first examples"] = self._first_examples
        trained = {f"trained {name}": value for name, value in zip(PHASES, self._trained, strict=True)}
        return sums | dict(zip(PHASES, seconds, strict=True)) | trained

    def _start(self, phase: int) -> None:
        now = self._now()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
