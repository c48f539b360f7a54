"""A link's waits end: by its timeout, by `close`, and soon when the peer is silent from the start."""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from heteps.config.address import Address
from heteps.errors import LinkError, Moved
from heteps.protocol.memory import allocate
from heteps.protocol.messages.base import Failure, Request
from heteps.protocol.messages.shards import Push, Pushed
from heteps.transport.dial import fastest_link
from heteps.transport.link import Link
from heteps.transport.listener import Listener
from heteps.transport.server_connection import Gate
from heteps.transport.shared_memory import Segment
from heteps.transport.sockets import SocketStream
from heteps.transport.threads import DaemonExecutor
from tests.support.commands import DEADLINE
from tests.support.threaded_jobs import ANY_PORT
from tests.transport.listeners import echo, every_link, linked, listening, needs_shared_memory, say

SOON = DEADLINE / 3  # a link's own timeout is DEADLINE, so this is not that


class Stall:
    """A handler that answers only once it is woken."""

    def __init__(self) -> None:
        self.reached, self.wake, self.answered = threading.Event(), threading.Event(), threading.Event()

    def __call__(self, request: Request) -> str:
        self.reached.set()
        self.wake.wait(DEADLINE)
        for target in request.into:
            target[:] = 9
        self.answered.set()
        return ""


@pytest.fixture
def stall() -> Iterator[Stall]:
    handler = Stall()
    yield handler
    handler.wake.set()


@every_link
def test_closing_wakes_a_thread_that_waits_for_a_reply(kind: str, stall: Stall) -> None:
    with listening(stall) as listener, linked(listener, kind) as link:
        call = DaemonExecutor().submit(link.call, say("wait"))
        assert stall.reached.wait(DEADLINE)
        link.close()
        link.close()
        assert isinstance(call.exception(SOON), LinkError)
        assert isinstance(DaemonExecutor().submit(link.receive).exception(SOON), LinkError)
        with pytest.raises(LinkError):
            link.send(say())


def test_closing_wakes_a_thread_that_cannot_send() -> None:
    ours, theirs = socket.socketpair()
    with theirs:
        link = Link("socket", "s-0", SocketStream(ours, DEADLINE), DEADLINE)
        send = DaemonExecutor().submit(link.send, say("", [allocate(32 << 20)]))
        assert theirs.recv(1)
        link.close()
        assert isinstance(send.exception(SOON), LinkError)


@every_link
def test_a_new_timeout_applies_to_the_next_call(kind: str, stall: Stall) -> None:
    with listening(stall) as listener, linked(listener, kind) as link:
        link.set_timeout(0.1)
        error = DaemonExecutor().submit(link.call, say("wait")).exception(SOON)
    assert isinstance(error, LinkError) and "has not answered for 0.1 s" in str(error)


@pytest.mark.mostly_long(4)
@every_link
@pytest.mark.parametrize("size", [0, 16 << 20], ids=["in hand", "unread"])
def test_a_server_that_has_a_request_is_not_silent(kind: str, size: int, stall: Stall, monkeypatch) -> None:
    """With one block in the pool, the second large request cannot even be sent until the first is answered."""
    monkeypatch.setenv("HETEPS_BUFFERS", "1")
    monkeypatch.setattr("heteps.transport.listener.POOL_BYTES", 0)
    with listening(stall) as listener, linked(listener, kind) as one, linked(listener, kind) as other:
        calls = []
        for link in (one, other):
            link.set_timeout(1.5)
            calls.append(DaemonExecutor().submit(link.call, say("wait", [allocate(size)])))
            assert stall.reached.wait(DEADLINE)
        time.sleep(3.5)
        stall.wake.set()
        assert [call.result(DEADLINE) for call in calls] == ["", ""]


@pytest.mark.parametrize("kind", ["socket", "grpc"])
def test_a_large_push_is_not_sent_while_it_is_held_nor_if_it_is_refused(kind: str) -> None:
    class Held(Gate):
        def wait(self, header):
            reached.set()
            return verdicts.get(timeout=DEADLINE)

    reached, verdicts, size = threading.Event(), queue.SimpleQueue(), 4 << 20
    push = Request(Push(1, 0, 0.1, 1, 1, 0, ahead=True, deltas=False), buffers=[allocate(size)])
    reply = Pushed(1, 0.0, 1, 1)
    with closing(Listener(ANY_PORT, lambda _: reply, lambda: size, Held())) as listener, linked(listener, kind) as link:
        refused = DaemonExecutor().submit(link.call, push)
        assert reached.wait(DEADLINE)
        verdicts.put(Failure.of(Moved("The plan has changed.")))
        assert isinstance(refused.exception(DEADLINE), Moved) and listener.arrived < 1000
        verdicts.put(None)
        assert link.call(push) == reply and size < listener.arrived < size + 1000


def test_opening_does_not_wait_out_the_timeout_for_a_silent_peer(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("heteps.transport.dial.OPENING_SECONDS", 1.0)
    with socket.create_server(ANY_PORT) as silent, pytest.raises(LinkError, match="has not answered for 1 s"):
        fastest_link("s-0", Address(*silent.getsockname()), DEADLINE, None, None)


@needs_shared_memory
def test_a_late_server_cannot_write_into_a_renewed_segment(stall: Stall) -> None:
    segment = Segment(10_000)
    view = segment.bytes[64:128]
    view[:] = 5
    with listening(stall) as late, linked(late, "shm", segment) as link:
        link.send(say("wait", into=[view]))
        assert stall.reached.wait(DEADLINE)
        segment.renew()
        stall.wake.set()
        assert stall.answered.wait(DEADLINE)
        assert (view == 5).all()
        with pytest.raises(LinkError):
            link.receive()
    with listening(echo) as other, linked(other, "shm", segment) as link:
        link.call(say("", [view], [segment.bytes[128:192]]))
    assert (segment.bytes[64:192] == 5).all()


@needs_shared_memory
def test_renewing_keeps_no_old_memory() -> None:
    def files() -> set[int]:
        return {path.stat().st_ino for path in Path("/proc/self/fd").iterdir() if "memfd:" in str(path.resolve())}

    before = files()
    segment = Segment(4096)
    (first,) = files() - before
    segment.renew()
    (second,) = files() - before
    assert first != second
