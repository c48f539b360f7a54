"""All of a server's logic, put together. It holds no socket, thread or clock: a process or the simulator runs it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from heteps.effects import Respond, Steps
from heteps.errors import HetepsError
from heteps.links.line import Line
from heteps.message import Header, Request
from heteps.servers.archive import Archive
from heteps.servers.checkpoints import Folder
from heteps.servers.holdings import OPERATIONS
from heteps.servers.keeper import Keeper
from heteps.servers.seat import TICK_SECONDS, Seat
from heteps.servers.store import CPU, Device

_DRAIN_SILENCES = 5  # with no progress: the other servers may be stopping too


class Node:
    """It has three parts, which may run at the same time. Each runs one task's step, or one request, at a time.

    So a long update of a shard never holds up the coordinator, and a slow disk holds up neither.
    """

    def __init__(
        self,
        line: Line,
        origin: Header,
        advertise: Callable[[str], str],
        folder: str | None = None,
        folder_at: Callable[[Path], Folder] = Folder,
        device: Device = CPU,
    ) -> None:
        self.line, self.token = line, origin["token"]
        self.archive = Archive(line, folder, folder_at)
        self.keeper = Keeper(line, origin, self.archive, advertise, device)
        self.seat = Seat(line, origin, self.archive, lambda: self.keeper.busy)

    def part_for(self, header: Header) -> str:
        if header.get("op") not in OPERATIONS:
            return "seat"
        return "archive" if header["op"] == "fetch" and "saved" in header else "keeper"

    def handle(self, request: Request, respond: Respond) -> None:
        """A refusal is raised, or given to `respond`."""
        match self.part_for(request.header):
            case "keeper":
                self.keeper.holdings.handle(request, respond)
            case "archive":
                respond(self.archive.read(request))
            case _:
                self.seat.handle(request, respond)

    def background(self) -> list[tuple[str, Steps[None]]]:
        """The tasks that never end, each with its part. The server is done when `keeper.run` and `farewell` are."""
        return [("seat", self.seat.run()), ("keeper", self.keeper.forward()), ("archive", self.archive.run())]

    def farewell(self) -> Steps[None]:
        """The coordinator's server stays until the members have heard of the end."""
        deadline = self.line.now() + self.line.deadlines.silence
        while (chair := self.seat.chair) and not chair.coordinator.over and self.line.now() < deadline:
            yield TICK_SECONDS

    def drain(self) -> Steps[None]:
        """Have this server's shards moved. If they cannot be, have a checkpoint written, and raise the reason."""
        if self.line.job is None:
            raise HetepsError(f"{self.line.who} stops before the job has started.")
        seconds = min(self.line.deadlines.timeout, _DRAIN_SILENCES * self.line.deadlines.silence)
        try:
            yield from self.line.ask({"op": "drain", "of": self.token, "force": True}, seconds)
        except HetepsError:
            with suppress(HetepsError):
                yield from self.line.ask({"op": "save", "key": self.token}, seconds)
            raise

    def fail(self, what: str, seconds: float) -> Steps[None]:
        yield from self.line.ask({"op": "fail", "token": self.token, "reason": f"{self.line.who} {what}."}, seconds)
