"""Failure detection: what it means for the job when a member joins, falls silent, leaves or comes back."""

import math
from collections.abc import Callable, Collection

from heteps.config.deadlines import Deadlines
from heteps.config.job import VOTERS
from heteps.coordinator.job import Job
from heteps.coordinator.membership.members import Member
from heteps.errors import HetepsError, ProtocolError, listed, suggestion
from heteps.protocol.messages.base import Context
from heteps.protocol.messages.members import Died, Drain, Join, MemberInfo, Tally

_ADVICE = "or raise --timeout (HETEPS_TIMEOUT)"
_MOST_DOUBLINGS = 6


class FailureDetector:
    """A failure detector by timeouts, with the joins and departures that it must tell from failures.

    The timeouts grow with the gaps between a member's messages, up to a limit, so a full link is no failure.
    `on_server_lost` is called when a server has gone, since whatever the servers were doing is then in doubt.
    """

    def __init__(self, job: Job, on_server_lost: Callable[[], None]) -> None:
        self._job, self._members, self._on_server_lost = job, job.membership, on_server_lost
        self._last_join = job.now
        self._pending_joins: dict[str, float] = {}  # servers that have asked to join, and when

    @property
    def _deadlines(self) -> Deadlines:
        return self._job.deadlines

    @property
    def _fresh_seconds(self) -> float:
        return self._deadlines.control / 2

    def join(self, message: Join, sender: Context) -> Member | None:
        """Admit a new member, or take back a known one. None means that it must wait."""
        job, members = self._job, self._members
        if member := members.find(message.info.instance_id):
            self._rejoin(member, message, sender)
        elif name := self._name(message.info, rejoining=sender.job is not None):
            old, late = members.members.get(name), members.started
            member, self._last_join = members.admit(name, message.info), job.now
            if late:
                job.note(f"{name} has {'started again' if old and old.incarnation else 'joined'}.")
            elif members.started:  # only the last of the first members ends a wait
                job.changed()
            if late and old and old.live and old.info.role == "server":
                self._on_server_lost()
        else:
            return None
        member.seen = job.now
        if member.info.role == "worker" and members.started:
            job.no_workers_since = None
            if not members.chief_done and not members.live_chief():
                members.appoint()
        return member

    def hear(self, member: Member, unreachable: str | None) -> None:
        """A worker that cannot reach a server which answers the others is of no use, so it counts as silent."""
        job, server = self._job, self._members.members.get(unreachable or "")
        was_cut_off, member.cut_off = member.cut_off, bool(server and server.live and self._fresh(server))
        if job.rollback or not (was_cut_off and member.cut_off):
            (member.delay if member.info.role == "worker" else job.delay).observe(job.now - member.seen, job.now)
            member.seen = job.now
        if member.name in self._members.expected and member.incarnation <= job.outdated:  # it is yet to notice
            self._members.expected[member.name] = job.now
            job.no_workers_since = job.no_workers_since and job.now

    def discount(self, seconds: float) -> None:
        """Move every deadline on, since the coordinator itself has stood still for so long."""
        job, members = self._job, self._members
        for member in members.members.values():
            member.seen += seconds
        self._last_join += seconds
        members.expected = {name: since + seconds for name, since in members.expected.items()}
        job.no_workers_since = None if job.no_workers_since is None else job.no_workers_since + seconds

    def leave(self, member: Member, *, declined: bool = False) -> None:
        """Take a member's departure. `declined` says that its script passed over a chief's work before it was chief."""
        job, members = self._job, self._members
        self._refuse_serving(member)
        if was_chief := member.live and member.info.instance_id == members.chief:
            members.chief_done = not job.collectives or job.collectives[-1].heard_by == member.info.instance_id
        members.set_state(member, "left")
        members.expected.pop(member.name, None)
        if was_chief and declined and not members.chief_done and members.appoint() is None:
            job.no_workers_since = job.now
        job.changed()

    def lose(self, worker: Member, why: str) -> None:
        job, members = self._job, self._members
        if not worker.live:
            return
        self._refuse_serving(worker)
        job.no_workers_since = job.now if self._is_last_needed(worker) else None
        was_chief = worker is members.live_chief()
        members.lose(worker)
        job.doubt_last_batches([job.tallies.get(worker.name, Tally())])
        chief = members.appoint() if was_chief else None
        job.note(f"{worker.name} {why}." + (f" {chief.name} is now the chief." if chief else ""))

    def died(self, message: Died) -> None:
        job, members, name = self._job, self._members, message.name
        member = members.members.get(name)
        if member and member.live and member.info.pid == message.pid:
            if member.info.role == "worker":
                self.lose(member, "has died")
            else:
                member.seen = min(member.seen, job.now - self._deadlines.control)
        if message.role == "worker" and message.restart:
            if not (member and member.live):
                members.expected[name] = job.now
        elif message.role == "worker":
            members.excuse(name)
        job.changed()

    def drain(self, message: Drain) -> str | None:
        """Returns the server's name once it holds nothing and has left."""
        job, members = self._job, self._members
        servers = {server.name: server for server in members.of("server")}
        server = servers.get(message.name) if message.name else members.find(message.instance_id)
        if server is None or server.info.role != "server":
            name = message.name or "there"
            raise HetepsError(f"The job has no server '{name}'. {suggestion(name, servers)}")
        if server.state == "joined":
            self._start_draining(server, force=message.force)
        return None if server.live and job.ended is None else server.name

    def check(self) -> None:
        """Enforce the deadlines of silence."""
        job, members, timeout = self._job, self._members, self._deadlines.timeout
        if (missing := members.missing()) and job.now - self._last_join > timeout:
            job.end(
                f"The job has waited {timeout:g} s for {listed(missing)} to join. Start what is missing, {_ADVICE}."
            )
        if job.no_workers_since is not None and job.now - job.no_workers_since > timeout:
            job.end(f"Every worker is lost, and none has come for {timeout:g} s. Run the job again, {_ADVICE}.")
        for name in [name for name, since in members.expected.items() if job.now - since > timeout]:
            members.excuse(name)
            job.note(f"{name} has not started again in {timeout:g} s.")
        fresh = self._fresh_seconds
        for member in [m for m in members.members.values() if m.live and job.now - m.seen > fresh]:
            silent = job.now - member.seen
            allowed = self._allowed_silence(member)
            if silent > allowed and not members.started:
                members.lose(member)
            elif silent > allowed and member.info.role == "worker" and not self._is_last_needed(member):
                self.lose(member, f"has not answered for {math.floor(silent)} s, so its examples go to the others")
            elif silent > timeout and allowed < math.inf:
                job.end(
                    f"{member.name} (process {member.info.pid} on {member.info.host}) has not "
                    f"answered for {timeout:g} s. Run the job again, {_ADVICE}."
                )
        if members.started and job.ended is None:
            self._check_servers()

    def _allowed_silence(self, member: Member) -> float:
        """A script may keep Python so busy that no heartbeat is sent. Its connection then still answers pings."""
        job, deadlines = self._job, self._deadlines
        if member.connected and member.info.role == "worker" and job.now - member.reported > deadlines.control:
            return math.inf
        deadlines = deadlines._replace(delay=max(deadlines.delay, member.delay.at(job.now)))
        # One that is lost again and again before it can push may only be too slow for the deadline.
        return deadlines.lost * (1 << min(max(member.failed_rejoins - 1, 0), _MOST_DOUBLINGS))

    def _refuse_serving(self, member: Member) -> None:
        if member.info.role == "server" and member.live and self._job.ended is None:
            raise ProtocolError(f"{member.name} is a server, and cannot leave a running job before it is drained.")

    def _rejoin(self, member: Member, message: Join, sender: Context) -> None:
        job, asks = self._job, sender.incarnation == member.incarnation
        if member.state == "lost":
            member.failed_rejoins = 0 if message.pushed else member.failed_rejoins + 1
            self._members.renew(member)
            job.note(f"{member.name} is back.")
        elif asks and member.live and member.info.role == "worker":  # only a shard's refusal makes it ask
            member.stale += 1
            self._members.renew(member)
            job.changed()

    def _name(self, info: MemberInfo, *, rejoining: bool) -> str | None:
        """A server may be a restart of one that is not yet known to be gone. So it gets no name until that is clear."""
        job, members = self._job, self._members
        name = members.name_for(info.role, info.name)
        if rejoining and name in members.members and info.name:
            raise HetepsError(f"Another process has joined as {name}, and has replaced this one.")
        if info.role == "worker":
            return name
        servers = members.servers()
        if not info.name and (same_address := [s for s in servers if s.info.address == info.address]):
            servers = same_address
        elif info.name or not members.started or rejoining:
            servers = [server for server in servers if server.name == name]
        since = self._pending_joins.setdefault(info.instance_id, job.now)
        silent = [server for server in servers if job.now - server.seen > self._deadlines.control]
        taken = name in [server.name for server in servers]
        # A dead server's last messages may still be on their way, so a refusal needs one that comes well after them.
        alive_after = since + self._deadlines.control if taken else since
        if not silent and any(server.seen <= alive_after for server in servers):
            return None
        del self._pending_joins[info.instance_id]
        if taken and not silent:
            raise HetepsError(f"The job already has a server '{name}'. Give this server another name.")
        return silent[0].name if silent else name

    def _start_draining(self, server: Member, *, force: bool) -> None:
        job, members = self._job, self._members
        members.set_state(server, "draining")
        try:
            others = len(members.available_servers())
            if not members.started:
                raise HetepsError("The job has not started.")
            if not others:
                raise HetepsError("It is the job's only server. Start another one first.")
            if job.config.copies > 1 and others < VOTERS and not force:
                raise HetepsError(f"--copies 2 needs {VOTERS} servers. Start another one first.")
            if job.model >= 0:
                job.replan()
        except HetepsError as error:
            members.set_state(server, "joined")
            raise HetepsError(f"{server.name} cannot be drained. {error}") from None
        job.changed()

    def _check_servers(self) -> None:
        """Silent servers are lost only if nothing goes with them. Otherwise the job waits for their return."""
        job, deadlines, servers = self._job, self._deadlines, self._members.servers()
        limit = deadlines.control if job.config.copies > 1 else deadlines.lost
        gone = [server for server in servers if job.now - server.seen > limit]
        why = "has stopped answering"
        if any(server not in gone and not self._fresh(server) for server in servers):
            return  # it may be about to follow them, and they must be judged together
        if not gone:
            gone, why = self._cut_off_backups(), "cannot be reached by the server whose copy it holds"
        if gone and self._can_spare([server.name for server in gone], len(servers)):
            for server in gone:
                self._members.lose(server)
                job.note(f"{server.name} {why}, and the job goes on without it.")
            self._on_server_lost()

    def _cut_off_backups(self) -> list[Member]:
        job, members = self._job, self._members.members
        for index, route in enumerate(job.plan.routes):
            statistics = members[route.primary.name].statistics
            if statistics.plan == job.plan.version and index in statistics.stuck_backups:
                ends = [members[holder.name] for holder in route.holders if holder.there(self._members)]
                return [server for server in ends if server.info.instance_id != job.leader_id][-1:]
        return []

    def _can_spare(self, names: Collection[str], of: int) -> bool:
        job = self._job
        if job.config.copies > 1 and 2 * len(names) >= of:
            return False
        return job.declaring or all(
            any(holder.name not in names and holder.there(self._members) for holder in route.holders)
            for route in job.plan.routes
        )

    def _is_last_needed(self, worker: Member) -> bool:
        """Whether the job, without this worker, would have nobody to do what is left."""
        members = self._members
        if not members.started or members.any_worker(lambda other: other is not worker):
            return False
        finished = any(other.state == "left" and other.incarnation for other in members.of("worker"))
        return not finished or worker is members.live_chief() or self._job.open_epoch is not None

    def _fresh(self, member: Member) -> bool:
        return self._job.now - member.seen <= self._fresh_seconds
