"""The processes of a local cluster, and the launcher's line to its coordinator."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from heteps import settings
from heteps.address import LOOPBACK, Address
from heteps.coordinator.policy import Policy
from heteps.errors import HetepsError
from heteps.launch.display import Display
from heteps.launch.environment import environments
from heteps.launch.outcome import Failure
from heteps.launch.process import Process
from heteps.links.control import Control
from heteps.message import Header

LISTENING = "heteps server listening on "
_UNTIL_STOPPED = 1e9


class Fleet:
    """Leaving it kills whatever still runs. Its files have no names, so even a killed launcher leaves none."""

    def __init__(self, policy: Policy, script: Sequence[str], display: Display) -> None:
        self.servers: dict[str, Process] = {}
        self.workers: dict[str, Process] = {}
        self.addresses: dict[str, str] = {}  # of the servers that have listened. A restart takes the same
        self._policy, self._script, self._display = policy, script, display
        self._environments = environments(policy.cluster, policy.deadlines.timeout)
        self._control: Control | None = None
        self._open = ExitStack()
        self._reports: dict[str, int] = {}
        # The user's cluster file may be a pipe, which can be read only once.
        self._cluster_file = self._file(policy.cluster.to_yaml())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for processes in (self.workers, self.servers):
            while processes:
                processes.popitem()[1].reap()
        self._open.close()

    @property
    def processes(self) -> list[Process]:
        return [*self.workers.values(), *self.servers.values()]

    def start_others(self) -> None:
        """Once the first server listens."""
        cluster = self._policy.cluster
        self._control = Control(
            "heteps run", map(Address.parse, self.addresses.values()), self._policy.deadlines.timeout
        )
        self._open.callback(self._control.close)
        for name in list(cluster.server_members)[1:]:
            self.start_server(name, first=False)
        for name in cluster.worker_members:
            self.start_worker(name)

    def start_server(self, name: str, *, first: bool) -> None:
        def on_output(line: str) -> None:
            if line.startswith(LISTENING):
                self.addresses[name] = line.removeprefix(LISTENING)

        policy = self._policy
        report = self._reports[name] = self._reports.get(name) or self._file("")
        flags = {"name": name, "listen": self.addresses.get(name, f"{LOOPBACK}:0"), "report": f"/dev/fd/{report}"}
        flags["linger"] = str(_UNTIL_STOPPED)
        if not first:
            flags["join"] = ",".join(address for address in self._known() if address != flags["listen"])
        else:
            flags["cluster"] = f"/dev/fd/{self._cluster_file}"
            flags |= {"copies": str(policy.copies), "silence": str(policy.deadlines.silence)}
            if policy.folder:
                flags |= {"checkpoint-dir": policy.folder, "checkpoint-every": str(policy.every)}
        command = ["--server", *(f"--{flag}={value}" for flag, value in flags.items())]
        self.servers[name] = self._start(name, command, on_output, [self._cluster_file, report])

    def start_worker(self, name: str) -> None:
        self._environments[name][settings.ADDRESS] = ",".join(self._known())
        self.workers[name] = self._start(name, self._script, self._display.say)

    def forget(self, process: Process) -> None:
        (self.servers if process.name in self.servers else self.workers).pop(process.name).reap()

    def failures(self) -> dict[Process, Failure]:
        return {process: found for process in self.processes if (found := process.failure)}

    def ask(self, header: Header) -> Header | None:
        """The servers' processes are watched too, so their silence needs no error of its own."""
        with suppress(HetepsError):
            if self._control:
                return self._control.attempt(header)
        return None

    def last_status(self) -> Header | None:
        """What the coordinator's server wrote when the job ended, unless it was killed first."""
        for report in self._reports.values():
            with suppress(ValueError), open(report, "rb", closefd=False) as file:
                file.seek(0)
                status: Header = json.load(file)
                if status["state"] in ("finished", "failed"):
                    return status
        return None

    def _known(self) -> list[str]:
        """Servers that were started by hand may be the only ones left."""
        return list(dict.fromkeys([*list(self.addresses.values()), *(self._control.known() if self._control else ())]))

    def _file(self, text: str) -> int:
        file = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(text.encode())
        file.seek(0)
        return file.fileno()

    def _start(
        self, name: str, command: Sequence[str], on_output: Callable[[str], None], files: Sequence[int] = ()
    ) -> Process:
        def on_error(line: str) -> None:
            self._display.warn(f"[{name}] {line}")

        return Process(name, command, self._environments[name], on_output, on_error, files)
