"""The interface between the supervisor and the place where a job's processes run: this machine, or a Ray cluster."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from heteps.launch.failures import ProcessFailure

Write = Callable[[str], None]


class ProcessSpec(NamedTuple):
    """A description of a member's process. It is plain data, so it can be sent to another machine."""

    name: str
    command: list[str]  # a script and its arguments, or a server's flags
    variables: dict[str, str]  # the job's own and the group's `env`, which win over the machine's
    serves: bool = False
    address: str | None = None  # where a server listened before. On the same machine it does so again
    cluster: str | None = None  # the text of the cluster file, for the first server
    seed: int | None = None  # the job's, for a worker


class ProcessHandle(Protocol):
    """A member's process, running or ended. A restarted member has a new handle. Only `reap` blocks."""

    name: str
    pending: bool  # whether it still waits for a machine to run on

    @property
    def pid(self) -> int: ...
    @property
    def ended(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    @property
    def failure(self) -> ProcessFailure | None: ...
    @property
    def report(self) -> str:
        """What a server has written to `--report` so far."""

    def signal(self, number: signal.Signals) -> None: ...
    def reap(self) -> None:
        """Kill the process and its children, and forward the rest of their output."""


class LaunchBackend(Protocol):
    """A place that runs processes. Its constructor refuses a job that cannot run there."""

    def reserved(self, warn: Write, interrupted: Callable[[], object]) -> AbstractContextManager[None]:
        """Hold resources for every member, unless interrupted first. Warns of settings that do not apply here."""

    def start(self, spec: ProcessSpec, on_output: Write, on_error: Write) -> ProcessHandle: ...
