"""A folder of checkpoints in memory, which every simulated server can open. It outlives their processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.errors import ProtocolError
from heteps.protocol.layout import Variable
from heteps.protocol.memory import Buffer
from heteps.protocol.messages.raft import Entries
from heteps.servers.checkpoints.folder import FolderLocked
from heteps.tables.chunks import RowChunk
from heteps.tables.keys import Places
from heteps.tables.spec import Table
from heteps.testing.loop import Process


class Disk:
    """A stand-in for a checkpoints' `Folder`, which one server at a time holds."""

    def __init__(self) -> None:
        self.path = Path()
        self.last: _Checkpoint | None = None
        self.retained: dict[int, _Checkpoint] = {}
        self.written = 0
        self._holder: Process | None = None
        self._journal: Entries = {}

    def open(self, process: Process, path: Path) -> "Disk":
        if self._holder and self._holder.alive:
            raise FolderLocked(f"{self._holder.name} still keeps its checkpoints in {path}.")
        self._holder, self.path = process, path
        return self

    def close(self) -> None:
        self._holder = None

    def begin(
        self, variables: list[Variable], state: bytes, tables: Sequence[tuple[Table, int]], retain: int | None
    ) -> "_Checkpoint":
        self.written += 1
        return _Checkpoint(self, f"checkpoint-{self.written}", state, [_Table(*t) for t in tables], retain)

    def latest(self, model: int | None = None) -> "_Checkpoint | None":
        return self.last if model is None else self.retained.get(model)

    def append_journal(self, entries: Entries, *, afresh: bool = False) -> None:
        self._journal = dict(entries) if afresh else self._journal | entries

    def read_journal(self) -> Entries:
        return dict(self._journal)


@dataclass
class _Table:
    """The rows of one table in a checkpoint."""

    table: Table
    count: int
    chunks: list[RowChunk] = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.table.width

    def take(self, column: int, at: Places) -> NDArray[Any]:
        taken: NDArray[Any] = np.concatenate([chunk[column] for chunk in self.chunks])[at]
        return taken


@dataclass
class _Checkpoint:
    """A stand-in for a `PendingCheckpoint` and, once that is committed, for the `Checkpoint`."""

    disk: Disk
    name: str
    state: bytes
    tables: list[_Table]
    retain: int | None
    arrays: dict[int, bytearray] = field(default_factory=dict)

    def write(self, array: int, offset: int, data: Buffer) -> None:
        held = self.arrays.setdefault(array, bytearray())
        held += bytes(offset - len(held)) + data.tobytes()

    def write_rows(self, table: int, chunk: RowChunk) -> None:
        self.tables[table].chunks.append(RowChunk(chunk.keys.copy(), chunk.stamps.copy(), chunk.values.copy()))

    def read(self, array: int, offset: int, into: Buffer) -> None:
        if array not in self.arrays or offset + into.size > len(self.arrays[array]):
            raise ProtocolError(f"Array {array} of {self.name} has no {into.size} bytes at offset {offset}.")
        into.data[:] = self.arrays[array][offset : offset + into.size]

    def commit(self) -> None:
        self.disk.last = self
        if self.retain is not None:
            self.disk.retained[self.retain] = self

    def discard(self) -> None:
        """Nothing refers to a pending checkpoint but its writer."""
