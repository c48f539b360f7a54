"""The clock of deadlines, which leaves out the time in which this process was suspended or could run no thread.

A process that could not listen must not blame others for their silence, as after `docker pause` of a whole job.
"""

import math
import os
import threading
import time

from heteps.transport.threads import spawn

_TICK_SECONDS = 0.2
_STANDSTILL_SECONDS = 0.75  # between two readings, although a thread reads the clock at every tick


class AwakeClock:
    """A monotonic clock that skips standstills. Any thread may read it."""

    _last: float | None  # None until the thread runs

    def __init__(self) -> None:
        self._skipped, self._woke = 0.0, -math.inf
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def __call__(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._last is None:
                spawn(self._tick)
            elif now - self._last > _STANDSTILL_SECONDS:
                self._skipped, self._woke = self._skipped + now - self._last - _TICK_SECONDS, now
            self._last = now
            return now - self._skipped

    def stood_still(self, seconds: float) -> bool:
        """Whether a standstill has ended within the last seconds, so that a timeout of that length proves nothing."""
        self()
        return time.monotonic() - self._woke < seconds

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._last = None

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self()


awake = AwakeClock()
