"""The exchange of a worker that may replay an earlier model, which the servers no longer hold."""

import warnings

from heteps.errors import HetepsError
from heteps.protocol.effects import Coroutine
from heteps.protocol.memory import TRANSFER_BYTES
from heteps.protocol.messages.files import FetchRetained
from heteps.workers.exchange import Exchange


class ReplayExchange(Exchange):
    """An exchange that reads a replaced model's weights from the checkpoint which that model has ended with."""

    warns = True  # whether a model that stays untrained is worth a warning
    _warned = -1  # of which model

    def pull(self, *, frozen: bool = True) -> Coroutine[None]:
        yield from super().pull(frozen=frozen)
        if not self.clocks:
            yield from self._read_retained(0, frozen=frozen)

    def peek(self, array: int) -> Coroutine[bool]:
        return (yield from super().peek(array)) or (yield from self._read_retained(array, frozen=False))

    def note_training(self) -> None:
        """Warn if the job has trained this model, and this worker cannot get the result."""
        if self.routes.replaced and self.routes.model not in self.routes.retained:
            self._warn("The job keeps an earlier model's weights only with --checkpoint-dir, in its checkpoints.")

    def _read_retained(self, array: int, *, frozen: bool) -> Coroutine[bool]:
        if self.routes.model not in self.routes.retained:
            return False
        memory = self.buffers.gradient_bytes if array else self.buffers.weight_bytes
        for section in self.buffers.layout.sections:
            wanted = array <= len(section.rule.slots) and (frozen or section.rule.pushed)
            for at in range(section.start, section.stop, TRANSFER_BYTES) if wanted else ():
                into = memory[at : min(at + TRANSFER_BYTES, section.stop)]
                try:
                    yield from self.session.transfer(FetchRetained(self.routes.model, array, at), into=[into])
                except HetepsError as error:
                    self._client.check()  # unless the job is over
                    self._warn(str(error))
                    return False
        return True

    def _warn(self, why: str) -> None:
        if self.warns and self._warned != self.routes.model:
            self._warned = self.routes.model
            warnings.warn(
                f"heteps: {self._client.who} replays a model that the job has finished training, and its own copy "
                f"of that stays untrained. {why} Use such a model only right after its training, on the chief.",
                stacklevel=1,
            )
