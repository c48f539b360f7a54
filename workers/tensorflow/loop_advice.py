"""Auto mode's line for a custom loop that stays in async mode."""

from heteps.workers.connection import Connection

_STEPS = 20
_WORTH_SAYING = 2.0  # times as many steps a second


class LoopAdvice:
    """The line that says what local mode would gain. A loop's step cannot be tried, so it follows real ones."""

    def __init__(self, connection: Connection) -> None:
        self._worker, self._steps = connection.worker, 0

    def note_step(self) -> None:
        self._steps += 1
        if self._steps == _STEPS:
            reading = self._worker.session.meter.reading()
            worked, exchanged = reading.get("compute", 0.0), reading.get("exchange", 0.0)
            line = "Training in async mode, since a custom loop then has the true weights at every step."
            remote = set(self._worker.session.links().values()) - {"shm"}
            if remote and worked and (gain := 1 + exchanged / worked) >= _WORTH_SAYING:
                line += f' With mode="local" it would make about {gain:.1f} times as many steps a second.'
            self._worker.announce(line)
