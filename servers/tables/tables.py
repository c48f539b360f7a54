"""One shard's rows of every table: reading, updating and evicting them, within the memory that the plan leaves."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heteps.config.units import show_bytes
from heteps.errors import Full, NotFinite, ProtocolError
from heteps.optimizers.kernels import Floats, all_finite
from heteps.optimizers.staleness import Step
from heteps.protocol.memory import Buffer
from heteps.protocol.messages.commands import ShardSpec, TableState
from heteps.protocol.messages.members import TableUsage
from heteps.protocol.messages.shards import Push, RowCounts
from heteps.servers.tables import index
from heteps.servers.tables.rows import Rows, Snapshot
from heteps.tables.chunks import RowChunk
from heteps.tables.keys import BUCKETS, Keys, Places, Ranges, buckets, count_of, mask_of, summed
from heteps.tables.spec import Table

_SWEEPS = 8  # for old rows, in the time of `max_age`
_HEADROOM = 16  # at its limit a table drops one such part, so that it need not search at every push
_CHUNK = 1 << 20
_NONE = np.zeros(0, np.int64)


class TablePartition:
    """The rows of one table that lie in one shard's buckets.

    What is evicted follows from keys and stamps, never from places, so a backup evicts the same rows.
    `stored` is the table as the model before has declared it: the rows have that form until `open`.
    """

    def __init__(self, table: Table, stored: Table, ranges: Ranges, state: TableState, iterations: int) -> None:
        self.table, self.stored = table, stored
        self.rows = Rows(stored.depth, table.width)
        self.time = state.time  # in reference batches, over all its life
        self._scalars = list(state.scalars or (table.rule.scalars(iterations) if table.rule else []))
        self._mask = mask_of(ranges)
        self._limit = table.max_rows and max(1, table.max_rows * count_of(ranges) // BUCKETS)
        self._slots = np.array([table.rule.initial(slot) for slot in table.slots if table.rule], np.float32)

    @property
    def nbytes(self) -> int:
        return self.rows.count * self.stored.row_bytes

    def state(self) -> TableState:
        return TableState(self.time, self.rows.count, [float(value) for value in self._scalars])

    def open(self) -> None:
        """Drop the rows of other shards, and give the rest the state that this model's optimizer needs."""
        if self.rows.mixed:
            keys, self.rows.mixed = self.rows.columns.keys, False
            chunks = (~self._mask[buckets(keys[at : at + _CHUNK])] for at in range(0, keys.size or 1, _CHUNK))
            self.rows.remove(np.concatenate(list(chunks)))
        if (self.stored.state, self.stored.slots) != (self.table.state, self.table.slots):
            self.rows.restate(self._slots.tolist())
        self.stored = self.table

    def check(self, keys: Keys) -> None:
        inside = not (self.table.size and keys.size) or 0 <= keys.min() <= keys.max() < self.table.size
        if not (inside and self._mask[buckets(keys)].all()):
            raise ProtocolError(f"A request has keys that are not in this shard of the table '{self.table.name}'.")

    def read(self, keys: Keys, into: Floats) -> None:
        """Read the weights of rows. A missing row gives its initial values, and is not created."""
        places = self.rows.find(keys)
        index.read_weights(self.rows.columns.values, places, into)
        if (missing := np.flatnonzero(places < 0)).size:
            into[missing] = self.table.initial.rows(keys[missing], self.table.width)

    def assign(self, keys: Keys, weights: Floats) -> None:
        values = np.empty((keys.size, self.table.depth, self.table.width), np.float32)
        values[:, 0], values[:, 1:] = weights, self._slots[:, None]
        self.rows.put(RowChunk(keys, np.full(keys.size, self.time, np.int32), values))

    def apply(self, step: Step, keys: Keys, places: Places, gradient: Floats) -> None:
        """Update rows by their gradients, creating the missing ones. `places` are what `rows.find` has just given."""
        assert self.table.rule
        rows, start, before = self.rows, self.rows.count, self.time
        rows.before_writing(places[places >= 0])
        rows.add(keys, places)
        self.time += step.size
        held = rows.columns
        held.values[start:, 0] = self.table.initial.rows(held.keys[start:], self.table.width)
        held.values[start:, 1:], held.stamps[places] = self._slots[:, None], int(self.time)
        self.table.rule.apply_rows(step, self._scalars, held.values, places, gradient)
        self._evict(before)

    def _evict(self, before: float) -> None:
        rows, age = self.rows, self.table.max_age
        if age and self.time // (period := max(1, age // _SWEEPS)) > before // period:
            rows.remove(rows.columns.stamps < int(self.time) - age)
        if self._limit and rows.count > self._limit:
            excess = rows.count - self._limit + self._limit // _HEADROOM
            keys, stamps, _ = rows.columns
            edge = np.partition(stamps, excess - 1)[excess - 1]
            doomed, tied = stamps < edge, np.flatnonzero(stamps == edge)
            doomed[tied[np.argsort(keys[tied])[: excess - np.count_nonzero(doomed)]]] = True
            rows.remove(doomed)


class AdmittedRows(NamedTuple):
    """One table's rows in a request, checked, with their places among the shard's rows."""

    keys: Keys
    values: Floats
    places: Places


class Tables:
    """A shard's partition of every table.

    A request lists tables, each with a count. Its keys lie end to end in one buffer, and its rows in the next.
    """

    def __init__(self, spec: ShardSpec) -> None:
        self.buckets, stored = spec.buckets, {table.id: table for table in spec.stored}
        self.parts: dict[str, TablePartition] = {}
        for table in spec.tables:
            state, iterations = spec.state.tables.get(table.id, TableState()), spec.clocks[table.optimizer].iterations
            self.parts[table.id] = TablePartition(table, stored.get(table.id, table), self.buckets, state, iterations)
        self._carried = list(stored)  # the tables that have rows already
        self.snapshots: dict[str, Snapshot] = {}
        self._room = math.inf
        self._round: defaultdict[str, list[tuple[Keys, Floats]]] = defaultdict(list)
        self._round_examples = self._round_bytes = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def usage(self) -> TableUsage:
        return TableUsage(count_of(self.buckets), self.nbytes, {name: p.rows.count for name, p in self.parts.items()})

    def take_over(self, others: Iterable["Tables"]) -> NDArray[np.bool_]:
        """Share the rows of the shard here that has most of this one's. Returns the buckets that are then missing."""
        own = mask_of(self.buckets)
        best = max(others, key=lambda other: int(np.count_nonzero(own & mask_of(other.buckets))), default=None)
        if best is None or not (own & mask_of(best.buckets)).any():
            return own
        for name in self._carried:
            self.parts[name].rows = best.parts[name].rows
            self.parts[name].rows.mixed = True
        return own & ~mask_of(best.buckets)

    def open(self, room: float) -> None:
        """Start to serve, within `room` bytes. A backup has no limit: it must take whatever its primary has."""
        self.release()
        self._room = room
        for part in self.parts.values():
            part.open()

    def snapshot(self) -> None:
        self.snapshots = {n: Snapshot(p.rows, partial(self._may_copy, p.table)) for n, p in self.parts.items()}

    def release(self) -> None:
        while self.snapshots:
            self.snapshots.popitem()[1].close()

    def look_up(self, listed: RowCounts, buffers: Sequence[Buffer]) -> None:
        for name, (keys, into) in self._cut(listed, buffers).items():
            self.parts[name].read(keys, into)

    def admit(
        self, listed: RowCounts, buffers: Sequence[Buffer], worker: str, push: Push | None = None
    ) -> dict[str, AdmittedRows]:
        """Check a request's rows, and make room for the new ones, so that nothing can fail once writing has begun."""
        admitted, more = {}, {}
        for name, (keys, values) in self._cut(listed, buffers).items():
            part, keys = self.parts[name], keys.copy()  # out of memory that the worker can write to
            if push and not (push.step_examples and part.table.optimizer == push.optimizer):
                raise ProtocolError(f"A push of {worker} is for a table that it does not train.")
            if not (push and push.scanned) and not all_finite(values.reshape(-1).view(np.uint32)):
                raise NotFinite(f"The rows that {worker} has sent hold NaN or infinity, and were refused.")
            part.check(keys)
            admitted[name] = AdmittedRows(keys, values, places := part.rows.find(keys))
            more[name] = int(np.count_nonzero(places < 0))
        needed = self.nbytes + self._round_bytes + sum(n * self.parts[name].table.row_bytes for name, n in more.items())
        if needed > self._room and any(more.values()):
            rows = sum(part.rows.count for part in self.parts.values())
            raise Full(f"Its {rows:,} rows take the {show_bytes(int(self._room))} that its `memory` leaves for them.")
        if needed + self._copied_bytes > self._room:  # training matters more than one checkpoint
            for snapshot in self.snapshots.values():
                snapshot.close()
        for name, count in more.items():
            self.parts[name].rows.reserve(count + sum(keys.size for keys, _ in self._round.get(name, ())))
        return admitted

    def apply(self, optimizer: int, step: Step, pushed: Mapping[str, AdmittedRows]) -> None:
        """Every table of the optimizer makes the step, with rows or none, so that all shards keep one time."""
        for name, part in self.parts.items():
            if part.table.optimizer == optimizer:
                keys, values, places = pushed.get(name) or (_NONE, np.zeros((0, part.table.width), np.float32), _NONE)
                part.apply(step, keys, places, values)

    def add_to_round(self, examples: int, pushed: Mapping[str, AdmittedRows]) -> None:
        self._round_examples += examples
        for name, (keys, values, places) in pushed.items():
            self._round[name].append((keys, values * np.float32(examples)))
            self._round_bytes += int(np.count_nonzero(places < 0)) * self.parts[name].table.row_bytes

    def close_round(self, step: Step) -> None:
        pushed = {}
        for name, parts in self._round.items():
            keys, sums = summed(parts)
            pushed[name] = AdmittedRows(keys, sums / np.float32(self._round_examples), self.parts[name].rows.find(keys))
        self._round.clear()
        self._round_examples = self._round_bytes = 0
        if step.size:
            self.apply(0, step, pushed)

    @property
    def _copied_bytes(self) -> int:
        return sum(snapshot.copied * self.parts[name].table.row_bytes for name, snapshot in self.snapshots.items())

    def _may_copy(self, table: Table, rows: int) -> bool:
        return self.nbytes + self._copied_bytes + rows * table.row_bytes <= self._room

    def part(self, name: str) -> TablePartition:
        if name not in self.parts:
            raise ProtocolError("A request is for a table that the servers do not have.")
        return self.parts[name]

    def _cut(self, listed: RowCounts, buffers: Sequence[Buffer]) -> dict[str, tuple[Keys, Floats]]:
        """Kernels check no bounds, so nothing reaches one unless every size is right."""
        counts = dict(listed)
        widths = {name: self.part(name).table.width for name in counts}
        sizes = [8 * sum(counts.values()), 4 * sum(count * widths[name] for name, count in counts.items())]
        if len(counts) != len(listed) or [buffer.size for buffer in buffers] != sizes:
            raise ProtocolError("A request does not have the sizes of its rows.")
        keys, values, cut = buffers[0].view(np.int64), buffers[1].view(np.float32), {}
        for name, count in counts.items():
            cut[name] = keys[:count], values[: count * widths[name]].reshape(count, widths[name])
            keys, values = keys[count:], values[count * widths[name] :]
        return cut
