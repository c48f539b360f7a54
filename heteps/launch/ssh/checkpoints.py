"""`--checkpoint-dir` over ssh: the folder is on the launcher's machine, and the coordinator writes to its own host."""

import math
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from heteps.errors import HetepsError
from heteps.launch.remote import Cancelled, MachineLost
from heteps.launch.ssh import transfer
from heteps.launch.ssh.hosts import Host
from heteps.launch.ssh.workspace import CHECKPOINTS, Stored
from heteps.servers.checkpoints import disk, series
from heteps.servers.checkpoints.folder import Folder


class CheckpointMirror:
    """The user's folder, locked for this job, to which each checkpoint is copied as it appears on a host.

    A copy is checked, and then added as the newest, so nothing in the folder is overwritten.
    """

    def __init__(self, path: Path, hosts: Sequence[Host]) -> None:
        self._folder, self._hosts = Folder(path), hosts
        self._lock = threading.RLock()
        self._seen: set[tuple[Host, str, int]] = set()
        self._newest = -math.inf  # when the last one that was fetched had been written
        self._holder: Host | None = None  # of the last first server

    def close(self) -> None:
        self._folder.close()

    def send(self, host: Host, interrupted: Callable[[], object]) -> None:
        """Give the host of a first server what to resume from, unless it has had the last one, and still has that."""
        with self._lock:
            with suppress(HetepsError):  # then the last that has arrived must do
                self.fetch(interrupted)
            if host is self._holder and _stored(host):
                return
            if host is not self._holder:  # otherwise its journal lets the job go on
                host.connection.call("clear_checkpoints")
            root = self._folder.path
            paths = [path for path in root.iterdir() if series.is_for_resuming(path) and not series.is_numbered(path)]
            if checkpoint := self._folder.latest():
                paths.append(root / checkpoint.name)
                checkpoint.close()
            files = (file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))
            places = {f"{CHECKPOINTS}/{file.relative_to(root)}": file for file in files}
            try:
                transfer.send(host.connection, places, interrupted)
            except Cancelled:
                host.connection.call("clear_checkpoints")  # a part would pass for a new checkpoint, and be fetched
                raise
            self._seen |= {(host, each.name, each.modified) for each in _stored(host)}
            self._holder = host

    def fetch(self, interrupted: Callable[[], object] = bool) -> None:
        """Copy what is new on any host. Of several checkpoints only the newest is, since the link may be slow."""
        with self._lock:
            new = []
            for host in (host for host in self._hosts if host.is_up):
                with suppress(MachineLost):
                    stored, now = _stored(host), time.monotonic()
                    new += [(now - e.age, host, e) for e in stored if (host, e.name, e.modified) not in self._seen]
            for written, host, each in sorted(new, key=lambda item: -item[0]):
                is_numbered = series.is_numbered(Path(each.name))
                with suppress(MachineLost):
                    if written > self._newest or not is_numbered:
                        self._copy(host, each, interrupted)
                        self._newest = written if is_numbered else self._newest
                    self._seen.add((host, each.name, each.modified))

    def _copy(self, host: Host, stored: Stored, interrupted: Callable[[], object]) -> None:
        root = self._folder.path
        if not series.is_for_resuming(path := root / stored.name) or path.parent != root:
            raise HetepsError(f"{host.name} has named {stored.name!r} as a checkpoint.")
        partial = root / f"{disk.PARTIAL}copy"
        try:
            partial.mkdir(0o700)
            transfer.fetch(
                host.connection, f"{CHECKPOINTS}/{stored.name}", stored.files, partial / path.name, interrupted
            )
            if (copy := partial / path.name).is_dir():
                series.only(copy).close()
            if series.is_numbered(path):
                series.add(root, copy, path.name)
            else:
                shutil.rmtree(path, ignore_errors=True)
                copy.replace(path)
        except OSError as error:
            raise HetepsError(f"{stored.name} cannot be copied to {root}: {error.strerror}.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _stored(host: Host) -> list[Stored]:
    return msgspec.convert(host.connection.call("stored"), list[Stored])
