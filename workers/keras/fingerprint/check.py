"""A worker's response to the differences between its fingerprint and the chief's: it stops, or it warns."""

import logging
import os
import signal

import msgspec

from heteps.config import settings
from heteps.errors import HetepsError
from heteps.protocol.messages.members import GetStatus
from heteps.workers.connection import Connection
from heteps.workers.keras.fingerprint.comparison import Fingerprint, differences

_log = logging.getLogger("heteps")


def is_on() -> bool:
    return settings.switch(settings.CHECK_DATA, default=True)


class DataCheck:
    """The comparison of one declared model's fingerprints. With no `own` one, the check is off."""

    def __init__(self, connection: Connection, own: Fingerprint | None) -> None:
        self.encoded = msgspec.msgpack.encode(own) if own else b""
        self._connection, self._own = connection, own
        self._warned: list[str] = []

    def compare(self, encoded: bytes) -> None:
        """Stop or warn, given the chief's fingerprint. Call it just after the declaration."""
        worker = self._connection.worker
        if not (self._own and encoded) or encoded == self.encoded:
            return
        stored = worker.resumed and worker.exchange.replaying  # else it is that of the first worker to resume
        other = "the run that wrote the checkpoint" if stored else "another worker" if worker.resumed else "the chief"
        for what, advice, wrong in differences(self._own, msgspec.msgpack.decode(encoded, type=Fingerprint)):
            said = f"Between {self._connection.session.client.who} and {other}, {what}."
            if wrong:
                afresh = " To start afresh, give --checkpoint-dir another folder." if stored else ""
                self._stop(f"{said} {advice}{afresh} If this is intended, set {settings.CHECK_DATA}=0.")
            _log.warning("heteps: %s %s", said, advice)
            self._warned.append(said)

    def repeat_warnings(self) -> None:
        """The first warning may be hours back in the log."""
        for said in self._warned:
            _log.warning("heteps: training has ended, with this warning from its start: %s", said)

    def _stop(self, message: str) -> None:
        """Fail the job, unless others are training it already. Then only this worker leaves."""
        if self._connection.worker.exchange.replaying and self._others_train():
            self._connection.resign("was turned away, since its data differs")
            if settings.text(settings.SUPERVISED):  # `heteps run` ends the job at any error, but not at this signal
                _log.error("heteps: %s", message)
                os.kill(os.getpid(), signal.SIGTERM)
        raise HetepsError(message)

    def _others_train(self) -> bool:
        session, resumed = self._connection.session, self._connection.worker.resumed
        workers = self._connection.run(session.ask(GetStatus())).status.workers
        others = (each for each in workers if each.rank != session.position.rank and each.state == "joined")
        return any(each.pushes or not resumed for each in others)
