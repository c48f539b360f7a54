"""A shard: one extent of every section of a model, and the clocks and applied sets that go with them."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from heteps import optimizers
from heteps.errors import NotFinite, ProtocolError, Stale
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.outer import Outer, local_step
from heteps.optimizers.plain import AddDelta
from heteps.optimizers.rule import Optimizer
from heteps.optimizers.staleness import Step
from heteps.protocol.memory import TRANSFER_BYTES, Buffer, allocate
from heteps.protocol.messages import shards
from heteps.protocol.messages.base import ACK, Ack, Request
from heteps.protocol.messages.commands import AppliedState, EpochReport, ShardSpec, ShardState
from heteps.protocol.messages.local import Changed, GetSequence, PushChange, old_shard_key
from heteps.protocol.messages.members import Tally
from heteps.protocol.messages.shards import Offset, Push, Pushed
from heteps.servers.shard.changes import Changes
from heteps.servers.shard.dedupe import AppliedSet
from heteps.servers.shard.sync_round import SyncRound, Windows
from heteps.servers.stores.base import CPU, Device, Store
from heteps.servers.tables.tables import Tables
from heteps.tables.chunks import read_chunk
from heteps.tables.spec import MOST_STEP_BYTES

_NO_STEP = Step(rate=0.0, size=0.0, staleness=0.0, lag=0.0)


class Shard:
    """A part of a model's weights and optimizer state, as a deterministic state machine.

    The same requests in the same order give the same shard, which is how a backup keeps up. A refused request leaves
    it unchanged. Kernels check no bounds, so nothing reaches one unless every size is right.
    """

    def __init__(self, spec: ShardSpec, device: Device = CPU) -> None:
        state, self.number = copy.deepcopy(spec.state), spec.shard
        self._clocks = state.clocks or copy.deepcopy(spec.clocks)
        self._applied = [AppliedSet(each) for each in state.applied or [AppliedState()] * len(self._clocks)]
        self._sequences, self.pushes, self.tallies = state.sequences, state.pushes, state.tallies
        self._metrics = {epoch: np.frombuffer(sums, "<f8") for epoch, sums in state.metrics}
        self.stores: list[Store] = []  # one for each section
        self._trained: list[list[int]] = [[] for _ in self._clocks]  # each optimizer's sections
        self._deltas: list[int] = []  # the pushed sections that no optimizer trains
        for section, (rule_spec, (start, stop), optimizer) in enumerate(spec.sections):
            rule = optimizers.from_spec(rule_spec)
            scalars = state.scalars[section] if state.scalars else rule.scalars(spec.clocks[optimizer].iterations)
            self.stores.append(device.store(rule, start, stop - start, scalars))
            if rule.pushed:
                (self._trained[optimizer] if isinstance(rule, Optimizer) else self._deltas).append(section)
        self._round, self.changes = SyncRound(), Changes(self.stores)
        self.tables = Tables(spec)

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores) + self.tables.nbytes

    @cached_property
    def step_bytes(self) -> int:
        """The most that a push can have: a gradient, adjustments, rows and the reply."""
        rows = MOST_STEP_BYTES + TRANSFER_BYTES if self.tables.parts else 0
        return 3 * sum(store.size for store in self.stores if store.rule.pushed) + rows

    @property
    def progress(self) -> tuple[int, int]:
        """The current epoch, and how many of its examples are applied."""
        return self._applied[0].epoch, self._applied[0].examples

    @property
    def in_round(self) -> bool:
        return self._round.key is not None

    def state(self) -> ShardState:
        """All but the bytes. It is whole only outside a round of sync mode."""
        return ShardState(
            clocks=copy.deepcopy(self._clocks),
            applied=[applied.state() for applied in self._applied],
            sequences=dict(self._sequences),
            pushes=self.pushes,
            tallies=dict(self.tallies),
            metrics=[(epoch, sums.tobytes()) for epoch, sums in self._metrics.items()],
            scalars=[[float(value) for value in store.scalars] for store in self.stores],
            tables={name: part.state() for name, part in self.tables.parts.items()},
        )

    def settle(self, epoch: int) -> EpochReport:
        """Report what is applied of an epoch. A round that has lost a worker is first applied as it is."""
        self._close_round()
        applied, metrics = self._applied[0], self._metrics.get(epoch)
        state = applied.state() if applied.epoch == epoch else AppliedState()
        return EpochReport(self.number, state, None if metrics is None else metrics.tobytes())

    def pull(self, request: Request[shards.Pull]) -> shards.Clocks:
        for window, target in self._windows(request.message.offsets, request.into):
            window.read(target)
            if request.message.as_base:
                self.changes.remember(request.context, window, target)
        return [clock.examples for clock in self._clocks]

    def assign(self, request: Request[shards.Assign]) -> shards.Clocks:
        if self._is_new(request):
            for window, source in self._windows(request.message.offsets, request.buffers):
                window.write(source)
                if isinstance(window.store.rule, Outer) and not window.array:  # its momentum was of other weights
                    for array in range(1, window.store.arrays):
                        window._replace(array=array).write(np.zeros_like(source))
            self._sequences[f"assign {request.context.instance_id}"] = request.message.sequence
        return [clock.examples for clock in self._clocks]

    def assign_rows(self, request: Request[shards.AssignRows]) -> Ack:
        if self._is_new(request):
            for name, rows in self.tables.admit(request.message.rows, request.buffers, request.context.name).items():
                self.tables.parts[name].assign(rows.keys, rows.values)
            self._sequences[f"assign {request.context.instance_id}"] = request.message.sequence
        return ACK

    def look_up_rows(self, request: Request[shards.LookUpRows]) -> Ack:
        self.tables.look_up(request.message.rows, [*request.buffers, *request.into])
        return ACK

    def scan_rows(self, request: Request[shards.ScanRows]) -> shards.Scanned:
        return read_chunk(self.tables.part(request.message.cursor.table).rows, request.message.cursor, request.into)

    def push(self, request: Request[Push]) -> Pushed:
        """Apply a push once. One that makes no step still covers its examples, and may carry deltas and adjustments."""
        push, sender, buffers, into, _ = request
        buffers, of_rows = (buffers[:-2], buffers[-2:]) if push.rows else (buffers, ())
        sections = self._checked_sections(push, sender.name, buffers, into)
        clock, applied = self._clocks[push.optimizer], self._applied[push.optimizer]
        adjustments = (
            self._windows(push.adjustments, added) if (added := buffers[len(sections) :]) or push.adjustments else []
        )
        step, epoch = _NO_STEP, push.epoch
        last = self._sequences.get(sender.instance_id, -1)
        repeated = push.sequence <= last if epoch is None else applied.has(epoch, push)
        if repeated:
            for section, reply in zip(sections, into, strict=False):
                self.stores[section].read(0, 0, reply)
            return Pushed(clock.examples, 0.0, applied.counted, self.pushes)
        pulled_at = min(push.pulled_at, clock.examples)  # a shard from a checkpoint may be behind the worker
        if epoch is not None and push.step_examples and not push.round and clock.too_stale(pulled_at):
            raise Stale(f"A push of {sender.name} is far staler than the others, and was refused.")
        for buffer in added if push.scanned else buffers:
            if not all_finite(buffer.view(np.uint32)):
                raise NotFinite(f"A push of {sender.name} holds NaN or infinity, and was refused.")
        rows = self.tables.admit(push.rows, of_rows, sender.name, push) if push.rows else {}
        if epoch is None:
            self._sequences[sender.instance_id] = push.sequence
            applied.redeem(push)
        else:
            self._add_metrics(epoch, [push.metrics], sender.name)
            applied.add(epoch, push)
        if push.round and epoch is not None:
            if self._round.key != (epoch, *push.round):  # the round before lost a worker
                self._close_round()
            self._round.add((epoch, *push.round), push, zip(sections, buffers, strict=False), adjustments)
            if push.step_examples:
                self.tables.add_to_round(push.examples, rows)
            if self._round.complete:
                self._close_round()
        else:
            # About 1 + lag workers see the same violation of a constraint before the first one's adjustment arrives.
            _adjust(adjustments, 1 / (1 + clock.lag))
            if push.step_examples:
                step = clock.advance(push.step_examples, pulled_at, push.rate)
                self.tables.apply(push.optimizer, step, rows)
            if push.deltas and push.steps > 1:
                self._forget(push.steps - 1)
            step = step if push.ahead else step._replace(ahead=False)
            for section, gradient, reply in zip(sections, buffers, into, strict=False):
                self.stores[section].apply(step, gradient, reply)
        self._count(sender.name, push.examples, step.staleness)
        return Pushed(clock.examples, step.staleness, applied.counted, self.pushes, step.ahead and step.lag > 0)

    def push_change(self, request: Request[PushChange]) -> Changed:
        """Apply a change of local mode once. None is too stale."""
        push, sender, clock, applied = request.message, request.context, self._clocks[0], self._applied[0]
        self.changes.check(request)
        step, replied = _NO_STEP, False
        if push.sequence > self._sequences.get(sender.instance_id, 0):
            changes = self.changes.unpack(request)
            if push.epoch is not None:
                self._add_metrics(
                    push.epoch, [p.metrics for p in applied.untallied(push.epoch, push.trained)], sender.name
                )
                applied.add_change(push.epoch, push.trained)
            self._sequences[sender.instance_id] = push.sequence
            step = local_step(clock, push.step_examples, push.pulled_at, push.share, push.workers)
            replied = self.changes.apply(request, changes, step)
            self._count(sender.name, push.examples, step.staleness)
        for reply in () if replied else request.into:
            reply[:] = 0
        counted = applied.counted if applied.epoch == push.epoch else 0
        return Changed(clock.examples, step.staleness, counted, self.pushes, replied)

    def sequence(self, request: Request[GetSequence]) -> int:
        """The number of a worker's last change that one of the shards had before they moved.

        An entry that is left from an earlier move does no harm: every change since then has a greater number.
        """
        worker = request.context.instance_id
        return max(self._sequences.get(key, 0) for key in (worker, old_shard_key(worker, request.message.old_shard)))

    def _is_new(self, request: Request[shards.Assign | shards.AssignRows]) -> bool:
        """A late duplicate of an assignment must not undo the pushes that have followed it."""
        return request.message.sequence > self._sequences.get(f"assign {request.context.instance_id}", -1)

    def _windows(self, offsets: Sequence[Offset], buffers: Sequence[Buffer]) -> Windows:
        if len(offsets) != len(buffers):
            raise ProtocolError(f"A request has {len(buffers)} buffers for {len(offsets)} places.")
        windows = []
        for (section, array, byte), buffer in zip(offsets, buffers, strict=True):
            if section >= len(self.stores):
                raise ProtocolError("A request names a section that the model does not have.")
            windows.append((self.stores[section].window(array, byte, buffer.size), buffer))
        return windows

    def _checked_sections(
        self, push: Push, worker: str, buffers: Sequence[Buffer], into: Sequence[Buffer]
    ) -> list[int]:
        """The sections that a push has gradients for."""
        if bool(push.ranges) != (push.epoch is not None) or (push.round and not push.ranges):
            raise ProtocolError("A push is malformed: its epoch, ranges and round do not go together.")
        if push.optimizer >= len(self._clocks):
            raise ProtocolError(f"A push of {worker} is for an optimizer that the model does not have.")
        sections = self._trained[push.optimizer] if push.step_examples else []
        if push.deltas and self._deltas:
            sections = sorted(sections + self._deltas)
        if len(push.metrics) % 8 or (push.round and sections and not push.examples):
            raise ProtocolError("A push is malformed: its metrics or examples are impossible.")
        for (section, array, byte), values in zip(push.adjustments, buffers[len(sections) :], strict=False):
            if section not in self._trained[push.optimizer] or array or byte % 4 or values.size % 4:
                raise ProtocolError(f"A push of {worker} adjusts something other than trained weights.")
        sizes = [self.stores[section].size for section in sections]
        if [b.size for b in buffers[: len(sizes)]] != sizes or [b.size for b in into] != ([] if push.round else sizes):
            raise ProtocolError(f"A push of {worker} does not have the sizes of this shard.")
        return sections

    def _forget(self, steps: int) -> None:
        """Drop as much of each moving average as so many steps do. Its rule does that for one."""
        for store in (self.stores[section] for section in self._deltas):
            if isinstance(store.rule, AddDelta) and 0 < store.rule.forget <= 1:
                store.read(0, 0, values := allocate(store.size))
                store.add(0, values, (1 - store.rule.forget) ** steps - 1)

    def _count(self, worker: str, examples: int, staleness: float) -> None:
        self.pushes += 1
        if examples:
            total, pushes, summed, most = self.tallies.get(worker) or Tally()
            self.tallies[worker] = Tally(total + examples, pushes + 1, summed + staleness, max(most, staleness))

    def _close_round(self) -> None:
        _adjust(self._round.adjustments, 1.0)
        means, clock, step = self._round.close(), self._clocks[0], _NO_STEP
        if means.keys() - set(self._deltas):
            step = clock.advance(clock.reference, clock.examples, self._round.rate)
        self.tables.close_round(step)
        for section, mean in means.items():
            self.stores[section].apply(step, mean, reply=mean)

    def _add_metrics(self, epoch: int, parts: Sequence[bytes], worker: str) -> None:
        """Add all the parts to the epoch's sums, or refuse them all."""
        total = self._metrics.get(epoch)
        for metrics in filter(None, parts):
            if len(metrics) % 8 or (total is not None and total.nbytes != len(metrics)):
                raise ProtocolError(
                    f"The metrics of {worker} differ from those of the other workers. "
                    "Compile the model with the same metrics on every worker."
                )
            delta = np.frombuffer(metrics, "<f8")
            total = delta if total is None else total + delta
        if total is not None:
            self._metrics = {epoch: total}


def _adjust(adjustments: Windows, fraction: float) -> None:
    for window, values in adjustments:
        window.store.add(window.offset, values, fraction)
