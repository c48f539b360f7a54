"""The coordinator as a state machine: a request and the time go in, and answers come out."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from msgspec import structs

from heteps.config.deadlines import PARK_SECONDS
from heteps.coordinator import mode_choice
from heteps.coordinator.job import Job
from heteps.coordinator.membership.failure_detector import FailureDetector
from heteps.coordinator.membership.members import Member
from heteps.coordinator.reconciler import Reconciler
from heteps.coordinator.reporting.status import describe
from heteps.errors import Fenced, HetepsError, JobEnded, JobFailed, ProtocolError, RolledBack, listed
from heteps.protocol.coordinator_client import FAREWELL_SECONDS
from heteps.protocol.messages import commands, members, training
from heteps.protocol.messages.base import ACK, Ack, Answer, Context, Failure, Request, Respond, Waiting
from heteps.protocol.messages.leases import RequestLease
from heteps.protocol.messages.local import ChooseMode
from heteps.protocol.status import Status

Handler = Callable[["Coordinator", Any, Context], object]  # gives the reply to a message, or None to park it
Answers = list[tuple[Respond[Any], Answer[object]]]

_CHECK_SECONDS = 0.2
_AWAITED: dict[type, str] = {
    members.Save: "a checkpoint",
    members.Drain: "the shards to move",
    training.GetChunks: "the workers to share a value",
}


class _Parked(NamedTuple):
    """A request that waits for the job to change."""

    handler: Handler
    request: Request[Any]
    since: float


class Coordinator:
    """The control plane of a job, on the server that leads it. `job` may have had coordinators of lower terms.

    Each handler, here or in `Job`, answers one kind of request, and may be given the same one again. A request that
    it parks is retried when the job changes, and is answered with `Waiting` if that takes long.
    """

    def __init__(self, job: Job, term: int, leader_id: str, now: float) -> None:
        self.job, self._members = job, job.membership
        self._offset, self._checked = job.now - now, job.now
        self._reconciler = Reconciler(job, term)
        self._detector = FailureDetector(job, self._reconciler.restart)
        self._parked: dict[Respond[Any], _Parked] = {}
        self._leasing: dict[int, list[Respond[Any]]] = {}  # the parked requests for leases, by incarnation
        self._activity = 0
        if (last := self._members.find(job.leader_id)) and job.leader_id != leader_id and not job.transferee:
            last.seen -= job.deadlines.control  # its silence is why this one has taken over
        if self._members.started and (own := self._members.find(leader_id)):
            job.note(f"{own.name} now coordinates the job.")
        job.leader_id, job.transferee = leader_id, None

    def handle(self, handler: Handler, request: Request[Any], respond: Respond[Any], now: float) -> Answers:
        """Returns the answers that are due: to this request, and to parked ones that it has unblocked."""
        before = self._set_time(now)
        if member := self._members.find(request.context.instance_id):
            self._listen(member, request.message, request.context)
        parked = _Parked(handler, request, self.job.now)
        if (answer := self._answer(parked)) is not None:
            return [(respond, answer), *self._wake(before)]
        self._parked[respond] = parked
        if isinstance(request.message, RequestLease):
            self._leasing.setdefault(request.context.incarnation, []).append(respond)
        return self._wake(before)

    def tick(self, now: float, connected: Container[str] = ()) -> Answers:
        """Enforce deadlines. Call it many times a second, with the instance ids that have a connection open."""
        job, before = self.job, self._set_time(now)
        if leader := self._members.find(job.leader_id):
            leader.seen = job.now
        self._reconciler.commands.tick(job.now)
        if job.now - self._checked >= _CHECK_SECONDS and job.ended is None:
            self._checked, job.dirty = job.now, True
            for member in self._members.members.values():
                member.connected = member.info.instance_id in connected
            self._detector.check()
            for member in self._members.members.values():
                job.history.note_state(member, job.now)
        answers, reasons = self._wake(before), dict[object, str]()
        for respond, parked in list(self._parked.items()):
            if job.now - parked.since < PARK_SECONDS:
                break
            self._unpark(respond)
            if (wait := _wait_of(parked.request.message)) not in reasons:
                reasons[wait] = self._awaited(parked.request.message)
            answers.append((respond, Waiting(reasons[wait], self._progress)))
        return answers

    def hear(self, instance_id: str, unreachable: str | None = None, *, busy: bool = False) -> None:
        """Take a sign of life that is no request of its own: a search for the leader, or a follower's poll."""
        if member := self._members.find(instance_id):
            self._detector.hear(member, unreachable)
            self._activity += busy

    def take_parked(self) -> list[Respond[Any]]:
        """Give up the parked requests, since this server coordinates no longer."""
        parked, self._parked, self._leasing = self._parked, {}, {}
        return list(parked)

    def missing(self) -> str | None:
        """In words, who has yet to join."""
        names = self._members.missing() if self.job.ended is None else []
        if self.job.no_workers_since is not None and self.job.ended is None:
            names = list(self._members.expected) or ["another worker"]
        return f"{listed(names)} to join" if names else None

    def status(self, epochs_from: int = 0, *, history: bool = True) -> Status:
        if report := self.job.report:
            return structs.replace(report, epochs=report.epochs[epochs_from:])
        return describe(self.job, self.missing(), epochs_from, history=history)

    def addresses(self) -> list[str]:
        return self._members.addresses()

    @property
    def over(self) -> bool:
        """Whether the job has ended, and every member has heard so or has had its time to."""
        job, untold = self.job, (member.live and not member.told for member in self._members.members.values())
        return job.ended is not None and (job.now - job.ended > FAREWELL_SECONDS or not any(untold))

    def on_join(self, message: members.Join, sender: Context) -> members.Joined | None:
        job = self.job
        self._while_running(sender)
        if message.info.role == "worker":
            self._refuse_outdated(sender)
        member = self._detector.join(message, sender)
        if member is None or not self._members.started:
            return None
        if member.state == "left":
            raise HetepsError(f"{member.name} has left the job.")
        self._listen(member, message, sender)
        self._activity += 1
        position = self._members.position(member) if member.info.role == "worker" else members.Position()
        settings = job.config.deadlines.silence, job.config.copies, member.info.device or "cpu"
        place = job.identity, member.name, member.incarnation
        is_chief = member is self._members.live_chief()
        return members.Joined(self.addresses(), *place, *settings, position, is_chief, member.valid_from)

    def on_heartbeat(self, message: members.Heartbeat, sender: Context) -> members.Heard:
        member, chief = self._while_running(sender), self._members.live_chief()
        in_office = chief and member is chief and chief.collective >= len(self.job.collectives) - 1
        job = self.job
        fleet = job.shares.fleet_of(member, job.now)._replace(cut=job.cut) if member and job.is_local else None
        addresses = [] if message.servers == self._members.checksum() else self.addresses()
        return members.Heard(addresses, chief.incarnation if chief and in_office else None, fleet)

    def on_farewell(self, message: members.Leave | members.Resign | members.Fail, sender: Context) -> Ack:
        if (member := self._members.find(sender.instance_id)) is None:
            self._while_running(sender)
            return ACK
        member.told = True
        if isinstance(message, members.Leave):
            self._detector.leave(member, declined=message.declined)
        elif isinstance(message, members.Fail) and member.live:
            self.job.end(message.reason)
        elif isinstance(message, members.Resign) and self.job.ended is None:
            self._detector.lose(member, f"{message.reason}, and has handed its examples back")
        return ACK

    def on_get_routes(self, message: members.GetRoutes, sender: Context) -> members.RoutingTable | None:
        self._while_running(sender)
        self._refuse_outdated(sender)
        if self.job.rollback:
            return None
        plan = self.job.plan
        shards = [
            members.ShardAddress(route.primary.name, route.primary.address(self._members), route.extents, route.buckets)
            for route in plan.routes
        ]
        return members.RoutingTable(plan.version, plan.model, shards, self._progress, self.job.retained, plan.origin)

    def on_poll_command(self, message: commands.PollCommand, sender: Context) -> commands.IssuedCommand | None:
        job, server = self.job, self._members.find(sender.instance_id)
        if server and not job.failure and (server.state == "left" or job.ended is not None):
            return commands.IssuedCommand((0, 0), commands.Stop())
        server = self.current_member(sender, "server")
        if message.done:
            self._reconciler.commands.report(server.name, *message.done, job.now)
        return self._reconciler.commands.pending.get(server.name)

    def on_checkpoint_written(self, message: commands.CheckpointWritten, sender: Context) -> Ack:
        self._reconciler.checkpoints.hear(message)
        return ACK

    def on_get_model(self, message: members.GetModel, sender: Context) -> members.ModelView:
        self._while_running(sender)
        job = self.job
        signature, tables = (None, []) if job.model in (-1, message.known) else (job.signature, job.tables)
        ready = job.plan.model == job.model >= 0 and not job.declaring
        epochs = len(job.epochs) - (job.open_epoch is not None)
        return members.ModelView(job.identity, job.model, signature, tables, ready, epochs, self._progress)

    def on_get_chunks(self, message: training.GetChunks, sender: Context) -> list[training.Chunk] | None:
        self._while_running(sender)
        shared = [c for _, c in self.job.collectives.stored() if isinstance(c.signature, training.ValueSignature)]
        if message.index >= len(shared) or (result := shared[message.index].result) is None:
            return None
        return [result.chunk] if result.chunk else shared[message.index].broadcast.chunks

    def on_get_status(self, message: members.GetStatus, sender: Context) -> members.StatusReply:
        status = self.status(message.epochs_from, history=message.history)
        return members.StatusReply(self.addresses(), self.job.identity, status)

    def on_get_cluster(self, message: members.GetCluster, sender: Context) -> str:
        return self.job.config.cluster.to_yaml()

    def on_get_seed(self, message: members.GetSeed, sender: Context) -> int:
        return self.job.seed

    def on_exited(self, message: members.Exited, sender: Context) -> Ack:
        if (member := self._members.excuse(message.name)).state != "lost":
            self._detector.leave(member)
        self.job.changed()
        return ACK

    def on_died(self, message: members.Died, sender: Context) -> Ack:
        self._detector.died(message)
        return ACK

    def on_abort(self, message: members.Abort, sender: Context) -> Ack:
        self.job.end(message.reason)
        return ACK

    def on_save(self, message: members.Save, sender: Context) -> Ack | None:
        return ACK if self._reconciler.checkpoints.request(message.key) else None

    def on_drain(self, message: members.Drain, sender: Context) -> str | None:
        return self._detector.drain(message)

    def _while_running(self, sender: Context) -> Member | None:
        """The sender, if it is a member. If the job is over, this tells it how that has ended."""
        member = self._members.find(sender.instance_id)
        if self.job.ended is None:
            return member
        if member:
            member.told = True
        raise JobFailed(self.job.failure) if self.job.failure else JobEnded("The job has already ended.")

    def _refuse_outdated(self, worker: Context) -> None:
        if 0 < worker.incarnation <= self.job.outdated:
            raise RolledBack(f"The job has gone back to a checkpoint, so {worker.name} must start its script again.")

    def current_member(self, sender: Context, role: members.Role = "worker") -> Member:
        """The sender, which must be a live member of that role, in its latest incarnation."""
        member = self._while_running(sender)
        if member and member.state == "left":
            raise HetepsError(f"{member.name} has left the job.")
        if not (member and member.live and member.incarnation == sender.incarnation):
            raise Fenced("This member must join again.")
        if member.info.role != role:
            raise ProtocolError(f"{member.name} has sent a request that only a {role} may send.")
        return member

    def _listen(self, member: Member, message: object, sender: Context) -> None:
        """Take a request as a sign of life, with any statistics that it carries."""
        job, statistics = self.job, message.statistics if isinstance(message, members.Report) else None
        self._detector.hear(member, sender.unreachable)
        if not statistics or member.state == "left":  # those that it left with are final
            return
        before, member.statistics, member.reported = member.statistics, statistics, job.now
        is_news = "at" in statistics.meter and job.gauges[member.name].take(member.info.instance_id, statistics.meter)
        if is_news and member.info.role == "worker":
            job.history.hear(member, statistics.meter, job.now)
        if statistics.activity != before.activity:
            self._activity, member.active = self._activity + 1, job.now
        if statistics.not_finite > before.not_finite:
            what = "change" if job.is_local else "gradient"
            job.note(f"A {what} of {statistics.culprit or member.name} held NaN or infinity, and was refused.")
        if statistics.plan == job.plan.version or (member.info.role == "worker" and member.incarnation > job.outdated):
            job.pushes = max(job.pushes, statistics.pushes)
        if statistics.tallies is not None and statistics.plan == job.plan.version:
            job.tallies = statistics.tallies

    @property
    def _progress(self) -> int:
        return self._activity + len(self.job.collectives) + self.job.plan.version

    def _set_time(self, now: float) -> int:
        """Advance the clock, and return the job's changes so far. A pause of this process counts against no member."""
        job = self.job
        gap, job.now = now + self._offset - job.now, now + self._offset
        if gap > job.config.deadlines.standstill:
            self._detector.discount(gap)
        return job.changes

    def _wake(self, before: int) -> Answers:
        """Retry parked requests: all after a change, and after a step of bounded or sync mode those next in turn."""
        job = self.job
        answers: Answers = []
        while True:
            if job.dirty:
                job.dirty = False
                self._reconciler.advance()
                continue
            if job.changes != before:
                before, waiting = job.changes, list(self._parked)
            elif due := job.open_epoch and job.open_epoch.take_due():
                waiting = [respond for holder in due for respond in self._leasing.get(holder, ())]
            else:
                return answers
            for respond in waiting:
                if (answer := self._answer(self._parked[respond])) is not None:
                    self._unpark(respond)
                    answers.append((respond, answer))

    def _answer(self, parked: _Parked) -> Answer[object] | None:
        try:
            return parked.handler(self, parked.request.message, parked.request.context)
        except HetepsError as error:
            return Failure.of(error)

    def _unpark(self, respond: Respond[Any]) -> None:
        request = self._parked.pop(respond).request
        if isinstance(request.message, RequestLease):
            self._leasing[request.context.incarnation].remove(respond)
            if not self._leasing[request.context.incarnation]:
                del self._leasing[request.context.incarnation]

    def _awaited(self, message: Any) -> str:
        if isinstance(message, members.Join):
            return self.missing() or "its place in the job"
        if self.job.rollback:
            return "the shards to be built from a checkpoint"
        if pending := self._reconciler.commands.pending:
            return f"{listed(pending)} to answer the coordinator"
        if isinstance(message, ChooseMode):
            return mode_choice.awaited(self.job, message)
        if isinstance(message, training.Arrive | RequestLease):
            return self.job.awaited(message)
        return _AWAITED.get(type(message), "a command")


def _wait_of(message: object) -> object:
    """A key that parked requests share if they wait for the same thing. Putting that in words takes a pass over all."""
    match message:
        case training.Arrive():
            return training.Arrive, message.number
        case RequestLease():
            return RequestLease, message.epoch
        case ChooseMode():
            return ChooseMode, message.collective, message.measurement is None
    return type(message)
