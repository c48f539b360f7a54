"""The background of local mode: coroutines that take fragments to their shards, and bring the replies back."""

from collections import deque
from collections.abc import Callable

from msgspec import structs

from heteps.errors import Fenced, Moved
from heteps.protocol.bounds import WORKER_LANES
from heteps.protocol.effects import Compute, Coroutine, Event, WaitFor
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.local import Changed
from heteps.workers.local.fragment import Fragment, Stage
from heteps.workers.local.pacing import Pacing
from heteps.workers.routes import Routes
from heteps.workers.session import Session

_IDLE_SECONDS = 60.0


class Lanes:
    """A queue of fragments, and the lanes that empty it. In a real process each is a thread with links of its own.

    They only carry. Whatever goes wrong halts them, with each fragment back in the queue as it was, and is left to
    the worker to mend between two steps. `on_reply` is called with each answer, and `on_change` at any event.
    """

    def __init__(
        self,
        session: Session,
        pacing: Pacing,
        on_reply: Callable[[Fragment, Changed], None],
        on_change: Callable[[], None],
    ) -> None:
        self._client, self._pacing, self._on_reply, self._on_change = session.client, pacing, on_reply, on_change
        self.routes = Routes(session.in_background())
        self.queue: deque[Fragment] = deque()
        self.carrying = 0
        self.halted = True
        self.plan = self.incarnation = 0  # under which they push, even if the worker has learnt of later ones
        self.model_bytes = 1
        self.fenced = False
        self.not_finite: str | None = None  # the name of a variable
        self.error: Exception | None = None
        self._closed = False
        self._events = [Event() for _ in range(WORKER_LANES)]
        for event in self._events:
            session.spawn(self._lane(event))

    def resume(self) -> None:
        self.plan, self.incarnation = self.routes.plan, self._client.incarnation
        self.halted, self.fenced, self.not_finite = False, False, None
        self.wake()

    def wake(self) -> None:
        """Any thread may call this."""
        for event in self._events:
            event.set()

    def close(self) -> None:
        self._closed = True
        self.wake()

    def _lane(self, event: Event) -> Coroutine[None]:
        while not self._closed:
            self._on_change()
            if self.halted or not self.queue:
                yield WaitFor(event, _IDLE_SECONDS)
                continue
            fragment, self.carrying = self.queue.popleft(), self.carrying + 1
            try:
                yield from self._carry(fragment)
            except Fenced:
                self.fenced = True
            except Moved:
                pass
            except Exception as error:
                self.error = error
            self.carrying -= 1
            if fragment.stage in (Stage.READ, Stage.PACKED):
                self.queue.appendleft(fragment)
                self.halted = True

    def _carry(self, fragment: Fragment) -> Coroutine[None]:
        if fragment.stage is Stage.READ:
            if name := (yield Compute(fragment.pack)):
                self.not_finite = name
                return
            fragment.stage = Stage.PACKED
        if self.routes.plan != self.plan:
            return
        context = structs.replace(self.routes.context(fragment.shard), incarnation=self.incarnation)
        request, push = Request(fragment.push, context, *fragment.buffers()), fragment.push
        sent = self._client.now()
        try:
            reply = (yield from self.routes.send({fragment.shard: request}))[fragment.shard]
        finally:
            self._pacing.note_answered(sent, self._client.now(), fragment.size / self.model_bytes, push.bits)
        differs = reply.replied and (yield Compute(fragment.take_reply))
        fragment.stage = Stage.REPLIED if differs else Stage.IDLE
        self._on_reply(fragment, reply)
