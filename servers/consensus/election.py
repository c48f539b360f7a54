"""A server's role in Raft, with leadership transfer. The leader is the server that coordinates the job.

See Ongaro, "Consensus: Bridging Theory and Practice", 2014, chapters 3 and 4. Unlike there, followers poll the leader,
which never calls them.
"""

from collections.abc import Callable, Collection, Container
from contextlib import suppress
from typing import Any

from heteps.config.job import JobConfig
from heteps.coordinator import record, rollback, saved_job
from heteps.coordinator.coordinator import Coordinator, Handler
from heteps.coordinator.job import Job
from heteps.errors import HetepsError, JobEnded, JobFailed, OtherJob
from heteps.protocol.coordinator_client import CoordinatorClient, Wait
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.base import Context, Request, Respond
from heteps.protocol.messages.members import GetSeed, Join
from heteps.protocol.messages.raft import Entries, Follow, Locate, Location, RequestVote, StateDiff
from heteps.protocol.status import Status
from heteps.servers.agent import ServerAgent
from heteps.servers.checkpoints.writer import CheckpointWriter
from heteps.servers.consensus.leader import NOT_LEADER, Leader
from heteps.servers.consensus.replicated_state import ReplicatedState
from heteps.servers.consensus.voter import Voter

TICK_SECONDS = 0.05
_MARGIN_SECONDS = 2.0  # before a job that nobody joins would fail


class Election:
    """A server as follower, as candidate or, while it has a `leader`, as leader."""

    def __init__(self, client: CoordinatorClient, checkpoints: CheckpointWriter, agent: ServerAgent) -> None:
        self._client, self._checkpoints, self._agent = client, checkpoints, agent
        self._id = client.instance_id
        self.leader: Leader | None = None
        self.last_status: Status | None = None  # from when it last was the leader
        self.state = ReplicatedState()
        self.voter = Voter(client, self.state, lambda: self.leader is not None, self.step_down)
        self.callers: Callable[[], Container[str]] = tuple  # the instance ids of processes that are connected here
        self._changed = self.state.applied, client.now()  # the state's position, and when that was first seen
        self._journal: Entries = {}  # of a job that this server may have been in, before a restart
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
            self.last_status = leader.coordinator.status()
            self.voter.hear_leader()
            leader.step_down()

    def on_locate(self, request: Request[Locate], respond: Respond[Location]) -> None:
        self._check_job(request.context)
        is_leader = bool(self.leader and self.leader.answers(request.context.instance_id))
        if self.leader:
            self.leader.coordinator.hear(request.context.instance_id, request.context.unreachable)
        pointer = None if self.leader else self._client.coordinator
        if request.message.server and not self.leader:
            self.voter.hear_newcomer(request.message.server)
        joined = self._client.job is not None
        respond(Location(is_leader, self.voter.term, self._agent.info.address, self._id, pointer, joined))

    def on_request_vote(self, request: Request[RequestVote], respond: Respond[bool]) -> None:
        self._check_job(request.context)
        respond(self.voter.vote(request.context.instance_id, request.message))

    def on_follow(self, request: Request[Follow], respond: Respond[StateDiff]) -> None:
        self._check_job(request.context)
        self.voter.observe_term(request.message.term)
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
        self.state.entries, self.voter.term, self.last_status = entries, term, None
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
        return self.voter.silence > max(timeout - _MARGIN_SECONDS, timeout / 2) and self._has_finished()

    def _transferred(self, leader: Leader) -> Coroutine[bool]:
        self._client.announced = leader.coordinator.addresses()
        with suppress(HetepsError):
            return (yield from self._client.locate()) is not None
        return False

    def _follow(self) -> Coroutine[bool]:
        """Poll the leader once, and campaign if that is due. Returns whether the leader has answered."""
        voter = self.voter
        poll = Follow(voter.term, self.state.applied, self.state.received, self._agent.busy)
        diff = yield from self._client.attempt(poll)
        if not isinstance(diff, StateDiff) or diff.end.term < voter.term or self.leader:
            yield from self._miss_leader()
            return False
        voter.observe_term(diff.end.term)
        voter.hear_leader()
        job = record.JOB.get(self.state.entries) if self.state.receive(diff) else None
        if job and job.transferee == self._id and (yield from voter.take_over()):
            self._take_office()
        return True

    def _miss_leader(self) -> Coroutine[None]:
        """Campaign if the leader has been silent for long enough, or take the job's end if this server has that."""
        voter, job = self.voter, record.JOB.get(self.state.entries)
        if job is None:
            return
        ended = job.ended is not None
        if ended and voter.silence > self._client.deadlines.silence:
            self._client.job_end = JobFailed(job.failure) if job.failure else JobEnded("The job has ended.")
            return
        # After the end, all that is left for a leader is to tell those that lack it.
        if voter.is_member and voter.timed_out and (voter.is_ahead or not ended) and (yield from voter.campaign()):
            self._take_office()
        can_roll_back = record.VOTERS.get(self.state.entries) and record.CONFIG.of(self.state.entries).folder
        if can_roll_back and voter.timed_out and not ended and (gone := (yield from voter.campaign_by_force())):
            self._take_office(gone)

    def _take_office(self, gone: Collection[str] = ()) -> None:
        """Lead the term that it has won. The voters that are `gone` after an election by force were a majority."""
        age = self._client.now() - self._changed[1] if self.state.applied == self._changed[0] else 0.0
        job = record.job_from(self.state.entries, age)
        if gone:
            rollback.give_up_majority(job, gone)
            self.state.entries |= record.VOTERS.entry([])
        self._become_leader(job, self.voter.term)

    def _become_leader(self, job: Job, term: int) -> None:
        self.voter.claim_term(term)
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
