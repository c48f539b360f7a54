"""Links that behave like TCP, and carry the bytes of the product's own codec."""

import copy
import hashlib
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from heteps.errors import LinkError, ProtocolError
from heteps.protocol.codec import ClientCodec, ServerCodec, needs_admission
from heteps.protocol.memory import Buffer, allocate
from heteps.protocol.messages.base import Answer, Failure, Request, Respond
from heteps.protocol.messages.local import Probe
from heteps.servers.meter import LoadMeter
from heteps.testing.hardware import Machine
from heteps.testing.loop import EventLoop, Process

Handler = Callable[[Request[Any], Respond[Any]], None]  # it responds once: at once, or later

BREAK_SECONDS = 0.02  # from the loss of a message until its caller sees a broken link
_TIME = struct.Struct("<d")


class Fate(NamedTuple):
    """What a fault does to one message."""

    lost: bool = False
    late: float = 0.0  # seconds
    duplicates: Sequence[float] = ()  # how much later each arrives


class Interference(Protocol):
    """The source of a network's faults."""

    def fate(self, sender: str, receiver: str, message: object, *, reply: bool) -> Fate | None:
        """What befalls a message as it leaves, if anything."""

    def holds(self, sender: str, receiver: str, release: Callable[[], None]) -> bool:
        """Whether a message cannot arrive now. If so, `release` is called once it may try again."""


class Endpoint(NamedTuple):
    """A simulated server's open port."""

    process: Process
    handle: Handler
    admit: Handler  # for the header of a large push
    limit: Callable[[], int]  # of a request's bytes
    calls: dict["Call", None]  # those that it has yet to answer
    idle: dict[Process, list[tuple[ClientCodec, ServerCodec]]]  # connections, by their caller
    meter: LoadMeter


class Network:
    """The simulated network, in which an address is a machine's name. What one sends to itself meets no fault."""

    def __init__(self, loop: EventLoop, machines: dict[str, Machine], interference: Interference | None = None) -> None:
        self.loop = loop
        self.machines = machines
        self.interference = interference
        self.listeners: dict[str, Endpoint] = {}
        self.messages = 0
        self.trace = hashlib.sha256()  # of each message's time of arrival, ends and header
        self._probed = allocate(0)

    def lend(self, message: object, size: int) -> Buffer:
        """A server's memory for a request. Nobody reads a probe, so all share one block, however large the fleet."""
        if not isinstance(message, Probe):
            return allocate(size)
        if size > self._probed.size:
            self._probed = allocate(size)
        return self._probed[:size]

    def listen(
        self, process: Process, handle: Handler, admit: Handler, limit: Callable[[], int], meter: LoadMeter
    ) -> None:
        listener = self.listeners[process.name] = Endpoint(process, handle, admit, limit, {}, {}, meter)
        machine = self.machines[process.name]
        meter.arrived = lambda: machine.incoming.busy * machine.hardware.bandwidth / 8
        meter.uploads = lambda: [call.upload for call in listener.calls if call.upload]

        def close() -> None:
            del self.listeners[process.name]
            for call in listener.calls:
                call.refuse("the connection was closed")

        process.at_exit.append(close)


class Call:
    """One request and its reply, on a connection of their own, which only a whole exchange leaves fit for reuse.

    Making one sends the request. `respond` is called later, once, unless the call is abandoned.
    """

    def __init__(
        self, network: Network, process: Process, address: str, request: Request[Any], respond: Respond[Any]
    ) -> None:
        self.address = address
        self._network, self._process, self._message = network, process, request.message
        self._respond: Respond[Any] | None = respond
        self._parts: list[memoryview] = []  # the request, until it is read
        self.upload: Request[Any] | None = None  # a large push, from its admission until it is handled
        self._waiting = 0  # cards that a message has yet to pass
        self._in_hand = False
        listener = network.listeners.get(address)
        if listener is None:
            self.refuse("the connection was refused")
            return
        idle = listener.idle.get(process)
        self._client_codec, self._server_codec = (
            idle.pop() if idle else (ClientCodec(), ServerCodec(listener.limit, allocator=network.lend))
        )
        self._listener, self._parts = listener, self._client_codec.encode(request)
        listener.calls[self] = None
        if needs_admission(request.message, self._parts):
            self._after_delay(process, listener.process, partial(self._ask_admission, request))
        else:
            self._transmit(process, listener.process, self._parts, reply=False)

    def shows_progress(self) -> bool:
        """Whether the caller hears from the server now: the bytes of a reply, or keepalives."""
        cut = self._network.interference
        if not (self._waiting or self._in_hand) or not self._listener.process.running:
            return False
        return not (cut and cut.holds(self.address, self._process.name, lambda: None))

    def _after_delay(self, sender: Process, receiver: Process, action: Callable[[], None]) -> None:
        """Carry a signal, which is too small to take any of the cards' time."""
        network = self._network

        def arrive() -> None:
            if not (network.interference and network.interference.holds(sender.name, receiver.name, arrive)):
                receiver.do(action)

        network.loop.after(sum(network.machines[end.name].hardware.delay for end in (sender, receiver)) / 2, arrive)

    def _ask_admission(self, request: Request[Any]) -> None:
        def answer(answer: Answer[object]) -> None:
            self._in_hand = False
            if isinstance(answer, Failure) or not (self._respond and self._process.alive):
                self._listener.calls.pop(self, None)
            else:
                self.upload = request
            self._after_delay(self._listener.process, self._process, partial(proceed, answer))

        def proceed(answer: Answer[object]) -> None:
            respond = self._respond
            if respond and isinstance(answer, Failure):
                self.abandon()
                respond(answer)
            elif respond:
                self._transmit(self._process, self._listener.process, self._parts, reply=False)

        self._in_hand = True
        self._listener.admit(Request(request.message, request.context), answer)

    def abandon(self) -> None:
        """The request may still arrive, as it was when it was sent."""
        self._respond = self.upload = None
        self._parts[:] = _copied(self._parts)

    def refuse(self, why: str) -> None:
        delay = self._network.machines[self._process.name].hardware.delay
        self._network.loop.after(2 * delay, self._refused, why)

    def _refused(self, why: str) -> None:
        held, again = self._network.interference, partial(self._refused, why)
        if not (held and held.holds(self.address, self._process.name, again)):
            self._process.do(self._fail, why)

    def _fail(self, why: str) -> None:
        if respond := self._respond:
            self.abandon()
            respond(Failure.of(LinkError(f"{self.address} cannot be reached: {why}.")))

    def _transmit(self, sender: Process, receiver: Process, parts: list[memoryview], *, reply: bool) -> None:
        network = self._network
        if sender is receiver:
            network.loop.after(0.0, self._arrive, sender, receiver, parts, reply)
            return
        source, target = network.machines[sender.name], network.machines[receiver.name]
        size = len(parts[0]) + sum(map(len, parts[1:])) * (source if reply else target).hardware.inflation
        size *= source.outgoing is not target.outgoing
        passed = partial(
            self._passed, sender, receiver, parts, reply, (source.hardware.delay + target.hardware.delay) / 2
        )
        self._waiting = 2
        source.outgoing.carry(size, passed)
        target.incoming.carry(size, passed)

    def _passed(self, sender: Process, receiver: Process, parts: list[memoryview], reply: bool, delay: float) -> None:
        self._waiting -= 1
        if self._waiting:
            return
        network, loop = self._network, self._network.loop
        if not sender.alive:  # it died in mid-message
            self._break("the connection was closed")
            return
        interference = network.interference
        if interference and (fate := interference.fate(sender.name, receiver.name, self._message, reply=reply)):
            delay += fate.late
            for late in fate.duplicates:
                loop.after(delay + late, self._duplicate(parts), sender, receiver)
            if fate.lost:
                self._break("the connection was reset")
                return
        loop.after(delay, self._arrive, sender, receiver, parts, reply)

    def _break(self, why: str) -> None:
        self._listener.calls.pop(self, None)
        self._network.loop.after(BREAK_SECONDS, self._refused, why)

    def _duplicate(self, parts: list[memoryview]) -> Callable[[Process, Process], None]:
        """The same request on a twin of its connection, whose reply nobody reads."""
        twin = copy.copy(self)
        twin._server_codec, twin._parts, twin._respond = copy.copy(self._server_codec), _copied(parts), None
        return partial(twin._arrive, parts=twin._parts, reply=False)

    def _arrive(self, sender: Process, receiver: Process, parts: list[memoryview], reply: bool) -> None:
        network = self._network
        if network.interference and network.interference.holds(
            sender.name, receiver.name, partial(self._arrive, sender, receiver, parts, reply)
        ):
            return
        network.messages += 1
        network.trace.update(_TIME.pack(network.loop.now) + f"{sender.name} {receiver.name}".encode() + parts[0])
        receiver.do(self._read_reply if reply else self._read_request, parts)

    def _read_request(self, parts: list[memoryview]) -> None:
        try:
            request = self._server_codec.decode(_Reader(parts))
        except ProtocolError as error:
            self._answer(Failure.of(error))
            return
        self._parts, self._in_hand = [], True
        self._listener.meter.begin(request)
        # Half of what comes and goes, so that a push and a pull cost as much as a push with its reply.
        if size := sum([buffer.size for buffer in (*request.buffers, *request.into)]) / 2:
            wait = self._network.machines[self.address].serve(size)
            self._network.loop.after(wait, self._listener.process.do, self._handle, request)
        else:
            self._handle(request)

    def _handle(self, request: Request[Any]) -> None:
        self.upload = None
        self._listener.meter.end(request)
        self._listener.handle(request, self._answer)

    def _answer(self, answer: Answer[object]) -> None:
        self._in_hand = False
        self._listener.calls.pop(self, None)
        if self._respond:
            self._transmit(self._listener.process, self._process, self._server_codec.encode(answer), reply=True)

    def _read_reply(self, parts: list[memoryview]) -> None:
        if respond := self._respond:
            self._respond = None
            reply = self._client_codec.decode(_Reader(parts))
            if not isinstance(self._message, Probe):  # an idle connection would keep its buffer
                self._listener.idle.setdefault(self._process, []).append((self._client_codec, self._server_codec))
            respond(reply)


class _Reader:
    """A message's parts as a stream, with no copy on the way."""

    def __init__(self, parts: list[memoryview]) -> None:
        self._parts = parts[::-1]

    def readinto(self, target: memoryview, /) -> int:
        while self._parts:
            part = self._parts.pop()
            if len(part) > len(target):
                self._parts.append(part[len(target) :])
                part = part[: len(target)]
            if size := len(part):
                target[:size] = part
                return size
        return 0


def _copied(parts: list[memoryview]) -> list[memoryview]:
    return [memoryview(bytes(part)) for part in parts]
