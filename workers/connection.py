"""A worker's shell in a real process: it joins, keeps a heartbeat, and carries the protocol over links."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from heteps import settings
from heteps.address import Address
from heteps.errors import HetepsError, JobFailed, LinkError, NotFinite
from heteps.layout import Layout, Variable
from heteps.links.control import Control, find_coordinator
from heteps.links.dial import fastest_link
from heteps.links.link import Link, call_all
from heteps.links.shared_memory import Segment
from heteps.links.threads import spawn
from heteps.message import Header, allocate
from heteps.workers.buffers import Buffers
from heteps.workers.passes import Batch, Pass
from heteps.workers.protocol import Exchange, Protocol, Steps

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.5
_FAREWELL_SECONDS = 3.0


class Connection:
    """Making one joins the job, and waits until all of its first members have."""

    def __init__(self, addresses: Sequence[Address], name: str | None, timeout: float) -> None:
        self._forced = settings.link()
        self._timeout = timeout
        self._address = find_coordinator(name or "This worker", addresses, timeout)
        self._control = Control(name or "This worker", self._address, timeout)
        origin = {"token": secrets.token_hex(8), "pid": os.getpid(), "host": socket.gethostname()}
        try:
            self.position = self._control.ask({"op": "join", "role": "worker", "name": name, **origin})
        except BaseException:
            self._control.close()
            raise
        self.protocol = Protocol(self.position)
        self._control.who = self.protocol.name
        # Sent with each heartbeat. While `activity` grows, those who wait for this worker go on waiting.
        self.statistics: Header = {"activity": 0, "not_finite": 0, "links": {}, "logs": {}}
        self._links: dict[str, Link] = {}
        self._segment: Segment | None = None
        self._failure: HetepsError | None = None
        self._closed = threading.Event()
        self._heart = spawn(self._beat)

    def allocate(self, variables: Sequence[Variable]) -> Buffers:
        """Buffers for a model that is about to be declared. They replace those of the model before."""
        layout = Layout(variables)
        if not layout.pushed_size:
            raise HetepsError("There is nothing to train: no variable has any elements.")
        self._drop_links()
        self._segment = None
        if self._forced in (None, "shm"):
            with suppress(OSError):  # the links then do without
                self._segment = Segment(Buffers.size(layout))
        return Buffers(layout, self._segment.bytes if self._segment else allocate(Buffers.size(layout)))

    def run(self, steps: Steps[T]) -> T:
        if self._closed.is_set():
            raise HetepsError(f"{self.protocol.name} has left the job: its client is closed.")
        if self._failure:  # pushes and pulls pass the coordinator by, so only the heartbeat hears of it
            raise JobFailed(str(self._failure))
        reply: Any = None
        try:
            while True:
                wanted = steps.send(reply)
                reply = self._control.ask(wanted) if isinstance(wanted, dict) else self._exchange(wanted)
        except StopIteration as done:
            result: T = done.value
            return result
        except LinkError as error:
            self._give_up(error)

    def batches(self, current: Pass) -> Iterator[Batch]:
        """This worker's batches of a pass, until the pass has settled."""
        while batch := self.run(self.protocol.next_batch(current, time.monotonic)):
            yield batch

    def stage(self, buffers: Buffers, index: int, gradient: NDArray[np.float32]) -> None:
        """Put one variable's gradient in the buffer. All are checked here before any part is sent."""
        if not buffers.stage(index, gradient):
            self.statistics["not_finite"] += 1
            raise NotFinite(
                f"The gradient of {buffers.layout.variables[index].name} on {self.protocol.name} holds NaN or "
                "infinity, so nothing of it was applied. Check the data, or lower the learning rate."
            )

    def close(self, error: BaseException | None = None) -> None:
        """Leave the job. With an `error` the job fails, so that nobody waits for this worker."""
        if self._closed.is_set():
            return
        self._closed.set()
        self._drop_links()
        self._control.close()
        self._heart.join(_FAREWELL_SECONDS)
        if error is None:
            self._tell({"op": "leave"})
        elif isinstance(error, HetepsError):
            self._tell({"op": "fail", "reason": str(error)})
        else:
            what = f"{type(error).__name__}: {error}".strip(": ")[:500]
            self._tell({"op": "fail", "reason": f"{self.protocol.name} stopped with {what}"})

    def _exchange(self, exchange: Exchange) -> list[Header]:
        self.statistics["activity"] += 1
        try:
            return call_all([(self._link(route), request) for route, request in exchange])
        except BaseException:
            self._drop_links()  # some may still owe a reply
            raise

    def _link(self, route: Header) -> Link:
        server = route["server"]
        if server not in self._links:
            address = Address.parse(route["address"]) if route["address"] else self._address
            if address.is_wildcard:  # it is on the first server's machine
                address = Address(self._address.host, address.port)
            self._links[server] = fastest_link(server, address, self._timeout, self._segment, self._forced)
            self.statistics["links"] = {name: link.kind for name, link in self._links.items()}
        return self._links[server]

    def _drop_links(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _give_up(self, error: LinkError) -> NoReturn:
        """A lost link ends the job. If the job had failed first, that is the cause to report."""
        self._tell({"op": "fail", "reason": str(error)})
        known = self._failure
        raise (known if known and str(known) != str(error) else error) from None

    def _tell(self, header: Header) -> None:
        control = Control(self.protocol.name, self._address, min(self._timeout, _FAREWELL_SECONDS))
        self._noting_failure(lambda: control.ask_once(self._signed(header)))
        control.close()

    def _beat(self) -> None:
        control = Control(self.protocol.name, self._address, self._timeout)
        while not self._failure and not self._closed.wait(min(_HEARTBEAT_SECONDS, self._timeout / 5)):
            self._noting_failure(lambda: control.ask_once(self._signed({"op": "heartbeat"})))
        control.close()

    def _signed(self, header: Header) -> Header:
        return {**header, **self.protocol.identity, "statistics": dict(self.statistics)}

    def _noting_failure(self, ask: Callable[[], object]) -> None:
        try:
            ask()
        except JobFailed as failure:
            self._failure = failure
        except HetepsError:  # the script meets the same error at its next request
            pass
