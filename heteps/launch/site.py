"""Where the members of `heteps run` run. The course of a run knows this machine and Ray only through these."""

import signal
from collections.abc import Callable
from typing import NamedTuple, Protocol

from heteps.launch.outcome import Failure

Write = Callable[[str], None]


class Order(NamedTuple):
    """What to start. It is plain data, so it can go to another machine."""

    name: str
    command: list[str]  # a script and its arguments, or a server's flags
    variables: dict[str, str]  # the job's own and the group's `env`, which win over the machine's
    serves: bool = False
    address: str | None = None  # where a server listened before. On the same machine it does so again
    cluster: str | None = None  # the first server's cluster file


class Running(Protocol):
    """One start of one member. Nothing here waits for it, but `reap`."""

    @property
    def name(self) -> str: ...
    @property
    def pid(self) -> int: ...
    @property
    def ended(self) -> bool: ...
    @property
    def paused(self) -> bool: ...
    @property
    def pending(self) -> bool:
        """Whether it still waits for a machine to run on."""

    @property
    def failure(self) -> Failure | None: ...
    @property
    def report(self) -> str:
        """What a server has written to `--report` so far."""

    def signal(self, number: signal.Signals) -> None: ...
    def reap(self) -> None:
        """Kill what is left of it, and pass on the rest of its output."""


class Site(Protocol):
    """Making one refuses a job that cannot run there."""

    def open(self, warn: Write, interrupted: Callable[[], object]) -> None:
        """Get room for every member, unless it is interrupted first. Say what of the cluster file does not apply."""

    def start(self, order: Order, on_output: Write, on_error: Write) -> Running: ...
    def close(self) -> None: ...
