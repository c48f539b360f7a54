"""Private files, and writes that are whole and that last."""

import os
from io import FileIO
from pathlib import Path

PARTIAL = ".heteps-partial-"  # starts the name of whatever is half written or half removed


def private(path: Path, mode: str) -> FileIO:
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def write_all(file: FileIO, data: bytes | memoryview) -> None:
    """A disk that fills up takes part of a write, and raises only at the next."""
    rest = memoryview(data)
    while len(rest):
        rest = rest[file.write(rest) :]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
