"""Raft's leader election, with pre-vote and leadership transfer. The leader is the server that coordinates the job.

See Ongaro, "Consensus: Bridging Theory and Practice", 2014, chapters 3, 4 and 9. Two things differ from it. Followers
poll the leader, which never calls them. And terms and votes are not stored: a server that restarts has a new instance
id, and is another voter.

Raft stops for good once a majority is lost. A job with checkpoints does not: when new servers have been started for
all that are silent, they and the survivors elect a leader by force, and that rolls the job back.
"""

from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from typing import Any

from msgspec import structs

from heteps.config.job import JobConfig
from heteps.coordinator import record, rollback, saved_job
from heteps.coordinator.coordinator import Coordinator, Handler
from heteps.coordinator.job import Job
from heteps.errors import HetepsError, JobEnded, JobFailed, OtherJob
from heteps.protocol.coordinator_client import CoordinatorClient, Wait
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.messages.base import Context, Request, Respond
from heteps.protocol.messages.members import GetSeed, Join
from heteps.protocol.messages.raft import Entries, Follow, Locate, Location, LogPosition, RequestVote, StateDiff
from heteps.protocol.status import Status
from heteps.servers.agent import ServerAgent
from heteps.servers.checkpoints.writer import CheckpointWriter
from heteps.servers.consensus.leader import NOT_LEADER, Leader
from heteps.servers.consensus.replicated_state import ReplicatedState

TICK_SECONDS = 0.05
_STAGGER_SECONDS = 0.1  # between the campaigns of two voters, in place of Raft's random timeouts
_MARGIN_SECONDS = 2.0  # before a job that nobody joins would fail
_MOST_NEWCOMERS = 100


class Election:
    """A server's role in Raft: follower, candidate or, while it has a `leader`, leader.

    It votes once a term, and only for a candidate whose state is at least as new as its own. So a term has one leader,
    and that has every committed write.
    """

    def __init__(self, client: CoordinatorClient, checkpoints: CheckpointWriter, agent: ServerAgent) -> None:
        self._client, self._checkpoints, self._agent = client, checkpoints, agent
        self._id = client.instance_id
        self.leader: Leader | None = None
        self.last_status: Status | None = None  # from when it last was the leader
        self.state = ReplicatedState()
        self.term = 0
        self.callers: Callable[[], Container[str]] = tuple  # the instance ids of processes that are connected here
        self._voted_for: str | None = None
        self._heard = client.awake()  # from a leader
        self._refused_at: LogPosition | None = None  # its own position, when it last found a candidate behind it
        self._changed = self.state.applied, client.now()  # the state's position, and when that was first seen
        self._journal: Entries = {}  # of a job that this server may have been in, before a restart
        self._newcomers: dict[str, None] = {}  # the addresses of servers that have looked for a leader in vain
        self._events = 0  # those that the user has been told

    def bootstrap(self, config: JobConfig) -> None:
        """Start a job as its first leader. If its folder has a checkpoint, the job resumes from that."""
        job = Job(config, self._id)
        if config.folder is not None:
            folder = self._checkpoints.open(config.folder)
            if checkpoint := folder.latest():
                saved_job.resume(job, checkpoint.name, checkpoint.state)
            self.recall(config.folder)
        self._become_leader(job, 1)

    def recall(self, folder: str) -> None:
        """Read the journal of the last job there. It is taken up only if a member of that job calls."""
        entries = self._checkpoints.view(folder).read_journal()
        if (last := record.JOB.get(entries)) and not (last.failure or last.transferee):
            self._journal = entries

    def run(self) -> Coroutine[None]:
        """Follow, campaign or lead, for as long as the server runs. The agent has the deadline for a lost leader."""
        wait = Wait(self._client)
        while True:
            if self.state.applied != self._changed[0]:
                self._changed = self.state.applied, self._client.now()
            if not self.leader:
                with suppress(HetepsError):  # the agent meets the same error
                    if (yield from self._follow()):
                        continue
            elif self.leader.lost_quorum or (self.leader.transferring and (yield from self._transferred(self.leader))):
                self.step_down()
            elif self._run_in_vain():
                self._client.say("No worker has come, and the job that has its checkpoints here had already finished.")
                self._take_journal()
            elif self.leader:
                self.leader.tick(self.callers())
                self._client.announced = self.leader.coordinator.addresses()
                self._tell_user(self.leader.coordinator, wait)
            yield TICK_SECONDS

    def step_down(self) -> None:
        leader, self.leader = self.leader, None
        if leader:
            self.last_status, self._heard = leader.coordinator.status(), self._client.awake()
            leader.step_down()

    def on_locate(self, request: Request[Locate], respond: Respond[Location]) -> None:
        self._check_job(request.context)
        is_leader = bool(self.leader and self.leader.answers(request.context.instance_id))
        if self.leader:
            self.leader.coordinator.hear(request.context.instance_id, request.context.unreachable)
        pointer = None if self.leader else self._client.coordinator
        if request.message.server and not self.leader and len(self._newcomers) < _MOST_NEWCOMERS:
            self._newcomers[request.message.server] = None
        respond(Location(is_leader, self.term, self._agent.info.address, self._id, pointer, bool(self._client.job)))

    def on_request_vote(self, request: Request[RequestVote], respond: Respond[bool]) -> None:
        self._check_job(request.context)
        respond(self._vote(request.context.instance_id, request.message))

    def on_follow(self, request: Request[Follow], respond: Respond[StateDiff]) -> None:
        self._check_job(request.context)
        self._observe_term(request.message.term)
        if self.leader and self.leader.answers(request.context.instance_id):
            self.leader.serve_follower(request.context.instance_id, request.message, respond)
        else:
            respond(NOT_LEADER)

    def forward(self, handler: Handler, request: Request[Any], respond: Respond[Any]) -> None:
        """Give a request to the coordinator, if this server has it."""
        self._check_job(request.context)
        message = request.message
        is_worker = isinstance(message, GetSeed) or (isinstance(message, Join) and message.info.role == "worker")
        if is_worker and self._has_finished():  # so the job is run again on purpose
            self._journal = {}
        if self.leader and not self.leader.transferring:
            self.leader.commit(self.leader.coordinator.handle(handler, request, respond, self._client.now()))
        else:
            respond(NOT_LEADER)

    def _check_job(self, sender: Context) -> None:
        """Refuse another job's member. One of the journal's job shows that this server is a restart in that job."""
        if self._journal and sender.job == record.JOB.of(self._journal).identity:
            self._take_journal()
        job = self.leader.coordinator.job if self.leader else None
        own = job.identity if job else self._client.job
        if sender.job is not None and own is not None and sender.job != own:
            raise OtherJob(
                f"The server at {self._agent.info.address} belongs to another job, or has lost this one in a "
                "restart. Run the job again; with --checkpoint-dir or --copies 2 it outlives its first server."
            )

    def _take_journal(self) -> None:
        """Lead the journal's job, or follow it if that elects its leaders. A server that is in a job does neither."""
        entries, self._journal, leader = self._journal, {}, self.leader
        job, term = record.job_from(entries), record.TERM.of(entries)
        leads = leader and (job.config.copies == 1 or job.ended is not None)
        if self.state.entries or not (leads or job.config.copies > 1):
            return
        self.step_down()
        self.state.entries, self.term, self.last_status = entries, term, None
        if leads:
            self._become_leader(job, term + 1)
        else:
            self._client.announced = [server.info.address for server in job.membership.servers()]

    def _has_finished(self) -> bool:
        """Whether the journal's job has."""
        return bool(self._journal) and record.JOB.of(self._journal).ended is not None

    def _run_in_vain(self) -> bool:
        """Whether this is a restart just after its job's end. It looks like a second run, until no worker comes."""
        timeout = self._client.deadlines.timeout
        return self._client.awake() - self._heard > max(timeout - _MARGIN_SECONDS, timeout / 2) and self._has_finished()

    def _transferred(self, leader: Leader) -> Coroutine[bool]:
        self._client.announced = leader.coordinator.addresses()
        with suppress(HetepsError):
            return (yield from self._client.locate()) is not None
        return False

    def _follow(self) -> Coroutine[bool]:
        """Poll the leader once, and campaign if that is due. Returns whether the leader has answered."""
        poll = Follow(self.term, self.state.applied, self.state.received, self._agent.busy)
        diff = yield from self._client.attempt(poll)
        if isinstance(diff, StateDiff) and diff.end.term >= self.term and not self.leader:
            self._observe_term(diff.end.term)
            self._heard, self._newcomers = self._client.awake(), {}
            if self.state.receive(diff) and (job := record.JOB.get(self.state.entries)) and job.transferee == self._id:
                yield from self._campaign(self._voters(), transfer=True)
            return True
        job, voters = record.JOB.get(self.state.entries), record.VOTERS.get(self.state.entries) or []
        if job and job.ended is not None:  # all that is left for a leader is to tell those that lack the end
            if self._client.awake() - self._heard > self._client.deadlines.silence:
                self._client.job_end = JobFailed(job.failure) if job.failure else JobEnded("The job has ended.")
            elif self._refused_at == self.state.applied and self._id in voters and self._timed_out:
                yield from self._campaign(self._voters())
        elif job and self._timed_out:
            if self._id in voters:
                yield _STAGGER_SECONDS * voters.index(self._id)
                if self._timed_out:
                    yield from self._campaign(self._voters())
            config = record.CONFIG.of(self.state.entries)
            if voters and config.folder and self._timed_out:
                yield from self._campaign_by_force()
        return False

    def _voters(self) -> dict[str, str]:
        """The address of each, by instance id."""
        entries = self.state.entries
        known = {member.info.instance_id: member.info.address for member in record.MEMBER.family(entries).values()}
        return {voter: known.get(voter, "") for voter in record.VOTERS.get(entries) or [self._id]}

    def _campaign_by_force(self) -> Coroutine[None]:
        """If the voters that answer are no majority, and new servers make up for the others, ask all of those."""
        client, voters = self._client, self._voters()
        addresses = dict.fromkeys([*client.known(), *map(client.dialable, filter(None, voters.values()))])
        addresses |= self._newcomers
        request = Request(Locate(), Context(record.JOB.of(self.state.entries).identity, self._id))
        answers = yield from send([(address, request) for address in addresses], client.deadlines.control / 2)
        found = {
            each.instance_id: (at, each)
            for at, each in zip(addresses, answers, strict=True)
            if isinstance(each, Location)
        }
        present = {name: at for name, (at, each) in found.items() if name in voters or not each.joined}
        present[self._id] = ""
        gone = voters.keys() - present.keys()
        if (
            2 * len(gone) < len(voters)
            or len(present) < len(voters)
            or any(each.is_leader for _, each in found.values())
        ):
            return
        yield _STAGGER_SECONDS * sorted(present).index(self._id)
        if self._timed_out:
            self._observe_term(max((each.term for _, each in found.values()), default=0))
            yield from self._campaign(present, gone=gone)

    @property
    def _timed_out(self) -> bool:
        """Whether the election timeout has passed with no word from a leader."""
        return not self.leader and self._client.awake() - self._heard > self._client.deadlines.control / 2

    def _campaign(
        self, voters: Mapping[str, str], *, transfer: bool = False, gone: Collection[str] = ()
    ) -> Coroutine[None]:
        """A pre-vote comes first, so that a server which is merely cut off deposes nobody when it returns."""
        term = self.term + 1
        ballot = RequestVote("", term, self.state.applied, transfer=transfer, forced=bool(gone))
        if not (transfer or (yield from self._request_votes(voters, structs.replace(ballot, pre_vote=True)))):
            return
        if term <= self.term:
            return
        self.term, self._voted_for = term, self._id
        if (yield from self._request_votes(voters, ballot)) and term == self.term:
            age = self._client.now() - self._changed[1] if self.state.applied == self._changed[0] else 0.0
            job = record.job_from(self.state.entries, age)
            if gone:
                rollback.give_up_majority(job, gone)
                self.state.entries |= record.VOTERS.entry([])
            self._become_leader(job, term)

    def _request_votes(self, voters: Mapping[str, str], ballot: RequestVote) -> Coroutine[bool]:
        """Returns whether a majority has granted its vote."""
        job, client = record.JOB.of(self.state.entries), self._client
        others = {voter: address for voter, address in voters.items() if address and voter != self._id}
        sender, votes = Context(job.identity, self._id), 1
        # The last leader is asked only if the others will not do: if it has vanished, that takes a timeout.
        for of_last_leader in (False, True):
            requests = [
                (client.dialable(at), Request(structs.replace(ballot, voter=voter), sender))
                for voter, at in others.items()
                if (voter == job.leader_id) == of_last_leader
            ]
            if requests and 2 * votes <= len(voters):
                votes += (yield from send(requests, client.deadlines.control / 2)).count(True)
        return 2 * votes > len(voters)

    def _vote(self, candidate: str, ballot: RequestVote) -> bool:
        if ballot.voter != self._id or ballot.term < self.term or not (ballot.transfer or self._timed_out):
            return False
        up_to_date = ballot.forced or ballot.last >= self.state.applied
        if not up_to_date:
            self._refused_at = self.state.applied
        if ballot.pre_vote:
            return up_to_date and ballot.term > self.term
        self._observe_term(ballot.term)
        if not up_to_date or self._voted_for not in (None, candidate):
            return False
        self._voted_for, self._heard, self._client.coordinator = candidate, self._client.awake(), None
        return True

    def _observe_term(self, term: int) -> None:
        if term > self.term:
            self.step_down()
            self.term, self._voted_for = term, None

    def _become_leader(self, job: Job, term: int) -> None:
        self.term, self._voted_for = term, self._id
        self._client.coordinator = self._client.dialable(self._agent.info.address) if term > 1 else None
        self._events = job.events[-1].number if job.membership.started and job.events else 0
        job.delay.raise_to(self._client.deadlines.delay, job.now)
        self.leader = Leader(job, term, self._id, self.state, self._checkpoints, self._client.now)

    def _tell_user(self, coordinator: Coordinator, wait: Wait) -> None:
        for event in coordinator.job.events:
            if event.number > self._events:
                self._events = event.number
                self._client.say(event.text)
        if missing := coordinator.missing():
            wait.notice("The job", missing)
