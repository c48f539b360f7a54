"""Why a job ended early: of all the members that failed, the one at fault."""

import signal
from collections.abc import Iterable
from typing import NamedTuple, Self

from heteps.launch.note import Note


class Failure(NamedTuple):
    name: str
    code: int  # negative for a signal
    note: Note | None
    lost: str | None = None  # what it ran on, if that has gone and taken it along

    @property
    def doubt(self) -> int:
        return self.note.doubt if self.note else 0

    @property
    def killed(self) -> bool:
        """Whether a signal has ended it. Then the script is not at fault, and another try may do better."""
        return self.code < 0 and self.note is None

    @property
    def cause(self) -> str:
        if self.lost:
            return f"was lost with {self.lost}"
        return f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})"


class Outcome(NamedTuple):
    code: int  # the launcher's exit code
    reason: str  # one line, for the members and the report
    text: str  # for the user

    @classmethod
    def of_signal(cls, number: int) -> Self:
        reason = f"Stopped by {signal.Signals(number).name}."
        return cls(128 + number, reason, reason)

    @classmethod
    def of_failures(cls, failures: Iterable[Failure]) -> Self:
        # A bare exit code says least: a script may have caught the job's failure, and then exited.
        name, code, note, _ = worst = min(failures, key=lambda f: (f.doubt, f.code > 0 and not f.note))
        if note and note.traceback:
            reason, text = f"{name} raised {note.summary}", f"{name} raised an exception:\n{note.traceback}"
        elif note:
            reason = text = note.summary
        elif code > 0:
            reason = text = f"{name} exited with code {code}, so the job has stopped."
        else:
            reason = text = f"{name} {worst.cause}, so the job has stopped."
        return cls(code if code > 0 else 128 - code, reason, text)
