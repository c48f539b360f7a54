"""A member's logic: generators that yield seconds to sleep, or requests to send."""

import math
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

from heteps.errors import LinkError
from heteps.message import Header, Request, refusal
from heteps.testing.loop import Process
from heteps.testing.network import Call, Network


class Send(NamedTuple):
    """Requests that go out at once. The task gets a list of their replies; a failed link is a refusal among them."""

    calls: Sequence[tuple[str, Request]]  # each with its address
    seconds: float  # then those that have no reply have failed


class Task:
    """It starts as an event of its own. An exception that it lets out ends the loop."""

    def __init__(self, network: Network, process: Process, steps: Generator[float | Send, Any, object]) -> None:
        self._network, self._process, self._steps = network, process, steps
        self._loop = process.loop
        self._pending: dict[int, Call] = {}
        self._replies: list[Header | None] = []
        self._seconds = 0.0
        self._deadline = self._alarm = math.inf
        self._loop.after(0.0, process.do, self._resume, None)

    def interrupt(self, reason: str) -> None:
        """Fail the calls that the task is waiting for, if any, with a LinkError."""
        if self._pending:
            self._abandon(reason)

    def _resume(self, replies: object) -> None:
        try:
            wanted = self._steps.send(replies)
        except StopIteration:
            return
        if not isinstance(wanted, Send):
            self._loop.after(wanted, self._process.do, self._resume, None)
        elif wanted.calls:
            self._send(wanted)
        else:
            self._loop.after(0.0, self._process.do, self._resume, [])

    def _send(self, send: Send) -> None:
        self._replies = [None] * len(send.calls)
        self._pending = {
            index: self._network.call(self._process, address, request, partial(self._hear, index))
            for index, (address, request) in enumerate(send.calls)
        }
        self._seconds, self._deadline = send.seconds, self._loop.now + send.seconds
        self._set_alarm()

    def _hear(self, index: int, reply: Header) -> None:
        self._replies[index] = reply
        del self._pending[index]
        if not self._pending:
            self._resume(self._replies)

    def _set_alarm(self) -> None:
        """One alarm serves many sends: an event for each would outlive it by the whole timeout."""
        if self._deadline < self._alarm:
            self._alarm = self._deadline
            self._loop.at(self._alarm, self._process.do, self._ring, self._alarm)

    def _ring(self, alarm: float) -> None:
        if alarm != self._alarm:
            return
        self._alarm = math.inf
        if self._pending and self._loop.now >= self._deadline:
            self._abandon(None)
        elif self._pending:
            self._set_alarm()

    def _abandon(self, reason: str | None) -> None:
        pending, self._pending = self._pending, {}
        for index, call in pending.items():
            call.abandon()
            late = f"{call.address} has not answered for {self._seconds:g} s."
            self._replies[index] = refusal(LinkError(reason or late))
        self._loop.after(0.0, self._process.do, self._resume, self._replies)
