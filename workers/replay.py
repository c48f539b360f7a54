"""The exchange of a worker that may replay an earlier model, which the servers no longer hold."""

import warnings

from heteps.errors import LinkError
from heteps.protocol.coordinator_client import RETRY_SECONDS, Wait
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.memory import TRANSFER_BYTES
from heteps.protocol.messages.base import Failure, Request, retryable
from heteps.protocol.messages.members import FetchRetained
from heteps.workers.exchange import Exchange


class ReplayExchange(Exchange):
    """An exchange that reads a replaced model's weights from the checkpoint which that model has ended with."""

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
                request = Request(FetchRetained(self.routes.model, array, at), self._client.context(), into=[into])
                if refusal := (yield from self._fetch(request)):
                    self._warn(refusal.text)
                    return False
        return True

    def _fetch(self, request: Request[FetchRetained]) -> Coroutine[Failure | None]:
        client, wait = self._client, Wait(self._client)
        while True:
            if address := client.coordinator:
                (answer,) = yield from send([(address, request)], client.deadlines.bulk, bulk=True)
                if not retryable(answer):
                    return answer if isinstance(answer, Failure) else None
            wait.go_on("the weights of an earlier model", error=LinkError)
            yield RETRY_SECONDS
            yield from self.routes.refresh()

    def _warn(self, why: str) -> None:
        if self._warned != self.routes.model:
            self._warned = self.routes.model
            warnings.warn(
                f"heteps: {self._client.who} replays a model that the job has finished training, and its own copy "
                f"of that stays untrained. {why} Use such a model only right after its training, on the chief.",
                stacklevel=1,
            )
