"""How often a worker exchanges its weights in local mode, and to how many bits it rounds them."""

from heteps.protocol.messages.local import Fleet, Pace
from heteps.protocol.rounding import EXACT, Bits

ROUND_STEPS = 2  # of the fastest worker: the shortest round
# The part of a worker's time that reading and merging weights may take. Short rounds gain a large fleet more.
COST_A_WORKER, LEAST_COST, MOST_COST = 0.02, 0.04, 0.15
LONE_ROUND_SECONDS = 1.0  # a job's only worker pushes just so that little is lost with it
_REQUEST_SECONDS = 8e-4  # of processor time that each push takes from the steps, beside its copies
# The parts of a round that the link is busy for, above which fewer bits are taken, and below which more.
_FULL, _FREE = 0.8, 0.4
WIDTHS: tuple[Bits, ...] = (EXACT, 8, 4, 2)
_BITS: dict[str, Bits] = {"none": EXACT, "bf16": 16, "int8": 8}  # of HETEPS_COMPRESSION
_MEMORY = 20  # samples of a running mean
_OUTLIER = 4  # times the mean, such as a step that was traced again
_FIRST = 3  # samples that may include compiling, and are dropped if a far shorter one follows


class _Mean:
    """A running mean that one long sample cannot upset."""

    def __init__(self) -> None:
        self.value, self._count = 0.0, 0

    def add(self, sample: float) -> None:
        if self._count <= _FIRST and self.value > _OUTLIER * sample > 0:
            self._count = 0
        self._count = min(self._count + 1, _MEMORY)
        self.value += (min(sample, _OUTLIER * self.value or sample) - self.value) / self._count


class Pacing:
    """The schedule of one worker's pushes, from the times of its steps, of its copies and of its link.

    A *round* is one push of every fragment. `link_seconds` is a first guess of what an exact one takes on the link,
    or 0 if all servers are on this machine. `delay` is the part of each request's time that fewer bits do not shorten.
    """

    def __init__(self, compression: str | None, link_seconds: float, delay: float) -> None:
        self.bits: Bits = _BITS[compression] if compression else EXACT
        self._is_fixed, self._link_seconds, self._delay = bool(compression) or not link_seconds, link_seconds, delay
        self._step, self._examples, self._copy = _Mean(), _Mean(), _Mean()
        self._credit = 0.0  # the fragments that are due
        self._answered = 0.0  # when the last request was
        self._busy = self._carried = self._rounds = 0.0  # seconds, exact rounds and rounds, since the link was judged

    @property
    def pace(self) -> Pace | None:
        if not (self._step.value > 1e-9 and self._examples.value):
            return None
        return Pace(self._step.value, self._examples.value, self._link_seconds * self.bits / EXACT + self._delay)

    def note_step(self, seconds: float, examples: int) -> None:
        if seconds > 0 and examples:
            self._step.add(seconds)
            self._examples.add(examples)

    def note_copy(self, seconds: float) -> None:
        """Take the time of reading one fragment, or of merging one."""
        self._copy.add(seconds)

    def due(self, seconds: float, fleet: Fleet, fragments: int) -> int:
        """How many fragments are to be read after a step of so many seconds. What the link cannot take is forgone."""
        wanted = ROUND_STEPS * (fleet.step_seconds or self._step.value)
        cost = min(max(COST_A_WORKER * fleet.workers, LEAST_COST), MOST_COST)
        affordable = fragments * (2 * self._copy.value + _REQUEST_SECONDS) / cost
        round_seconds = max(wanted, affordable, LONE_ROUND_SECONDS * (fleet.workers == 1))
        self._choose_bits(round_seconds, lone=fleet.workers == 1)
        due, self._credit = divmod(self._credit + fragments * seconds / round_seconds, 1)
        return int(due)

    def note_answered(self, sent: float, now: float, part: float, bits: Bits) -> None:
        """Take the end of an exchange of that `part` of the model. Time that it shares with the last counts once."""
        self._busy, self._answered = self._busy + max(now - max(sent + self._delay, self._answered), 0.0), now
        self._rounds, self._carried = self._rounds + part, self._carried + part * bits / EXACT
        if self._rounds >= 1:
            self._link_seconds += (self._busy / self._carried - self._link_seconds) / 2
            self._busy = self._carried = self._rounds = 0.0

    def _choose_bits(self, round_seconds: float, *, lone: bool) -> None:
        """The most bits that the link has time for. A lone worker rounds nothing, and so equals plain training."""
        if not self._is_fixed:
            load = 0.0 if lone else self._link_seconds / round_seconds / EXACT
            self.bits = next((b for b in WIDTHS if load * b <= (_FREE if b > self.bits else _FULL)), WIDTHS[-1])
