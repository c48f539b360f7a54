"""Copying files to a host and back. Several chunks are on their way at once, so that a distant host is not slow."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import Any

from heteps.errors import HetepsError
from heteps.launch.remote import Cancelled
from heteps.launch.ssh.connection import Connection
from heteps.launch.ssh.frames import CHUNK_BYTES
from heteps.launch.ssh.workspace import RemoteFile

_WINDOW = 16


def send(connection: Connection, files: Mapping[str, Path], interrupted: Callable[[], object] = bool) -> None:
    """Copy each file to its path in the host's folder."""

    def calls() -> Iterator[Future[Any]]:
        for name, path in files.items():
            try:
                with path.open("rb") as file:
                    state = os.fstat(file.fileno())
                    for offset in range(0, state.st_size or 1, CHUNK_BYTES):
                        if interrupted():
                            raise Cancelled
                        yield connection.submit(
                            "write", name, offset, state.st_mode & 0o777, data=file.read(CHUNK_BYTES)
                        )
            except OSError as error:
                raise HetepsError(f"cannot be sent {path}: {error.strerror}.") from None

    deque(_results(calls()), maxlen=0)


def fetch(
    connection: Connection, source: str, files: Iterable[RemoteFile], target: Path, interrupted: Callable[[], object]
) -> None:
    """Copy files from `source` in the host's folder to the same paths under `target`, which is the launcher's own."""
    files = list(files)
    for file in files:
        if PurePosixPath(file.path).is_absolute() or ".." in PurePosixPath(file.path).parts:
            raise HetepsError(f"{connection.host} has named a file outside its folder, {file.path!r}.")
    places = [(file, range(0, file.size, CHUNK_BYTES)) for file in files]
    chunks = _results(
        connection.submit("read", str(PurePosixPath(source, file.path)), at) for file, each in places for at in each
    )
    for file, offsets in places:
        (path := target / file.path).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:
            os.fchmod(copy.fileno(), file.mode & 0o777)
            for _ in offsets:
                if interrupted():
                    raise Cancelled
                copy.write(next(chunks))
            copy.flush()
            os.fsync(copy.fileno())


def _results(calls: Iterable[Future[Any]]) -> Iterator[Any]:
    started = deque[Future[Any]]()
    for call in calls:
        started.append(call)
        if len(started) >= _WINDOW:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
