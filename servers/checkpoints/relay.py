"""The files that the chief hands to workers which share no disk with it, as the leader keeps them."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from msgspec import msgpack

from heteps.errors import HetepsError, ProtocolError
from heteps.protocol.messages.base import ACK, Ack, Request
from heteps.protocol.messages.files import FileInfo, GetFile, PutFile, StatFile
from heteps.servers.checkpoints import disk

_MOST_FILES = 32


class FileRelay:
    """The latest file under each key. They lie in the job's `folder`, for a resume, or else in files with no name."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[FileInfo, IO[bytes]]] = {}  # oldest first
        self._incoming: tuple[str, FileInfo, IO[bytes]] | None = None

    def put(self, request: Request[PutFile], folder: Path | None) -> Ack:
        """Take the next chunk. A file takes the place of the last one only when it is whole."""
        key, info, offset = request.message.key, request.message.info, request.message.offset
        if len(request.buffers) != 1 or offset + request.buffers[0].size > info.size:
            raise ProtocolError("A chunk does not fit its file.")
        if self._info(key, folder) == info:  # the last chunk has come again
            return ACK
        try:
            if not offset and not (self._incoming and self._incoming[:2] == (key, info)):
                self._incoming = key, info, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            if not (self._incoming and self._incoming[:2] == (key, info) and offset <= self._incoming[2].tell()):
                raise HetepsError("The server does not have the start of that file.")
            if offset == (file := self._incoming[2]).tell():
                file.write(request.buffers[0].data)
            if file.tell() == info.size:
                self._keep(key, info, file, folder)
        except OSError as error:
            self._incoming = None
            raise HetepsError(f"The coordinator's server cannot keep it: {error.strerror}.") from None
        return ACK

    def stat(self, request: Request[StatFile], folder: Path | None) -> list[FileInfo]:
        info = self._info(request.message.key, folder)
        return [info] if info else []

    def get(self, request: Request[GetFile], folder: Path | None) -> Ack:
        wanted = request.message
        if self._info(wanted.key, folder) != wanted.info or len(request.into) != 1:
            raise HetepsError("The coordinator's server no longer has that file.")
        os.preadv(self._files[wanted.key][1].fileno(), [request.into[0].data], wanted.offset)
        return ACK

    def _keep(self, key: str, info: FileInfo, file: IO[bytes], folder: Path | None) -> None:
        """In a folder, the file's description follows its content, and the length of that ends it."""
        self._incoming = None
        if folder:
            described = msgpack.encode(info)
            file.write(described + len(described).to_bytes(4))
            file.seek(0)
            with disk.private(partial := folder / f"{disk.PARTIAL}file", "w") as copy:
                shutil.copyfileobj(file, copy)
            file = partial.replace(_path(folder, key)).open("rb")
        file.flush()
        self._remember(key, info, file)

    def _info(self, key: str, folder: Path | None) -> FileInfo | None:
        if key not in self._files and folder:
            try:
                file = _path(folder, key).open("rb")
                file.seek(-4, os.SEEK_END)
                file.seek(-4 - (length := int.from_bytes(file.read())), os.SEEK_END)
                self._remember(key, msgpack.decode(file.read(length), type=FileInfo), file)
            except (OSError, ValueError):  # there is none, or a power cut has damaged it
                return None
        return self._files[key][0] if key in self._files else None

    def _remember(self, key: str, info: FileInfo, file: IO[bytes]) -> None:
        self._files.pop(key, None)
        self._files = dict([*self._files.items(), (key, (info, file))][-_MOST_FILES:])


def _path(folder: Path, key: str) -> Path:
    return folder / f"file-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
