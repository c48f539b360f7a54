"""A running server: links and threads around its holdings and, in the job's first server, the coordinator."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Self

from heteps import machine
from heteps.address import Address
from heteps.cluster import Cluster
from heteps.coordinator.core import Coordinator
from heteps.errors import HetepsError, JobFailed, ProtocolError
from heteps.links.control import Control, find_coordinator
from heteps.links.listener import Listener
from heteps.links.routes import ends_of_route, is_loopback
from heteps.links.threads import spawn
from heteps.message import Header, Request, accepted
from heteps.servers.desk import Desk
from heteps.servers.holdings import OPERATIONS, Holdings

_STOP_SECONDS = 3.0
_log = logging.getLogger("heteps")


@dataclass(frozen=True)
class Offer:
    """What a server says of itself. What it leaves out comes from the cluster file, else from its machine."""

    name: str | None = None
    memory: int | None = None
    bandwidth: float | None = None
    share: float | None = None


class Server:
    """Listens from the moment it is made. With no `join` it is the first, and waits for `cluster`."""

    def __init__(
        self,
        listen: Address,
        timeout: float,
        offer: Offer | None = None,
        join: Sequence[Address] = (),
        cluster: Cluster | None = None,
    ) -> None:
        self._timeout = timeout
        self._holdings = Holdings()
        self._lock = threading.Lock()
        self._identity: Header = {}
        self._coordinator: Address | None = None
        self._control: Control | None = None
        self._error: HetepsError | None = None
        self._done = threading.Event()
        self._desk = None if join else Desk(Coordinator(cluster or Cluster.of(), timeout), timeout)
        try:
            self._listener = Listener(listen, self._handle, self._holdings.message_limit)
        except HetepsError:
            if self._desk:
                self._desk.close()
            raise
        self.address = self._listener.address
        self._thread = spawn(self._run, offer or Offer(), join)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the job has ended. Raises the reason if it failed."""
        ended = self._done.wait(seconds)
        if self._error:
            raise self._error
        return ended

    def status(self) -> Header:
        status: Header = self._ask({"op": "status"})["status"]
        return status

    def stop(self) -> None:
        """Close every port. A job that is still running fails, since its shards are here."""
        if not self._done.is_set() and self._identity:
            spawn(self._fail, "was stopped").join(_STOP_SECONDS)
            self._done.wait(_STOP_SECONDS)
        self._listener.close()
        if self._desk:
            self._desk.close()

    def _handle(self, request: Request) -> Header:
        operation = request.header["op"]
        if operation in OPERATIONS:
            with self._lock:
                return self._holdings.handle(request)
        if operation == "locate":
            return {"here": bool(self._desk), "coordinator": self._coordinator and str(self._coordinator)}
        if not self._desk:
            raise ProtocolError(f"This server is not the job's first, and has no operation '{operation}'.")
        return self._desk.ask(request.header)

    def _ask(self, header: Header) -> Header:
        if self._desk:
            return accepted(self._desk.ask(header))
        assert self._control
        return self._control.ask_once(header)

    def _fail(self, what: str) -> None:
        header = {"op": "fail", **self._identity, "reason": f"{self._identity['name']} {what}."}
        with suppress(HetepsError):
            if self._coordinator:  # on a line of its own: the usual one may be in mid-request
                control = Control(self._identity["name"], self._coordinator, _STOP_SECONDS)
                control.ask_once(header)
                control.close()
            else:
                self._ask(header)

    def _run(self, offer: Offer, join: Sequence[Address]) -> None:
        try:
            self._join(offer, join)
            self._follow_orders()
        except HetepsError as error:
            self._error = error
        except Exception as error:
            self._error = JobFailed(f"{self._identity.get('name', 'The server')} failed: {error!r}.")
            if self._identity:
                self._fail(f"failed: {error!r}")
        finally:
            if self._desk and self._identity:
                self._desk.over.wait(self._timeout)
            if self._control:
                self._control.close()
            self._done.set()

    def _join(self, offer: Offer, join: Sequence[Address]) -> None:
        address = self.address
        if join:
            who = offer.name or "This server"
            self._coordinator = find_coordinator(who, join, self._timeout)
            self._control = Control(who, self._coordinator, self._timeout)
            address = _advertised(who, address, self._coordinator)
        self._identity = self._ask(
            {
                "op": "join",
                "role": "server",
                "token": secrets.token_hex(8),
                "pid": os.getpid(),
                "host": socket.gethostname(),
                "address": str(address),
                "first": not join,
                "machine_memory": machine.memory(),
                **asdict(offer),
            }
        )

    def _follow_orders(self) -> None:
        """Each request for the next order is also a heartbeat, and carries the last order's result."""
        done: Header = {}
        while True:
            with self._lock:
                statistics = self._holdings.statistics()
            order = self._ask({"op": "orders", **self._identity, "statistics": statistics, **done})
            if "waiting" in order:
                continue
            with self._lock:
                if order["op"] == "end":
                    statistics = self._holdings.statistics()
                    break
                done = {"done": order["number"], "result": self._holdings.obey(order)}
        self._ask({"op": "leave", **self._identity, "statistics": statistics})


def _advertised(who: str, listening: Address, coordinator: Address) -> Address:
    """What workers are to dial. They take a wildcard to mean the first server's machine."""
    own, theirs = ends_of_route(coordinator)
    if is_loopback(own):
        return listening
    if is_loopback(listening.host) and own != theirs:
        _log.warning(
            "heteps: %s listens on %s, which workers on other machines cannot reach. Give it --listen %s.",
            *(who, listening, Address(own, listening.port)),
        )
    return Address(own, listening.port) if listening.is_wildcard else listening
