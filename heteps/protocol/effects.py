"""The effects with which a member's logic asks for I/O and for time.

That logic is coroutines: generators that hold no socket, thread or clock, and yield an effect or seconds to sleep.
`heteps.transport.runner` carries the effects out in a real process, and the simulator in virtual time.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from heteps.protocol.messages.base import Answer, Message, Request

T = TypeVar("T")

Now = Callable[[], float]


class Start(NamedTuple):
    """The effect that sends several requests at once. It gives a handle for `Await`, and does not wait for replies."""

    requests: Sequence[tuple[str, Request[Any]]]  # each with its address
    timeout: float  # after so long with no bytes, and no sign that the server has the request in hand, a link fails
    bulk: bool = False  # whether they take the fastest link


class Await(NamedTuple):
    """The effect that waits for the requests of one `Start`. It gives their answers: a broken link is a `Failure`.

    It ends early once the answers are `enough`, which is given None for each that has yet to come. Those requests
    are then given up, and count as failures.
    """

    handle: Any
    enough: Callable[[list[Any]], bool] | None = None


class Event:
    """A signal that wakes the one coroutine that waits for it."""

    def __init__(self) -> None:
        self.is_set = False
        self.wake: Callable[[], object] | None = None

    def set(self) -> None:
        self.is_set = True
        if wake := self.wake:
            wake()


class WaitFor(NamedTuple):
    """The effect that sleeps until an event is set, or for so long at most, and then clears the event."""

    event: Event
    seconds: float


class Compute(NamedTuple):
    """The effect that calls a long function outside any lock on the member's logic. It gives the result."""

    function: Callable[[], object]


Effect = float | Start | Await | WaitFor | Compute
Coroutine = Generator[Effect, Any, T]


def send(
    requests: Sequence[tuple[str, Request[Message[T]]]], timeout: float, *, bulk: bool = False
) -> Coroutine[list[Answer[T]]]:
    """Send requests, and wait for their answers."""
    answers: list[Answer[T]] = yield Await((yield Start(requests, timeout, bulk)))
    return answers
