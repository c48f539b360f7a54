"""A member's line to the coordinator: every wait says what it is for, and has a deadline."""

import sys
import time
from collections.abc import Sequence

from heteps import settings
from heteps.address import Address
from heteps.errors import HetepsError, LinkError
from heteps.links.dial import grpc_link
from heteps.links.link import Link
from heteps.links.routes import is_loopback
from heteps.message import Header, Request

_NOTICE_SECONDS = 10.0
_RETRY_SECONDS = 0.2
_HELLO_SECONDS = 5.0


def notice_seconds(timeout: float) -> float:
    """How often a wait is mentioned."""
    return min(_NOTICE_SECONDS, timeout / 3)


class Wait:
    """One wait. Its deadline starts again whenever the job makes progress."""

    def __init__(self, who: str, timeout: float) -> None:
        self._who = who
        self._timeout = timeout
        self._quiet = bool(settings.text(settings.SUPERVISED))
        self._since = self._noticed = time.monotonic()
        self._progress: object = None

    def go_on(self, what: str, progress: object = None) -> None:
        now = time.monotonic()
        if progress != self._progress:
            self._progress, self._since = progress, now
        if now - self._since > self._timeout:
            raise HetepsError(
                f"{self._who} has waited {self._timeout:g} s for {what}. "
                "Start or restart what is missing, or raise --timeout (HETEPS_TIMEOUT)."
            )
        self.notice(what)

    def notice(self, what: str) -> None:
        now = time.monotonic()
        if not self._quiet and now - self._noticed > notice_seconds(self._timeout):
            self._noticed = now
            print(f"heteps: {self._who} is waiting for {what}.", file=sys.stderr, flush=True)


def find_coordinator(who: str, addresses: Sequence[Address], timeout: float) -> Address:
    """The coordinator's address, from the first of the job's servers that answers. Members start in any order."""
    wait = Wait(who, timeout)
    while True:
        if found := locate(addresses, min(timeout, _HELLO_SECONDS)):
            return found
        wait.go_on(f"a server at {' or '.join(map(str, addresses))}")
        time.sleep(_RETRY_SECONDS)


def locate(addresses: Sequence[Address], timeout: float) -> Address | None:
    """One attempt at each address."""
    for address in addresses:
        link = grpc_link("The server", address, timeout)
        try:
            reply = link.call(Request({"op": "locate"}))
        except LinkError:
            continue
        finally:
            link.close()
        if reply["here"]:
            return address
        if reply["coordinator"]:
            found = Address.parse(reply["coordinator"])
            # That server's loopback is not ours.
            beside = is_loopback(found.host) and not is_loopback(address.host)
            return Address(address.host, found.port) if beside else found
    return None


class Control:
    """Requests to the coordinator. All of them may be repeated, so one that is told to wait is sent again."""

    def __init__(self, who: str, address: Address, timeout: float) -> None:
        self.who = who
        self._address = address
        self._timeout = timeout
        self._link: Link | None = None

    def ask(self, header: Header) -> Header:
        wait = Wait(self.who, self._timeout)
        while "waiting" in (reply := self.ask_once(header)):
            wait.go_on(reply["waiting"], reply["progress"])
        return reply

    def ask_once(self, header: Header) -> Header:
        self._link = self._link or grpc_link("The job's first server", self._address, self._timeout)
        try:
            return self._link.call(Request(header))
        except BaseException:
            self.close()  # an interrupted script may ask again, on a fresh link
            raise

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
