"""The processes of a local cluster, and the launcher's line to its coordinator."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from heteps import settings
from heteps.address import Address
from heteps.cluster import Cluster
from heteps.errors import HetepsError
from heteps.launch.display import Display
from heteps.launch.environment import environments
from heteps.launch.outcome import Failure
from heteps.launch.process import Process
from heteps.links.control import Control
from heteps.message import Header

LISTENING = "heteps server listening on "
_ANSWER_SECONDS = 5.0


class Fleet:
    """Leaving it kills whatever still runs. Its files have no names, so even a killed launcher leaves none."""

    def __init__(self, cluster: Cluster, timeout: float, display: Display) -> None:
        self.servers: list[Process] = []
        self.workers: list[Process] = []
        self.address: str | None = None  # once the first server listens
        self._cluster, self._display = cluster, display
        self._environments = environments(cluster, timeout)
        self._control: Control | None = None
        self._excused: set[Process] = set()
        self._open = ExitStack()
        self._report = self._file("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reap()
        self._open.close()

    def start_first(self) -> None:
        copy = self._file(self._cluster.to_yaml())  # the user's file may be a pipe, which can be read only once
        flags = [f"--cluster=/dev/fd/{copy}", f"--report=/dev/fd/{self._report}"]
        self._start_server(next(iter(self._cluster.server_members)), flags, [copy, self._report])

    def start_others(self, script: Sequence[str]) -> None:
        assert self.address
        self._control = Control("heteps run", Address.parse(self.address), _ANSWER_SECONDS)
        self._open.callback(self._control.close)
        for name in list(self._cluster.server_members)[1:]:
            self._start_server(name, [f"--join={self.address}"])
        for name in self._cluster.worker_members:
            self._environments[name][settings.ADDRESS] = self.address
            self.workers.append(self._start(name, script, self._display.say))

    def failures(self) -> dict[Process, Failure]:
        return {process: found for process in (*self.workers, *self.servers) if (found := process.failure)}

    def ask(self, header: Header) -> Header | None:
        """The first server's process is watched too, so its silence needs no error of its own."""
        with suppress(HetepsError):
            if self._control and not self.servers[0].ended and not self.servers[0].paused:
                return self._control.ask_once(header)
        return None

    def excuse(self, worker: Process) -> None:
        """Tell the coordinator not to wait for a worker that has ended, perhaps without ever joining."""
        if worker not in self._excused and self.ask({"op": "exited", "name": worker.name}) is not None:
            self._excused.add(worker)

    def last_status(self) -> Header | None:
        """What the first server wrote as it ended, unless it was killed."""
        with suppress(ValueError), open(self._report, "rb", closefd=False) as file:
            file.seek(0)
            status: Header = json.load(file)
            return status
        return None

    def reap(self) -> None:
        for processes in (self.workers, self.servers):
            while processes:
                processes.pop().reap()

    def _file(self, text: str) -> int:
        file = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(text.encode())
        file.seek(0)
        return file.fileno()

    def _start_server(self, name: str, flags: Sequence[str], files: Sequence[int] = ()) -> None:
        def on_output(line: str) -> None:
            if line.startswith(LISTENING):
                self.address = self.address or line.removeprefix(LISTENING)

        command = ["--server", f"--name={name}", "--listen=127.0.0.1:0", *flags]
        self.servers.append(self._start(name, command, on_output, files))

    def _start(
        self, name: str, command: Sequence[str], on_output: Callable[[str], None], files: Sequence[int] = ()
    ) -> Process:
        def on_error(line: str) -> None:
            self._display.warn(f"[{name}] {line}")

        return Process(name, command, self._environments[name], on_output, on_error, files)
