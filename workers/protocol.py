"""What a worker says, and in what order. It holds no socket, thread or clock.

Each operation is a generator that yields what it wants sent and is given the replies: a header for the
coordinator, or a list of requests for shards, which go out at once.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from heteps.message import TRANSFER_BYTES, Buffer, Header, Request
from heteps.ranges import Range
from heteps.workers.buffers import Buffers

T = TypeVar("T")
Exchange = list[tuple[Header, Request]]  # each request with its shard's route
Steps = Generator[Header | Exchange, Any, T]

LEASE_SECONDS = 0.5  # of work: the coordinator stays off the path of each step, and little is redone after a fault


@dataclass
class Pass:
    """This worker's part in one pass over the data."""

    number: int
    seed: int
    covered: int = 0  # examples that the whole job has applied, as last heard
    settled: Header | None = None
    stop: bool = False  # set it to end the pass early for every worker
    _stop_sent: bool = False
    _sequence: int = 0
    _lease: Header = field(default_factory=dict)
    _leased_at: float = 0.0
    _next: int = 0


class Batch(NamedTuple):
    """Positions in a pass's permutation."""

    of: Pass
    start: int
    stop: int
    weight: int  # in examples
    full: bool  # it has this worker's batch size


class Protocol:
    def __init__(self, joined: Header) -> None:
        self.name: str = joined["name"]
        self.identity = {"name": self.name, "incarnation": joined["incarnation"]}
        self.is_chief: bool = joined["is_chief"]
        self.reference = 0
        self.staleness = 0.0  # of the last push. While it is 0, the reply held the true weights
        self._sender = {"worker": self.name, "incarnation": joined["incarnation"]}
        self._calls = 0
        self._pushes = 0
        self._plan = 0
        self._routes: list[Header] = []
        self._pulled_at: list[int] = []
        self._step_parts: list[tuple[list[int], list[Buffer], list[Buffer]]] = []
        self._lease_batches = 1
        self._buffers: Buffers

    def call(
        self, kind: str, terms: Header, offer: Header, duty: Callable[[Header], Steps[Header]] | None = None
    ) -> Steps[Header]:
        """A job-wide call. `terms` must be the same on all workers. The chief's `offer` and `duty` count."""
        number, self._calls = self._calls, self._calls + 1
        request = {"op": "call", "number": number, "kind": kind, "terms": terms, "offer": offer}
        reply: Header = yield {**request, "duty": duty is not None, **self.identity}
        self.is_chief = reply["is_chief"]
        if reply["result"] is None and duty:
            reply["result"] = yield from duty(reply["opening"])
            yield {"op": "finish", "number": number, "result": reply["result"], **self.identity}
        return reply

    def share(self, offer: Header) -> Steps[Header]:
        """Wait for every worker. Returns the chief's offer, with `stop` set if anyone's was."""
        opening = (yield from self.call("share", {}, offer))["opening"]
        return {**opening["offer"], "stop": opening["stop"]}

    def declare(
        self, buffers: Buffers, reference: int, same: Header, iterations: int = 0, slots: Iterable[int] = ()
    ) -> Steps[int]:
        """Put the chief's weights on the servers, pull them, and return the chief's `iterations`.

        `same` is whatever else must be equal on all workers.
        `slots` puts one row of optimizer state after another in the gradient buffer, and yields its number.
        """
        self._buffers, self.reference = buffers, reference

        def upload(opening: Header) -> Steps[Header]:
            self._follow(opening)
            yield from self.assign()
            for row in slots:
                yield from self._transfer("assign", row)
            return {}

        terms = {"variables": [v.to_wire() for v in buffers.layout.variables], "reference": reference, **same}
        reply = yield from self.call("declare", terms, {"iterations": iterations}, upload)
        self._follow(reply["opening"])
        if reply["plan"] != self._plan:  # a latecomer going over old ground: those shards are gone
            self._routes = []
        yield from self.pull()
        return int(reply["opening"]["offer"]["iterations"])

    def pull(self) -> Steps[None]:
        """The true weights, into the buffer. The next push counts its staleness from here."""
        self._pulled_at = yield from self._transfer("pull", 0)
        self.staleness = 0.0

    def peek(self, row: int) -> Steps[bool]:
        """One row of what is pushed, with no effect on staleness. Returns whether the shards are still there.

        Row 0 is the true weights. A row of optimizer state lands in the gradient buffer.
        """
        return bool((yield from self._transfer("pull", row, frozen=False)))

    def assign(self) -> Steps[None]:
        yield from self._transfer("assign", 0)

    def synchronize(self, *, changed: bool, stop: bool = False) -> Steps[bool]:
        """Give everyone the chief's weights, if a script has `changed` its buffer. Returns whether anyone stops."""

        def upload(opening: Header) -> Steps[Header]:
            if changed:
                yield from self.assign()
            return {"changed": changed}

        reply = yield from self.call("share", {}, {"stop": stop}, upload)
        if changed or reply["result"]["changed"]:
            yield from self.pull()
        return bool(reply["opening"]["stop"])

    def open_pass(self, terms: Header, seed: int) -> Steps[Pass]:
        opening = (yield from self.call("pass", terms, {"seed": seed}))["opening"]
        return Pass(opening["pass"], opening["offer"]["seed"])

    def next_batch(self, current: Pass, now: Callable[[], float]) -> Steps[Batch | None]:
        """The next batch of this worker's lease, or of a new one. None once the pass has settled."""
        lease = current._lease
        if not lease or current._next >= lease["range"][1] or current.stop != current._stop_sent:
            if lease:
                batches = math.ceil((current._next - lease["range"][0]) / lease["batch"])
                self._lease_batches = math.ceil(LEASE_SECONDS * batches / max(now() - current._leased_at, 1e-6))
            current._sequence, current._stop_sent = current._sequence + 1, current.stop
            lease = yield {
                "op": "lease",
                "pass": current.number,
                "sequence": current._sequence,
                "batches": self._lease_batches,
                "stop": current.stop,
                **self.identity,
            }
            if "settled" in lease:
                current.settled = lease["settled"]
                return None
            current._lease, current._next, current._leased_at = lease, lease["range"][0], now()
        start = current._next
        current._next = min(start + lease["batch"], lease["range"][1])
        # Alone at the reference batch, a short last batch takes a full step, as it does in Keras.
        size = current._next - start
        return Batch(current, start, current._next, self.reference if lease["lone"] else size, size == lease["batch"])

    def push(self, rate: float, covers: Batch | int, metrics: bytes = b"") -> Steps[None]:
        """Push the gradient buffer, for a batch or for so many examples outside any pass.

        The weights buffer then holds the weights to compute the next gradient on.
        """
        if isinstance(covers, Batch):
            ranges: list[Range] = [(covers.start, covers.stop)]
            what = {"pass": covers.of.number, "ranges": ranges, "examples": covers.stop - covers.start}
            what["weight"] = covers.weight
        else:
            self._pushes += 1
            what = {"sequence": self._pushes, "examples": covers, "weight": covers}
        common = {"op": "push", "plan": self._plan, "optimizer": 0, "rate": rate, **what, **self._sender}
        exchange = []
        for shard, (sections, gradients, weights) in enumerate(self._step_parts):
            header = {**common, "shard": shard, "sections": sections, "pulled_at": self._pulled_at[shard]}
            if metrics and shard == 0:
                header["metrics"] = metrics
            exchange.append((self._routes[shard], Request(header, gradients, weights)))
        replies = yield exchange
        self._pulled_at = [reply["clock"] for reply in replies]
        self.staleness = max(reply["staleness"] for reply in replies)
        if isinstance(covers, Batch):
            covers.of.covered = replies[0]["covered"]

    def _follow(self, opening: Header) -> None:
        self._plan, self._routes = opening["plan"], opening["shards"]
        buffers = self._buffers
        pushed = [index for index, section in enumerate(buffers.layout.sections) if section.rule.pushed]
        self._step_parts = []
        for route in self._routes:
            cuts = [slice(*route["pieces"][index]) for index in pushed]
            self._step_parts.append(
                (
                    pushed,
                    [buffers.gradient_bytes[cut] for cut in cuts],
                    [buffers.weight_bytes[cut] for cut in cuts],
                )
            )

    def _transfer(self, operation: str, row: int, *, frozen: bool = True) -> Steps[list[int]]:
        """Move one row of every shard in bounded pieces. Returns each shard's clock at its first piece."""
        clocks: dict[int, int] = {}
        for requests in zip_longest(
            *(self._pieces(operation, row, shard, frozen) for shard in range(len(self._routes)))
        ):
            shards = [shard for shard, request in enumerate(requests) if request]
            replies = yield [(self._routes[shard], requests[shard]) for shard in shards]
            for shard, reply in zip(shards, replies, strict=True):
                clocks.setdefault(shard, reply["clocks"][0])
        return [clocks[shard] for shard in sorted(clocks)]

    def _pieces(self, operation: str, row: int, shard: int, frozen: bool) -> Iterator[Request]:
        memory = self._buffers.gradient_bytes if row else self._buffers.weight_bytes
        common = {"op": operation, "plan": self._plan, "shard": shard, **self._sender}
        for index, (start, stop) in enumerate(self._routes[shard]["pieces"]):
            rule = self._buffers.layout.sections[index].rule
            if row <= len(rule.slots) and (frozen or rule.pushed):
                for at in range(start, stop, TRANSFER_BYTES):
                    header = {**common, "windows": [(index, row, at - start)]}
                    part = [memory[at : min(at + TRANSFER_BYTES, stop)]]
                    yield Request(header, part) if operation == "assign" else Request(header, into=part)
