"""The coordinator's client for programs that are no members of the job."""

import sys
import time
from collections.abc import Iterable

from heteps.config import settings
from heteps.config.address import Address
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.errors import HetepsError, OtherJob
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import send
from heteps.protocol.messages import members
from heteps.protocol.messages.base import Ack, Message, Request
from heteps.protocol.messages.raft import Locate, Location
from heteps.protocol.status import Status
from heteps.transport.clock import awake
from heteps.transport.runner import Runner


class AdminClient:
    """A blocking client of the coordinator, for a launcher, `heteps status` or `heteps drain`.

    `save`, `abort`, `exited` and `died` try once, and return whether the coordinator has answered.
    """

    def __init__(self, who: str, addresses: Iterable[Address], timeout: float) -> None:
        self._addresses = list(addresses)
        self._client, self._runner = client_for(who, self._addresses, timeout), Runner()

    def status(self, *, history: bool = False) -> Status:
        """The job's status. Waits through an election, but fails at once if no server answers."""
        self._find_job()
        return self._runner.run(self._client.ask(members.GetStatus(history=history))).status

    def poll_status(self, epochs_from: int = 0, *, history: bool = False) -> Status | None:
        """The job's status without its first `epochs_from` epochs, or None if one try gets no answer."""
        try:
            reply = self._runner.run(self._client.attempt(members.GetStatus(epochs_from, history)))
        except OtherJob:
            self._client.job = None
            raise
        if not isinstance(reply, members.StatusReply):
            return None
        # A server that restarts takes its job over from the journal when somebody who knows that job calls.
        self._client.job = None if reply.status.state == "starting" else reply.job
        return reply.status

    def cluster(self) -> Cluster:
        """The job's cluster file. Waits for the first server to start."""
        return Cluster.from_yaml(self._runner.run(self._client.ask(members.GetCluster())))

    def seed(self) -> int:
        """The seed that the job's workers are to start with. Waits for the first server to start."""
        return self._runner.run(self._client.ask(members.GetSeed()))

    def save(self, key: str) -> bool:
        """Ask for a checkpoint. The answer comes once one that began after the first request with this key is over."""
        return self._tell(members.Save(key))

    def abort(self, reason: str) -> bool:
        """End the job as failed."""
        return self._tell(members.Abort(reason))

    def exited(self, name: str) -> bool:
        """Report that a worker's process has ended for good. It may never have joined."""
        return self._tell(members.Exited(name))

    def died(self, name: str, role: members.Role, pid: int, *, restart: bool) -> bool:
        """Report that a member's process was killed, and whether another is being started."""
        return self._tell(members.Died(name, role, pid, restart))

    def drain(self, name: str | None) -> str:
        """Move all shards off the named server, or else off the one at the first address. Returns its name."""
        self._find_job()
        return self._runner.run(
            self._client.ask(members.Drain(name, self._client.servers.get(str(self._addresses[0]))))
        )

    def job_goes_on(self, config: JobConfig) -> bool:
        """Whether one of the servers coordinates a job, or, with copies, they are about to elect one that will."""
        answers = self._runner.run(
            send([(str(at), Request(Locate())) for at in self._addresses], config.deadlines.bulk)
        )
        return any(isinstance(a, Location) and (a.is_leader or (config.copies > 1 and a.term)) for a in answers)

    def known(self) -> list[str]:
        """The addresses of the job's servers, as last heard."""
        return self._client.known()

    def close(self) -> None:
        self._runner.close()

    def _tell(self, message: Message[Ack]) -> bool:
        return isinstance(self._runner.run(self._client.attempt(message)), Ack)

    def _find_job(self) -> None:
        if self._runner.run(self._client.locate()) is None and not self._client.servers:
            addresses = ",".join(map(str, self._addresses))
            raise HetepsError(f"No job answers at {addresses}. Use the address that one of its servers printed.")


def client_for(who: str, addresses: Iterable[Address], timeout: float) -> CoordinatorClient:
    return CoordinatorClient(who, map(str, addresses), Deadlines(timeout), time.monotonic, _say, awake)


def _say(text: str) -> None:
    if not settings.text(settings.SUPERVISED):  # a launcher says it once for all members
        print(f"heteps: {text}", file=sys.stderr, flush=True)
