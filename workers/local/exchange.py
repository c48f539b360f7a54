"""A worker's exchange in local mode: what it does between two steps, so that it never waits for the network.

The method is that of local SGD (Stich, "Local SGD Converges Fast and Communicates Little", 2018), with fragments
exchanged in turn while training goes on (Douillard et al., "Streaming DiLoCo with overlapping communication", 2025).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from heteps.errors import Fenced, Moved, NotFinite
from heteps.protocol.effects import Compute, Coroutine, Event, WaitFor
from heteps.protocol.messages.base import Range, Request
from heteps.protocol.messages.local import Changed, GetSequence, PushChange
from heteps.protocol.rounding import EXACT, Bits, load_kernels
from heteps.workers.exchange import MOST_NOT_FINITE, Update
from heteps.workers.leases import Batch
from heteps.workers.local.fragment import Fragment, Stage
from heteps.workers.local.lanes import Lanes
from heteps.workers.local.pacing import Pacing
from heteps.workers.local.progress import Progress
from heteps.workers.local.replica import Replica
from heteps.workers.local.steps import StepLog
from heteps.workers.meter import COMPUTE, EXCHANGE, INPUT, OTHER
from heteps.workers.worker import Worker

_POLL_SECONDS = 0.5
_LAST_BITS: Bits = 4  # at least, before a pull. That drops the rounding's error, which with 2 bits is large


class LocalExchange:
    """The traffic of one declared model between a replica and the shards. Lanes carry it, and have the deadlines.

    The replica must hold what the worker's weights buffer does when this starts, and after any pull into that buffer.
    """

    def __init__(self, worker: Worker, replica: Replica) -> None:
        self._worker, self._session, self._exchange, self._replica = worker, worker.session, worker.exchange, replica
        self._client, self._buffers = worker.session.client, worker.exchange.buffers
        self.progress = Progress()
        self.stopping = False  # whether the script has stopped the epoch, perhaps because its loss is NaN
        self._log, self._fragments = StepLog(), list[Fragment]()
        self._cut_from: tuple[int, list[Sequence[Range]]] = 0, []  # the origin and the extents of those fragments
        self._turn = 0  # the fragment that is read next
        self._cut = self._cut_at = 0  # the last cut that it has read all fragments for, and at which step
        self._not_finite = 0  # times in this epoch
        self._has_stepped = False  # in this epoch. Until then it takes no replies, since the script may be evaluating
        self._changed, self._spent = Event(), worker.session.meter.spent

    def start(self) -> Coroutine[None]:
        session, exchange = self._session, self._exchange
        yield Compute(load_kernels)
        links = self._worker.links
        self._pacing = Pacing(exchange.compression, links.round_seconds(self._buffers.layout.pushed_size), links.delay)
        self._lanes = lanes = Lanes(session, self._pacing, self._on_reply, self._on_change)
        lanes.model_bytes = self._buffers.layout.pushed_size
        self._worker.local, session.on_cut = self, lanes.wake
        yield from lanes.routes.follow(exchange.routes.model)
        self._make_fragments(0)
        lanes.resume()

    def close(self) -> None:
        self._lanes.close()
        self._worker.local = self._session.on_cut = self._session.statistics.pace = None

    @property
    def held(self) -> list[Range]:
        """The positions that this worker has trained, and that some shard lacks."""
        return self._log.positions()

    @property
    def disturbed(self) -> bool:
        """Whether `recover` has something to do."""
        return self._lanes.halted or self._lanes.incarnation != self._client.incarnation

    @property
    def fenced(self) -> bool:
        return self._lanes.fenced or self._lanes.incarnation != self._client.incarnation

    def begin_epoch(self, position: int = 0) -> None:
        self.progress, self.stopping, self._not_finite, self._has_stepped = Progress(position), False, 0, False

    def after_step(self, update: Update, batch: Batch | None = None) -> Coroutine[None]:
        """Count a step, merge the replies that have come, and read the fragments that are due."""
        session, meter, pacing = self._session, self._session.meter, self._pacing
        self._client.check()
        if self._is_flushed:  # so that a rollback knows that it undoes something
            session.statistics.pushes += 1
            self._lanes.incarnation = self._client.incarnation if batch is None else self._lanes.incarnation
        self._log.add(update, batch)
        self._has_stepped |= update.rate is not None
        self.progress.add(batch.size * update.counts if batch else update.step_examples or update.examples)
        is_timed = meter.has_pushed  # the first push restarts the meter, which then has only microseconds of its step
        meter.pushed(update.examples, 0.0)
        phase = meter.enter(EXCHANGE)
        # Outside an epoch nothing marks a step's start, so after a collective the meter takes it for something else.
        spent, phases = meter.spent, (INPUT, COMPUTE) if batch else (INPUT, COMPUTE, OTHER)
        seconds, self._spent = max(sum(spent[each] - self._spent[each] for each in phases), 0.0) * is_timed, spent
        pacing.note_step(seconds, update.examples)
        session.statistics.pace, self.progress.share = pacing.pace, session.fleet.share
        session.statistics.activity += 1
        if batch is None:  # a trainer mends faults before it takes a batch
            yield from self.recover()
        self._merge()
        due = pacing.due(seconds, session.fleet, len(self._fragments)) if self._has_stepped else 0
        self._exchange.rounds = pacing.bits != EXACT
        if session.fleet.cut > self._cut:  # all must be read at one step, so it first lets those in flight come back
            due = len(self._fragments) * all(each.stage is Stage.IDLE for each in self._fragments)
        self._read(0 if self._lanes.queue else due)
        meter.enter(phase)

    def flush(self, *, before_pull: bool = False) -> Coroutine[None]:
        """Wait until every shard has all of this worker's steps. Before a pull it needs no replies."""
        phase = self._session.meter.enter(EXCHANGE)
        if before_pull and any(each.read_at == self._log.count and each.bits < _LAST_BITS for each in self._fragments):
            self._add_empty_step()
        while not self._is_flushed:
            yield from self.recover()
            self._merge()
            self._read(len(self._fragments), reply=not before_pull)
            if not self._is_flushed:
                yield from self._wait()
        self._merge()
        self._session.meter.enter(phase)

    def pull(self) -> Coroutine[None]:
        """Flush, and go on from the true weights."""
        yield from self.flush(before_pull=True)
        yield from self._exchange.pull(frozen=False)
        self._replica.load()

    def recover(self) -> Coroutine[None]:
        """Mend what has halted the lanes: a fence, a new plan, or weights that are not finite."""
        lanes, session = self._lanes, self._session
        if not self.disturbed:
            return
        lanes.halted = True
        while lanes.carrying:
            yield from self._wait()
        if lanes.error:
            raise lanes.error
        if lanes.fenced and lanes.incarnation == self._client.incarnation:
            yield from self._exchange.rejoin()
        while True:
            yield from lanes.routes.refresh()
            origin, extents = self._shards()
            # A rollback that the script goes on from undoes only leased steps.
            is_undone = origin != self._cut_from[0] and bool(self.held)
            # Nobody would make steps with no lease again, so even a worker that the job has given up on keeps those.
            keeps_steps = origin == self._cut_from[0] and not (self.held or self._is_flushed)
            is_void = (lanes.incarnation < session.valid_from and not keeps_steps) or is_undone or not extents
            if is_void or lanes.not_finite:
                return (yield from self._start_over(keep_positions=self.stopping and not is_void))
            if (origin, extents) == self._cut_from:
                return lanes.resume()
            with suppress(Moved):
                try:
                    return (yield from self._follow_move())
                except Fenced:
                    yield from self._exchange.rejoin()

    @property
    def _is_flushed(self) -> bool:
        return all(each.pushed_at == self._log.count for each in self._fragments)

    def _wait(self) -> Coroutine[None]:
        self._client.check()
        yield WaitFor(self._changed, _POLL_SECONDS)

    def _merge(self) -> None:
        for fragment in self._fragments:
            if fragment.stage is Stage.REPLIED:
                self._copy(fragment.merge)
                fragment.stage = Stage.IDLE

    def _read(self, most: int, *, reply: bool = True) -> None:
        """Read the next fragments that are idle and have steps to push, and queue them."""
        fragments, fleet, log, reply = self._fragments, self._session.fleet, self._log, reply and self._has_stepped
        bits = self._pacing.bits if reply else max(self._pacing.bits, _LAST_BITS)
        in_turn = fragments[self._turn :] + fragments[: self._turn] if most else []
        chosen = [each for each in in_turn if each.stage is Stage.IDLE and each.read_at < log.count][:most]
        for fragment in chosen:
            self._copy(fragment.read)
            examples, step_examples, epoch, trained = log.since(fragment.read_at, metrics=not fragment.shard)
            fragment.push = push = PushChange(
                log.count, self._cut, fleet.share, fleet.workers, examples, step_examples, fragment.clock, bits, "none"
            )
            push.epoch, push.trained = epoch, trained
            if reply:
                push.reply = "exact" if bits == EXACT or fragment.lacks_base else "rounded"
            fragment.stage, fragment.read_at, fragment.bits = Stage.READ, log.count, bits
            self._turn = fragment.shard + 1
            self.progress.note_read(fragment.shard)
        if chosen:
            self._lanes.queue.extend(chosen)
            self._note_cut()
            self._lanes.wake()

    def _copy(self, copy: Callable[[], None]) -> None:
        started = self._client.now()
        copy()
        self._pacing.note_copy(self._client.now() - started)

    def _on_reply(self, fragment: Fragment, reply: Changed) -> None:
        push, session = fragment.push, self._session
        fragment.pushed_at, fragment.clock = push.sequence, reply.clock
        if push.reply != "none":
            fragment.lacks_base = not reply.replied
        self._log.forget(min(each.pushed_at for each in self._fragments))
        if push.step_examples or push.epoch is not None:
            self.progress.hear(fragment.shard, reply.clock if push.epoch is None else reply.counted)
        session.pushed, session.statistics.pushes = True, max(session.statistics.pushes, reply.pushes)
        if not fragment.shard:
            session.meter.note_staleness(reply.staleness)

    def _on_change(self) -> None:
        self._note_cut()
        self._changed.set()

    def _note_cut(self) -> None:
        """Take part in a cut if all fragments were last read at one step, and say so once the shards have them."""
        session, fragments = self._session, self._fragments
        if session.fleet.cut > self._cut and len({each.read_at for each in fragments}) <= 1:
            self._cut, self._cut_at = session.fleet.cut, fragments[0].read_at if fragments else 0
        if all(each.pushed_at >= self._cut_at for each in fragments):
            session.note_flushed(self._cut)

    def _shards(self) -> tuple[int, list[Sequence[Range]]]:
        return self._lanes.routes.origin, [shard.extents for shard in self._lanes.routes.shards]

    def _make_fragments(self, steps: int) -> None:
        """Cut the model as the plan does, where every shard has this worker's steps up to that one."""
        clocks = [each.clock for each in self._fragments] or [each[0] for each in self._exchange.clocks]
        self._cut_from = self._shards()
        self._fragments = [
            Fragment(shard, self._replica, self._buffers, extents, steps, min(clocks, default=0))
            for shard, extents in enumerate(self._cut_from[1])
        ]
        self._turn = self._session.position.rank * len(self._fragments) // self._session.position.world_size
        self._lanes.queue.clear()
        self._log.forget(steps)

    def _follow_move(self) -> Coroutine[None]:
        """The shards have moved at a cut. The steps after it are pushed again, and any that missed it."""
        routes, applied = self._lanes.routes, {}
        packed = [each for each in self._fragments if each.stage is Stage.PACKED]
        for shard in sorted({0, *(each.shard for each in packed)}):  # the new shards go on with the first one's counts
            applied[shard] = (yield from routes.send({0: Request(GetSequence(shard), routes.context(0))}))[0]
        self._merge()
        for fragment in packed:
            if fragment.read_at > applied[fragment.shard]:
                fragment.retract()
        self._make_fragments(max(applied[0], min(each.pushed_at for each in self._fragments)))
        self._add_empty_step()
        self._lanes.resume()

    def _add_empty_step(self) -> None:
        """Make every fragment due again, so that whatever the weights still differ by from the base is pushed."""
        self._log.add(Update(None, 0), None)

    def _start_over(self, *, keep_positions: bool) -> Coroutine[None]:
        """Drop the steps that are not pushed, and take the true weights. The job then trains their examples again.

        Every shard gets a push with no change, by which they agree again on this worker's last step.
        """
        lanes, log, spoiled = self._lanes, self._log, self._lanes.not_finite
        self._make_fragments(min(each.pushed_at for each in self._fragments) if keep_positions else log.count)
        self._add_empty_step()
        lanes.resume()
        yield from self._exchange.pull(frozen=False)
        self._replica.load()
        self.progress.restart()
        self._read(len(self._fragments), reply=False)
        if spoiled:  # last, so that a script which catches the error can go on
            self._note_not_finite(spoiled)

    def _note_not_finite(self, name: str) -> None:
        self._replica.mend()
        if self.stopping:
            return
        self._not_finite += 1
        self._session.statistics.not_finite += 1
        what = f"The steps of {self._client.who} have left NaN or infinity in {name}, so they were not pushed."
        if self._not_finite >= MOST_NOT_FINITE:
            raise NotFinite(
                f"{what} It has happened {MOST_NOT_FINITE} times. Check the data, or lower the learning rate."
            )
        self._client.say(f"{what} It goes on from the servers' weights.")
