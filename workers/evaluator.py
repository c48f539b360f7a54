"""The evaluator: a process that reads a job's weights and is no member of it, so that nobody ever waits for it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from heteps.protocol.coordinator_client import Wait
from heteps.protocol.effects import Coroutine
from heteps.protocol.layout import Layout
from heteps.protocol.messages.leases import EpochResult, RequestLease
from heteps.protocol.messages.members import GetModel, ModelView
from heteps.protocol.messages.training import (
    Broadcast,
    Chunk,
    EpochSignature,
    GetChunks,
    ModelSignature,
    Payload,
    Signature,
)
from heteps.tables.spec import Table
from heteps.workers.buffers import Buffers
from heteps.workers.connection import Connection
from heteps.workers.exchange import Exchange
from heteps.workers.replay import ReplayExchange
from heteps.workers.session import Session
from heteps.workers.worker import Worker

T = TypeVar("T")

_POLL_SECONDS = 0.1
_NEVER_FENCED = 1 << 62
_log = logging.getLogger("heteps")


def give_up(why: str) -> NoReturn:
    """Exit with code 0, since some engines end the whole job when an evaluator fails."""
    _log.warning("heteps: The evaluator exits: %s", why)
    raise SystemExit(0)


def refuse_loop() -> NoReturn:
    give_up("it follows only `fit` and `Client.batches`, and this script trains in a loop of its own.")


class _ObserverSession(Session):
    """A session that never joins. The job ignores its heartbeats, which only tell the evaluator of the job's end."""

    def join(self) -> Coroutine[None]:
        self.client.who, self.client.incarnation = "The evaluator", _NEVER_FENCED
        self.client.job = (yield from self.ask(GetModel(-1))).job


class ObserverExchange(ReplayExchange):
    """An exchange that reads whichever model the job trains at the moment, and never writes."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._reader, self._model, self._warned = Exchange(session), -1, False
        self.tables: list[Table] = []  # of the model that `weights` has read

    def epochs(self, least: int) -> Coroutine[int]:
        """Wait until the job has finished so many, over all its calls of `fit`. Returns how many it has."""
        return (yield from self._until(lambda view: view.epochs >= least, f"the end of epoch {least}")).epochs

    def weights(self, shapes: Sequence[tuple[int, ...]]) -> Coroutine[list[NDArray[Any]]]:
        """The true weights, once the job has a model of these shapes. Each shard is read as it is at that moment."""
        while True:
            yield from self._until(lambda view: view.ready and self._fits(shapes), "a model like its own")
            yield from self._reader.routes.follow(self._model)
            yield from self._reader.pull()
            if self._reader.clocks:  # otherwise another model has been declared meanwhile
                return self._reader.buffers.weights

    def pull(self, *, frozen: bool = True) -> Coroutine[None]:
        values = yield from self.weights([weights.shape for weights in self.buffers.weights])
        for weights, value in zip(self.buffers.weights, values, strict=True):
            weights[...] = value

    def push(self, *arguments: Any) -> NoReturn:
        refuse_loop()

    def read(self, attempt: Callable[[], Coroutine[T]]) -> Coroutine[T | None]:
        """Rows outlive the model that declared them, so they are read from whichever one the job has now."""
        while (found := (yield from super().read(attempt))) is None:
            yield from self._until(lambda view: view.ready, "the job's tables")
            yield from self.routes.follow(self._model)
            self.buffers = self._reader.buffers  # a Keras evaluator declares none of its own
        return found

    def _until(self, reached: Callable[[ModelView], bool], what: str) -> Coroutine[ModelView]:
        wait = Wait(self.session.client)
        while True:
            view = yield from self.session.ask(GetModel(self._model))
            if view.signature:
                self._model, self.tables = view.model, view.tables
                self._reader.buffers = Buffers(Layout(view.signature.variables))
            if reached(view):
                return view
            wait.go_on(what, view.progress)
            yield _POLL_SECONDS

    def _fits(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        fits = list(shapes) == [weights.shape for weights in self._reader.buffers.weights]
        if not fits and not self._warned:
            self._warned = True
            _log.warning("heteps: the evaluator's variables have other shapes than those that the job trains now.")
        return fits


class _Observer(Worker):
    """A stand-in for a worker, which is never the chief and never gets a batch: its epochs only wait for the job's."""

    exchange: ObserverExchange

    def __init__(self, session: Session) -> None:
        super().__init__(session, ObserverExchange(session))
        self._epochs = self._shared = 0

    def declare(self, buffers: Buffers, signature: ModelSignature, *rest: Any, **named: Any) -> Coroutine[Payload]:
        if signature.custom_loop:
            refuse_loop()
        self.exchange.use(buffers, signature.reference)
        yield from self.exchange.pull()
        return Payload()

    def barrier(self, payload: Payload | None = None, signature: Signature | None = None) -> Coroutine[Broadcast]:
        if isinstance(signature, EpochSignature):
            self._epochs += 1
            yield from self.exchange.epochs(self._epochs)
        elif signature:  # only a custom loop names its place
            refuse_loop()
        return Broadcast(payload or Payload())

    def lease(self, request: RequestLease) -> Coroutine[EpochResult]:
        yield from ()
        return EpochResult(0, [], 0, None, stopped=False, ran_out=False)

    def _share(self, *arguments: Any) -> Coroutine[list[Chunk]]:
        self._shared += 1
        return self.session.ask(GetChunks(self._shared - 1))


class Evaluator(Connection):
    """An evaluator's connection to a job. Like a worker that comes too late, it exits with code 0 at the job's end."""

    session_type, worker_type = _ObserverSession, _Observer
    worker: _Observer
