"""The file of a ModelCheckpoint, which only the chief saves, and which every worker's script may load after `fit`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from heteps.errors import HetepsError, JobFailed
from heteps.workers import files
from heteps.workers.connection import Connection
from heteps.workers.keras import private


class CheckpointFile:
    """The last file that one ModelCheckpoint has saved. The chief uploads it, and workers that lack it fetch it.

    `number` tells it from the other callbacks of its `fit`.
    """

    def __init__(self, checkpoint: Any, connection: Connection, number: int) -> None:
        self._checkpoint, self._connection, self._session = checkpoint, connection, connection.session
        self._key = f"model {connection.worker.exchange.routes.model}, callback {number}"
        self._fields: files.Fields | None = None  # of the last file that this worker has saved
        self._is_new = False  # whether it has done so since its last upload

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note what the callback saves meanwhile."""

        def note(epoch: int, batch: int | None, logs: dict[str, Any]) -> None:
            numbers = {name: float(value) for name, value in logs.items() if isinstance(value, Real)}
            self._fields = ({} if batch is None else {"batch": batch + 1}) | numbers | {"epoch": epoch + 1}
            self._is_new = True

        with private.noting_saves(self._checkpoint, note):
            yield

    def upload(self) -> None:
        """Call it on the chief after each epoch, since the chief may be lost, or the server that has the file."""
        if self._fields is not None and not self._connection.alone and (path := self._path(self._fields)).is_file():
            with self._warning("hand the other workers"):
                new, self._is_new = self._is_new, False
                self._connection.run(files.upload(self._session, self._key, path, self._fields, replace=new))

    def download(self) -> None:
        if not self._connection.alone:
            late = self._connection.worker.exchange.replaying
            with self._warning("get the chief's"):
                self._connection.run(files.download(self._session, self._key, self._path, late=late))

    def _path(self, fields: files.Fields) -> Path:
        return Path(self._checkpoint.filepath.format(**fields))

    @contextmanager
    def _warning(self, what: str) -> Iterator[None]:
        """The script may never load the file, so its lack ends nothing."""
        try:
            yield
        except JobFailed:
            raise
        except (HetepsError, OSError, KeyError) as error:
            warnings.warn(
                f"heteps: {self._session.client.who} could not {what} {self._checkpoint.filepath}: {error} "
                "Where workers share no disk, load that file only under `if strategy.is_chief`.",
                stacklevel=1,
            )
