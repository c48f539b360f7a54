"""What a member's meter has read: lately, and over the whole job."""

from collections import defaultdict, deque
from collections.abc import Mapping

Reading = Mapping[str, float]  # sums that only grow in one process, and its clock, `at`

WINDOW_SECONDS = 10.0
GRAIN_SECONDS = 1.0
_LONGEST_WINDOW = 60.0
_LEAST_PUSHES = 3  # the window of a worker with slow steps stretches to hold them


class Gauge:
    """The readings of one member's meter, summed over all the processes that have had its name."""

    def __init__(self) -> None:
        self._instance_id: str | None = None
        self._earlier: Reading = {}
        self._readings: deque[Reading] = deque()

    def take(self, instance_id: str | None, reading: Reading) -> bool:
        """Add a reading. Returns whether it is news: a request may be repeated, or overtaken."""
        readings = self._readings
        if instance_id != self._instance_id:
            self._instance_id, self._earlier = instance_id, self.total()
            readings.clear()
        if readings and reading["at"] <= readings[-1]["at"]:
            return False
        if len(readings) > 1 and readings[-1]["at"] - readings[-2]["at"] < GRAIN_SECONDS:
            readings.pop()
        readings.append(reading)
        while len(readings) > 1 and _enough(readings[1], reading):
            readings.popleft()
        return True

    def total(self) -> defaultdict[str, float]:
        sums = defaultdict(float, self._earlier)
        for key, value in (self._readings[-1] if self._readings else {}).items():
            sums[key] += value
        return sums

    def recent(self) -> defaultdict[str, float]:
        """How much each sum has grown in the window."""
        first, last = (self._readings[0], self._readings[-1]) if self._readings else ({}, {})
        return defaultdict(float, {key: max(value - first.get(key, 0), 0) for key, value in last.items()})


def _enough(start: Reading, end: Reading) -> bool:
    slow = "pushes" in end and end["pushes"] - start.get("pushes", 0) < _LEAST_PUSHES
    return end["at"] - start["at"] >= (_LONGEST_WINDOW if slow else WINDOW_SECONDS)
