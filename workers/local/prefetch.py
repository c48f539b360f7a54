"""Requests to the coordinator that a worker sends ahead, so that it need not wait for their answers."""

from typing import Generic, TypeVar

from heteps.protocol.effects import Coroutine, Event, WaitFor
from heteps.protocol.messages.base import Message
from heteps.workers.meter import WAITING
from heteps.workers.session import Session

T = TypeVar("T")

_IDLE_SECONDS = 60.0


class Prefetch(Generic[T]):
    """One request at a time, which a lasting coroutine makes in the background. That also keeps its deadline."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.request: Message[T] | None = None  # until its answer is taken
        self.seconds = 0.0  # that answers have lately taken, at most
        self._outcome: list[T | Exception] = []
        self._asked, self._answered = Event(), Event()
        session.spawn(self._run())

    @property
    def ready(self) -> bool:
        return bool(self._outcome)

    @property
    def answer(self) -> T | None:
        """The answer that `take` will give, if it has come."""
        return next((each for each in self._outcome if not isinstance(each, Exception)), None)

    def start(self, request: Message[T]) -> None:
        self.request = request
        self._asked.set()

    def take(self) -> Coroutine[T]:
        """Wait for the answer. A refusal is raised here."""
        phase = self._session.meter.enter(WAITING)
        while not self._outcome:
            self._session.client.check()
            yield WaitFor(self._answered, _IDLE_SECONDS)
        self._session.meter.enter(phase)
        outcome, self.request = self._outcome.pop(), None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _run(self) -> Coroutine[None]:
        client = self._session.client
        while True:
            if self.request is None or self._outcome:
                yield WaitFor(self._asked, _IDLE_SECONDS)
                continue
            started = client.now()
            try:
                self._outcome.append((yield from client.ask(self.request)))
            except Exception as error:
                self._outcome.append(error)
            self.seconds = max(client.now() - started, 0.8 * self.seconds)
            self._answered.set()
