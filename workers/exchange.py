"""A worker's pushes, pulls and assignments: what it sends to its shards and gets back."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, zip_longest
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from heteps.errors import Fenced, Moved, NotFinite, Stale
from heteps.optimizers.kernels import Floats, all_finite
from heteps.optimizers.rule import Optimizer
from heteps.protocol.effects import Coroutine
from heteps.protocol.memory import TRANSFER_BYTES, Buffer
from heteps.protocol.messages.base import Message, Range, Request
from heteps.protocol.messages.shards import Assign, Clocks, Offset, Pull, Push, Pushed
from heteps.tables.keys import Keys
from heteps.tables.spec import Table
from heteps.workers.buffers import Buffers
from heteps.workers.leases import Batch
from heteps.workers.meter import EXCHANGE
from heteps.workers.routes import InFlight, KeyPartition, Routes
from heteps.workers.session import Session

T = TypeVar("T")
PushedRows = Sequence[tuple[Table, Keys, Floats]]

MOST_NOT_FINITE = 3  # gradients in a row


class Covered(NamedTuple):
    """What a push stands for under gradient accumulation, where that is more than one batch. See `Push`."""

    ranges: Sequence[Range] = ()
    counted: int = 0
    steps: int = 1
    carried: int = 0
    redeemed: int = 0


class Update(NamedTuple):
    """What a push holds, beside the gradient buffer."""

    rate: float | None  # None makes no step of the optimizer
    examples: int
    step_examples: int | None = None  # how many the step stands for, where that is not `examples`
    optimizer: int = 0
    deltas: bool = True  # whether the sections that no optimizer trains are sent
    counts: bool = True  # towards `optimizer.iterations`
    ahead: bool = True  # False asks for the true weights in the reply
    metrics: bytes = b""
    adjustments: Sequence[tuple[int, Buffer]] = ()  # to add to trained variables, by position
    rows: PushedRows = ()  # gradients, with each key of a table once
    covered: Covered | None = None
    scanned: bool = False  # whether `stage` and `check_rows` have seen the gradients as they are sent


class PushTicket(NamedTuple):
    """A push that is on its way. Until `Exchange.wait` has returned, its reply may arrive in the worker's buffers."""

    update: Update
    batch: Batch | None
    sequence: int
    sent: InFlight[Pushed] | None  # None for one that is dropped


class Stager(Protocol):
    """The weights that a gradient is computed on, and the place where it goes: an exchange, or a replica."""

    buffers: Buffers

    def stage(self, positions: tuple[int, ...], gradients: Sequence[Floats]) -> None: ...


class _Parts(NamedTuple):
    """The buffers of one kind of push to one shard, which change only with the plan."""

    gradients: list[Buffer]
    weights: list[Buffer]
    trained: list[int]  # the positions among those of the sections that an optimizer trains


class Exchange:
    """A worker's traffic in the dense weights of one model, between its buffers and the shards."""

    def __init__(self, session: Session) -> None:
        self.session, self._client = session, session.client
        self.routes = Routes(session)
        self.compression: str | None = None  # as the user has set it. With a codec for gradients, replies come as bf16
        self.rounds = False  # whether changes of local mode are rounded, so that the shards need to know what is pulled
        self.exact = True  # whether the last reply held the true weights
        self.replaying = False  # the job has passed this part of the script, so pushes with no lease are dropped
        self.redrawn = False  # and so they are for a batch that another worker has drawn before
        self.superseded = False  # the job has started an epoch after the one that this worker has just left
        self.sequences = count(1)  # of this worker's writes
        self.reference = 1
        self.clocks: list[Clocks] = []  # of each shard, when this worker's weights were sent
        self._not_finite: Counter[int] = Counter()  # by optimizer, since its last push
        self._plan = 0  # that `clocks` and `_parts` are for
        self._parts: dict[tuple[int | None, bool], list[_Parts]] = {}
        self.buffers: Buffers

    def use(self, buffers: Buffers, reference: int) -> None:
        """Turn to a model that is about to be declared."""
        self.buffers, self.reference, self.clocks, self._plan, self.superseded = buffers, reference, [], 0, False

    def pull(self, *, frozen: bool = True) -> Coroutine[None]:
        """Read the true weights into the buffer. The next push counts its staleness from here."""
        self.clocks = (yield from self.read(lambda: self._transfer(0, frozen=frozen))) or []
        self.exact = True

    def peek(self, array: int) -> Coroutine[bool]:
        """Read one array of what is pushed, with no effect on staleness. Returns whether it has.

        Array 0 is the true weights. An array of optimizer state lands in the gradient buffer.
        Nothing is read if the shards are gone, or while the worker catches up.
        """
        return not self.superseded and bool((yield from self.read(lambda: self._transfer(array, frozen=False))))

    def assign(self, array: int) -> Coroutine[None]:
        """Write one array to the shards, as the chief's task."""
        return self.write(lambda: self._transfer(array, assign=True))

    def stage(self, positions: tuple[int, ...], gradients: Sequence[Floats]) -> None:
        """Put the gradients of these variables in the buffer. All are checked here before any part is sent."""
        self.session.meter.enter(EXCHANGE)
        if (spoilt := self.buffers.stage(positions, gradients)) is not None:
            raise self.not_finite_in(spoilt)

    def check_rows(self, rows: PushedRows) -> None:
        for table, _, gradient in rows:
            if not all_finite(gradient.reshape(-1).view(np.uint32)):
                raise self.not_finite_in(table.name)

    def skip_non_finite(self, error: NotFinite, optimizer: int = 0) -> None:
        """Go on after a gradient that was not finite, unless it keeps happening."""
        self._not_finite[optimizer] += 1
        if self._not_finite[optimizer] >= MOST_NOT_FINITE:
            raise NotFinite(f"{error} It has happened {MOST_NOT_FINITE} times in a row.")
        self._client.say(str(error))

    def note_finite(self, update: Update) -> None:
        if update.rate is not None:
            self._not_finite.pop(update.optimizer, None)

    def push(self, update: Update, batch: Batch | None = None) -> Coroutine[PushTicket]:
        """Start to push the gradient buffer, for a leased batch or for none.

        Wait for the ticket before touching the buffers, pushing again, or asking for the next lease.
        """
        self._client.check()  # pushes pass the coordinator by, so only the heartbeat hears of the job's end
        self.note_finite(update)
        if batch is None and (self.replaying or self.redrawn):
            return PushTicket(update, batch, 0, None)
        sequence = next(self.sequences)
        return PushTicket(update, batch, sequence, (yield from self._start(update, batch, sequence)))

    def wait(self, ticket: PushTicket) -> Coroutine[None]:
        """Finish a push. The weights buffer then holds the weights to compute the next gradient on.

        A batch's push is dropped if its lease has been taken back, or if it is far too stale. It is then leased again.
        """
        update, batch, sequence, sent = ticket
        while sent:
            try:
                return self._accept(update, batch, (yield from self.routes.finish(sent)))
            except Moved:
                pass
            except (Fenced, Stale):
                yield from self.rejoin()
            sent = yield from self._start(update, batch, sequence)

    def apply(self, update: Update, batch: Batch | None = None) -> Coroutine[None]:
        """Push, and wait."""
        yield from self.wait((yield from self.push(update, batch)))

    def read(self, attempt: Callable[[], Coroutine[T]]) -> Coroutine[T | None]:
        """Repeat a read until one plan has lasted through it. None means that the model's shards are gone."""
        while self._follow_plan():
            try:
                return (yield from attempt())
            except Moved:
                pass
            except Fenced:
                yield from self.rejoin()
        return None

    def write(self, attempt: Callable[[], Coroutine[object]]) -> Coroutine[None]:
        """Repeat a write of the chief's likewise. A fenced worker gives up, since it may be chief no longer."""
        while self._follow_plan():
            with suppress(Moved):
                yield from attempt()
                return

    def rejoin(self) -> Coroutine[None]:
        yield from self.session.join()
        yield from self.routes.refresh()

    def not_finite_in(self, name: str) -> NotFinite:
        self.session.statistics.not_finite += 1
        return NotFinite(
            f"The gradient of {name} on {self._client.who} holds NaN or infinity, "
            "so nothing of it was applied. Check the data, or lower the learning rate."
        )

    @property
    def _compresses(self) -> bool:
        return self.compression not in (None, "none")

    def _follow_plan(self) -> bool:
        """Adapt to the current plan. Returns whether it has shards for this worker."""
        if self._plan != self.routes.plan:
            oldest = [min(clocks) for clocks in zip(*self.clocks, strict=True)]
            self._plan, self._parts = self.routes.plan, {}
            self.clocks = [list(oldest) for _ in self.routes.shards]
        return bool(self.routes.shards)

    def _start(self, update: Update, batch: Batch | None, sequence: int) -> Coroutine[InFlight[Pushed] | None]:
        if not self._follow_plan() or (batch and batch.epoch.incarnation != self._client.incarnation):
            return None
        rate, examples, step_examples, optimizer, deltas, counts, ahead, metrics, adjustments, rows, covered, _ = update
        step_examples = self.reference if batch and batch.lone else step_examples or examples
        if rate is None:
            step_examples = 0
        keys = KeyPartition(self.routes, [row[:2] for row in rows], self.buffers.for_rows) if rows else None
        requests = {}
        for shard, (buffers, into, trained) in enumerate(self._parts_of(optimizer if step_examples else None, deltas)):
            push = Push(
                sequence, optimizer, rate or 0.0, examples, step_examples, self.clocks[shard][optimizer], ahead, deltas
            )
            if batch:
                push.epoch, push.ranges, push.round = batch.epoch.number, [(batch.start, batch.stop)], batch.round
                push.counted, push.metrics, push.inexact = batch.size * counts, metrics, batch.inexact
                into = [] if batch.round else into  # the weights of a round are pulled once it is applied
            if covered:
                push.ranges, push.counted, push.steps, push.carried, push.redeemed = covered
            if adjustments:
                push.adjustments, values = self._cut_adjustments(adjustments, shard)
                buffers = buffers + values
            if keys:
                push.rows, buffers = keys.listed(shard), buffers + keys.buffers(shard, [row[2] for row in rows])
            codecs = {}
            if self.compression and self._compresses:
                # Deltas, adjustments and rows stay exact, and so does a reply of the true weights.
                codecs = dict.fromkeys(trained, self.compression)
                codecs |= {len(buffers) + number: "bf16" for number in trained if into and ahead}
            else:
                push.scanned = update.scanned
            requests[shard] = Request(push, self.routes.context(shard), buffers, into, codecs)
        return (yield from self.routes.start(requests))

    def _accept(self, update: Update, batch: Batch | None, replies: dict[int, Pushed]) -> None:
        self.session.pushed, self.session.statistics.pushes = True, replies[0].pushes
        staleness = 0.0
        if update.rate is not None:
            for shard, reply in replies.items():
                self.clocks[shard][update.optimizer], staleness = reply.clock, max(staleness, reply.staleness)
            self.exact = not (self._compresses or any(reply.ahead for reply in replies.values()))
        if batch:
            batch.epoch.counted = min(reply.counted for reply in replies.values())
            batch.epoch.seen = 0 if update.rate is None else batch.epoch.counted
        self.session.meter.pushed(update.examples, staleness)

    def _parts_of(self, optimizer: int | None, deltas: bool) -> list[_Parts]:
        """For each shard, its extents of the sections that a push of that optimizer, or of none, has."""
        if (optimizer, deltas) not in self._parts:
            buffers, parts = self.buffers, self._parts.setdefault((optimizer, deltas), [])
            sections: list[int] = []
            trained: list[int] = []
            for index, section in enumerate(buffers.layout.sections):
                if not isinstance(section.rule, Optimizer):
                    if deltas and section.rule.pushed:
                        sections.append(index)
                elif section.optimizer == optimizer:
                    trained.append(len(sections))
                    sections.append(index)
            for shard in self.routes.shards:
                cuts = [slice(*shard.extents[index]) for index in sections]
                gradients = [buffers.gradient_bytes[cut] for cut in cuts]
                parts.append(_Parts(gradients, [buffers.weight_bytes[cut] for cut in cuts], trained))
        return self._parts[optimizer, deltas]

    def _cut_adjustments(
        self, adjustments: Sequence[tuple[int, Buffer]], shard: int
    ) -> tuple[list[Offset], list[Buffer]]:
        layout, offsets, values = self.buffers.layout, [], []
        for index, adjustment in adjustments:
            section, offset = layout.section_of[index], layout.offsets[index]
            start, stop = self.routes.shards[shard].extents[section]
            first, last = max(start, offset), min(stop, offset + adjustment.size)
            if first < last:
                offsets.append(Offset(section, 0, first - start))
                values.append(adjustment[first - offset : last - offset])
        return offsets, values

    def _transfer(self, array: int, *, assign: bool = False, frozen: bool = True) -> Coroutine[list[Clocks]]:
        """Move one array of every shard in bounded chunks. Returns each shard's clocks at its first chunk."""
        clocks: dict[int, Clocks] = {}
        for requests in zip_longest(*(self._chunks(n, array, assign, frozen) for n in range(len(self.routes.shards)))):
            replies = yield from self.routes.send({shard: each for shard, each in enumerate(requests) if each})
            clocks = replies | clocks
        return [clocks[shard] for shard in sorted(clocks)]

    def _chunks(self, shard: int, array: int, assign: bool, frozen: bool) -> Iterator[Request[Message[Clocks]]]:
        """A shard with nothing to move gets one empty request, for its clocks."""
        memory = self.buffers.gradient_bytes if array else self.buffers.weight_bytes
        extents = zip(self.buffers.layout.sections, self.routes.shards[shard].extents, strict=True)
        context = self.routes.context(shard)
        chunks = [
            ([Offset(index, array, at - start)], [memory[at : min(at + TRANSFER_BYTES, stop)]])
            for index, (section, (start, stop)) in enumerate(extents)
            if array <= len(section.rule.slots) and (frozen or section.rule.pushed)
            for at in range(start, stop, TRANSFER_BYTES)
        ]
        for offsets, buffers in chunks or [([], [])]:
            if assign:
                yield Request(Assign(next(self.sequences), offsets), context, buffers)
            else:
                yield Request(Pull(offsets, self.rounds), context, into=buffers)
