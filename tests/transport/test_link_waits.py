"""A link's waits end: by its timeout, by `close`, and soon when the peer is silent from the start."""

import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

from heteps.config.address import Address
from heteps.errors import LinkError
from heteps.protocol.memory import allocate
from heteps.protocol.messages.base import Request
from heteps.transport.dial import fastest_link
from heteps.transport.link import Link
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
