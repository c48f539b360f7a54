"""The runner that carries out a member's effects in a real process, over real links."""

import threading
import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future, as_completed
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from heteps.config import settings
from heteps.config.address import Address
from heteps.errors import HetepsError, LinkError
from heteps.protocol.effects import Await, Compute, Coroutine, Effect, Start, WaitFor
from heteps.protocol.messages.base import Answer, Failure, Request
from heteps.transport.dial import fastest_link, grpc_link
from heteps.transport.link import Link
from heteps.transport.shared_memory import Segment
from heteps.transport.threads import DaemonExecutor

T = TypeVar("T")
Handler = Callable[[Request[Any]], Answer[object]]
_Key = tuple[str, bool, int]  # an address, whether for bulk, and which of several links to it
_Receive = Callable[[], Answer[object]]
_Pending = dict[_Key, _Receive | Future[Answer[object]]]

_FITS_SOCKET_BUFFER = 256 << 10
_IDLE_SECONDS = 30.0
_OF_LINKS = Start, Await


class Closed(HetepsError):
    """The error of a coroutine whose runner was closed under it."""


class Runner:
    """An interpreter of effects, for one thread at a time. `local` has what answers at this process's own addresses."""

    def __init__(self, local: Mapping[str, Handler] | None = None) -> None:
        self.kinds: dict[str, str] = {}  # of the bulk link to each address
        self._local = {} if local is None else local
        settings.link()  # a misspelt one is refused before anything is dialled
        self._segment: Segment | None = None
        self._shares = False
        self._links: dict[_Key, Link] = {}
        self._busy: set[_Key] = set()  # those whose reply has not been awaited
        self._used: dict[_Key, float] = {}
        self._closed = False
        self._woken = threading.Event()
        self._threads = DaemonExecutor(lasting=True)  # for calls that go to several servers at once

    def share(self, segment: Segment | None) -> None:
        """From now on the buffers of bulk requests lie in this memory, if any."""
        self._drop(lambda key: key[1])
        self._segment, self._shares = segment, True

    def run(self, coroutine: Coroutine[T], lock: AbstractContextManager[object] | None = None) -> T:
        """The coroutine's logic runs under `lock`, and its effects outside it."""
        lock, given = lock or nullcontext(), None
        while not self._closed:
            try:
                with lock:
                    effect = coroutine.send(given)
            except StopIteration as done:
                result: T = done.value
                return result
            given = self._carry_out(effect)
        raise Closed("This member has left the job.")

    def close(self) -> None:
        """Any thread may call this. A coroutine that is running ends with Closed."""
        self._closed = True
        self._woken.set()
        self._drop()
        self._threads.shutdown()

    def _carry_out(self, effect: Effect) -> Any:
        if not isinstance(effect, _OF_LINKS):
            return effect.function() if isinstance(effect, Compute) else self._sleep(effect)
        try:
            return self._start(effect) if isinstance(effect, Start) else self._await(*effect)
        except BaseException:
            self._abandon()  # some links may still owe a reply
            self._busy.clear()
            raise

    def _sleep(self, effect: float | WaitFor) -> Any:
        self._woken.clear()
        if self._closed:
            return
        if not isinstance(effect, WaitFor):
            self._woken.wait(effect)
            return
        effect.event.wake = self._woken.set
        if not effect.event.is_set:
            self._woken.wait(effect.seconds)
        effect.event.wake, effect.event.is_set = None, False

    def _start(self, start: Start) -> _Pending:
        requests: dict[_Key, Request[Any]] = {}
        for address, request in start.requests:
            nth = 0
            while (key := (address, start.bulk, nth)) in self._busy:
                nth += 1
            self._busy.add(key)
            requests[key], self._used[key] = request, time.monotonic()
        if len(requests) > 1 and not all(self._quick(*each) for each in requests.items()):
            return {each[0]: self._threads.submit(self._call, *each, start.timeout) for each in requests.items()}
        return {key: self._send(key, request, start.timeout) for key, request in requests.items()}

    def _await(self, receivers: _Pending, enough: Callable[[list[Any]], bool] | None) -> list[Answer[object]]:
        given_up = self._give_up_rest(receivers, enough) if enough else ()
        answers, lost_memory = [], False
        for key, receiver in receivers.items():
            answers.append(receiver() if callable(receiver) else receiver.result())
            if key not in given_up:
                self._busy.discard(key)
            lost_memory |= key not in self._links and key[1] and self.kinds.get(key[0]) == "shm"
        if lost_memory:
            self._abandon()
        return answers

    def _give_up_rest(self, receivers: _Pending, enough: Callable[[list[Any]], bool]) -> Container[_Key]:
        """Wait until the answers are enough. The calls that are not over by then count as failed, and are returned."""
        futures = {each: key for key, each in receivers.items() if isinstance(each, Future)}
        so_far: dict[_Key, Answer[object] | None] = dict.fromkeys(receivers)
        for future in as_completed(futures):
            so_far[futures[future]] = future.result()
            if enough(list(so_far.values())):
                break
        given_up = {key: future for future, key in futures.items() if not future.done()}
        for key, future in given_up.items():  # its link is kept, and is free again once the call is over
            future.add_done_callback(partial(self._set_free, key))
            receivers[key] = partial(Failure.of, LinkError(f"{key[0]} has not answered as soon as the others."))
        return given_up

    def _set_free(self, key: _Key, call: object) -> None:
        self._busy.discard(key)

    def _quick(self, key: _Key, request: Request[Any]) -> bool:
        """Whether sending cannot hold up the requests to other servers."""
        link = self._links.get(key)
        if link is None or not key[1]:
            return False
        return link.kind == "shm" or sum(b.size for b in (*request.buffers, *request.into)) <= _FITS_SOCKET_BUFFER

    def _call(self, key: _Key, request: Request[Any], timeout: float) -> Answer[object]:
        return self._send(key, request, timeout)()

    def _send(self, key: _Key, request: Request[Any], timeout: float) -> _Receive:
        """Returns the function that waits for the answer."""
        if key[0] in self._local:
            answer = self._local[key[0]](request)
            return lambda: answer
        try:
            link = self._links.get(key) or self._open(key, timeout)
            link.set_timeout(timeout)
            link.send(request)
        except HetepsError as error:
            failure = self._failed(key, error)
            return lambda: failure
        return partial(self._receive, key)

    def _receive(self, key: _Key) -> Any:
        try:
            if link := self._links.get(key):
                return link.receive()
            raise LinkError(f"The link to {key[0]} was closed.")
        except HetepsError as error:
            return self._failed(key, error)

    def _failed(self, key: _Key, error: HetepsError) -> Failure:
        self._drop(key.__eq__)
        return Failure.of(error)

    def _open(self, key: _Key, timeout: float) -> Link:
        address, bulk, _ = key
        since = time.monotonic() - max(_IDLE_SECONDS, 2 * timeout)
        self._drop(lambda other: other not in self._busy and self._used[other] < since)  # its server may have left
        if bulk:
            forced = None if settings.link() == "shm" and not self._shares else settings.link()  # servers share none
            link = fastest_link("The server", Address.parse(address), timeout, self._segment, forced)
            self.kinds[address] = link.kind
        else:
            link = grpc_link("The server", Address.parse(address), timeout)
        self._links[key] = link
        if self._closed:
            self._drop(key.__eq__)
        return link

    def _abandon(self) -> None:
        """Close every link, and move to fresh shared memory: a server that wakes late must not write into ours."""
        self._drop()
        if self._segment and "shm" in self.kinds.values():
            self._segment.renew()
        self.kinds = {address: kind for address, kind in self.kinds.items() if kind != "shm"}

    def _drop(self, chosen: Callable[[_Key], object] = lambda key: True) -> None:
        for key in list(self._links):
            if chosen(key) and (link := self._links.pop(key, None)):
                link.close()
