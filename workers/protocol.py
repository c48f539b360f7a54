"""What a worker says, and in what order. It holds no socket, thread or clock.

Each operation is a generator that yields what it wants sent and is given the replies: a header for the
coordinator, or a list of requests for shards, which go out at once.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from heteps.message import TRANSFER_BYTES, Buffer, Header, Request
from heteps.optimizers.rule import Optimizer
from heteps.workers.buffers import Buffers
from heteps.workers.passes import LEASE_SECONDS, Batch, Pass

T = TypeVar("T")
Exchange = list[tuple[Header, Request]]  # each request with its shard's route
Steps = Generator[Header | Exchange, Any, T]
_Parts = tuple[list[int], list[tuple[list[Buffer], list[Buffer]]]]


class Update(NamedTuple):
    """What a push holds, beside the gradient buffer."""

    rate: float | None  # None makes no step of the optimizer
    examples: int
    weight: int | None = None  # in examples, where that is not `examples`
    optimizer: int = 0
    deltas: bool = True  # whether the sections that no optimizer trains are sent
    counts: bool = True  # towards `optimizer.iterations`
    ahead: bool = True  # False asks for the true weights in the reply
    metrics: bytes = b""
    corrections: Sequence[tuple[int, Buffer]] = ()  # to add to trained variables, by position


class Protocol:
    def __init__(self, joined: Header) -> None:
        self.name: str = joined["name"]
        self.identity = {"name": self.name, "incarnation": joined["incarnation"]}
        self.is_chief: bool = joined["is_chief"]
        self.reference = 0
        self.staleness = 0.0  # of the last push. While it is 0, the reply held the true weights
        self._sender = {"worker": self.name, "incarnation": joined["incarnation"]}
        self.calls = 0
        self.clocks: list[list[int]] = []  # of each shard and optimizer, when this worker's weights were sent
        self._pushes = 0
        self._plan = 0
        self._routes: list[Header] = []
        self._parts: dict[tuple[int | None, bool], _Parts] = {}
        self._step_seconds = LEASE_SECONDS
        self.buffers: Buffers

    def call(
        self, kind: str, terms: Header, offer: Header, duty: Callable[[Header], Steps[Header]] | None = None
    ) -> Steps[Header]:
        """A job-wide call. `terms` must be the same on all workers. The chief's `offer` and `duty` count."""
        number, self.calls = self.calls, self.calls + 1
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
        self, buffers: Buffers, reference: int, same: Header, offer: Header | None = None, slots: Iterable[int] = ()
    ) -> Steps[Header]:
        """Put the chief's weights on the servers, pull them, and return how the call opened.

        `same` is whatever else must be equal on all workers. `offer` may have each optimizer's `iterations`.
        `slots` puts one row of optimizer state after another in the gradient buffer, and yields its number.
        """
        self.buffers, self.reference, self._step_seconds = buffers, reference, LEASE_SECONDS

        def upload(opening: Header) -> Steps[Header]:
            self._follow(opening)
            yield from self.assign()
            for row in slots:
                yield from self._transfer("assign", row)
            return {}

        terms = {"variables": [v.to_wire() for v in buffers.layout.variables], "reference": reference, **same}
        reply = yield from self.call("declare", terms, {"iterations": [0], **(offer or {})}, upload)
        self._follow(reply["opening"])
        if reply["plan"] != self._plan:  # a latecomer going over old ground: those shards are gone
            self._routes = []
        yield from self.pull()
        opening: Header = reply["opening"]
        return opening

    def pull(self, *, frozen: bool = True) -> Steps[None]:
        """The true weights, into the buffer. The next push counts its staleness from here."""
        self.clocks = yield from self._transfer("pull", 0, frozen=frozen)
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

    def open_pass(self, terms: Header, seed: int, order: int | None = None) -> Steps[Pass]:
        """`order` is a fingerprint of the data, which is compared between workers."""
        opening = (yield from self.call("pass", terms, {"seed": seed, "order": order}))["opening"]
        return Pass(opening["pass"], opening["offer"]["seed"], opening["same_order"], self._step_seconds)

    def next_batch(self, current: Pass, now: Callable[[], float]) -> Steps[Batch | None]:
        """The next batch of this worker's lease, or of a new one. None once the pass has settled."""
        if request := current.request(now()):
            lease = yield request | self.identity
            self._step_seconds = current.step_seconds
            if "settled" in lease:
                current.settled = lease["settled"]
                return None
            current.accept(lease)
            if lease.get("pull"):
                yield from self.pull(frozen=False)
        return current.batch(now())

    def draw(self, stream: int, sequence: int) -> Steps[int]:
        """The number of this worker's next batch in a custom loop."""
        reply = yield {"op": "draw", "stream": stream, "sequence": sequence, **self.identity}
        return int(reply["batch"])

    def push(self, update: Update, batch: Batch | None = None) -> Steps[None]:
        """Push the gradient buffer, for a batch or outside any pass.

        The weights buffer then holds the weights to compute the next gradient on.
        """
        if not self._routes:
            return
        common = self._push_header(update, batch)
        sections, parts = self._parts_of(update)
        exchange = []
        for shard, (gradients, weights) in enumerate(parts):
            header = {**common, "shard": shard, "sections": sections, "pulled_at": self.clocks[shard][update.optimizer]}
            if update.metrics and shard == 0:
                header["metrics"] = update.metrics
            if update.corrections:
                header["corrections"], values = self._cut_corrections(update, shard)
                gradients = gradients + values
            exchange.append((self._routes[shard], Request(header, gradients, () if "round" in header else weights)))
        replies = yield exchange
        if update.rate is not None:
            for clocks, reply in zip(self.clocks, replies, strict=True):
                clocks[update.optimizer] = reply["clock"]
            self.staleness = max(reply["staleness"] for reply in replies)
        if batch:
            batch.of.counted = min(reply["counted"] for reply in replies)
            batch.of.seen = 0 if update.rate is None else batch.of.counted

    def _push_header(self, update: Update, batch: Batch | None) -> Header:
        weight = self.reference if batch and batch.lone else update.weight or update.examples
        header = {
            "op": "push",
            "plan": self._plan,
            "optimizer": update.optimizer,
            "rate": update.rate or 0.0,
            "examples": update.examples,
            "weight": 0 if update.rate is None else weight,
            "ahead": update.ahead,
            **self._sender,
        }
        if batch is None:
            self._pushes += 1
            return header | {"sequence": self._pushes}
        header |= {"pass": batch.of.number, "ranges": [(batch.start, batch.stop)]}
        header["counted"] = batch.stop - batch.start if update.counts else 0
        return header | {"round": batch.round} if batch.round else header

    def _parts_of(self, update: Update) -> _Parts:
        """The sections of such a push, and each shard's part of their gradients and weights."""
        key = (None if update.rate is None else update.optimizer, update.deltas)
        if key not in self._parts:
            buffers = self.buffers
            sections = [
                index
                for index, section in enumerate(buffers.layout.sections)
                if (
                    section.optimizer == key[0]
                    if isinstance(section.rule, Optimizer)
                    else section.rule.pushed and key[1]
                )
            ]
            cuts = [[slice(*route["pieces"][index]) for index in sections] for route in self._routes]
            parts = [([buffers.gradient_bytes[c] for c in cut], [buffers.weight_bytes[c] for c in cut]) for cut in cuts]
            self._parts[key] = sections, parts
        return self._parts[key]

    def _cut_corrections(self, update: Update, shard: int) -> tuple[list[tuple[int, int, int]], list[Buffer]]:
        layout, windows, values = self.buffers.layout, [], []
        for index, correction in update.corrections:
            section, offset = layout.section_of[index], layout.offsets[index]
            start, stop = self._routes[shard]["pieces"][section]
            first, last = max(start, offset), min(stop, offset + correction.size)
            if first < last:
                windows.append((section, 0, first - start))
                values.append(correction[first - offset : last - offset])
        return windows, values

    def _follow(self, opening: Header) -> None:
        self._plan, self._routes, self._parts = opening["plan"], opening["shards"], {}

    def _transfer(self, operation: str, row: int, *, frozen: bool = True) -> Steps[list[list[int]]]:
        """Move one row of every shard in bounded pieces. Returns each shard's clocks at its first piece."""
        clocks: dict[int, list[int]] = {}
        for requests in zip_longest(
            *(self._pieces(operation, row, shard, frozen) for shard in range(len(self._routes)))
        ):
            shards = [shard for shard, request in enumerate(requests) if request]
            replies = yield [(self._routes[shard], requests[shard]) for shard in shards]
            for shard, reply in zip(shards, replies, strict=True):
                clocks.setdefault(shard, reply["clocks"])
        return [clocks[shard] for shard in sorted(clocks)]

    def _pieces(self, operation: str, row: int, shard: int, frozen: bool) -> Iterator[Request]:
        memory = self.buffers.gradient_bytes if row else self.buffers.weight_bytes
        common = {"op": operation, "plan": self._plan, "shard": shard, **self._sender}
        pieces = self._routes[shard]["pieces"]
        sections = self.buffers.layout.sections
        moved = [i for i, s in enumerate(sections) if row <= len(s.rule.slots) and (frozen or s.rule.pushed)]
        if all(pieces[index][0] == pieces[index][1] for index in moved):
            yield Request({**common, "windows": []})  # for its clocks
        for index in moved:
            start, stop = pieces[index]
            for at in range(start, stop, TRANSFER_BYTES):
                header = {**common, "windows": [(index, row, at - start)]}
                part = [memory[at : min(at + TRANSFER_BYTES, stop)]]
                yield Request(header, part) if operation == "assign" else Request(header, into=part)
