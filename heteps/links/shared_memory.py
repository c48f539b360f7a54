"""The shared-memory link: a worker hands its buffers to a server on the same machine.

The segment is an anonymous file, passed over a local socket. Receiving it proves that the memory is the
same, and it vanishes with the last process that holds it, however that process ends.
"""

import fcntl
import mmap
import os
import socket
import sys
import weakref

import numpy as np

from heteps.message import Buffer

AVAILABLE = sys.platform == "linux" and hasattr(os, "memfd_create")
_MAPPED = b"\1"


class Segment:
    """Memory that servers can map. It stays mapped for as long as any view of `bytes` lives."""

    def __init__(self, size: int) -> None:
        if not AVAILABLE:
            raise OSError("shared memory needs Linux")
        self._file = os.memfd_create("heteps", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self._file)
        os.posix_fallocate(self._file, 0, size)  # fail here, and not with SIGBUS in mid-step
        fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = _map(self._file)

    def offer(self, name: str, timeout: float) -> socket.socket:
        """A connection to the server that listens as `name`, once it has mapped this segment."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect("\0" + name)
            socket.send_fds(connection, [_MAPPED], [self._file])
            if connection.recv(1) != _MAPPED:
                raise ConnectionError("the server did not map the memory")
        except OSError:
            connection.close()
            raise
        return connection


def listen(name: str) -> socket.socket:
    """A socket in the abstract namespace, which leaves no file behind."""
    return socket.create_server("\0" + name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def accept(connection: socket.socket) -> Buffer:
    """Map the segment that a worker offers."""
    _, files, _, _ = socket.recv_fds(connection, 1, 1)
    try:
        if not files or not fcntl.fcntl(files[0], fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ConnectionError("no sealed memory was offered")
        shared = _map(files[0])
    finally:
        for file in files:
            os.close(file)
    connection.sendall(_MAPPED)
    return shared


def _map(file: int) -> Buffer:
    return np.frombuffer(mmap.mmap(file, 0), np.uint8)
