"""Raft's leader, which runs the job's coordinator."""

import math
from collections import deque
from collections.abc import Container
from contextlib import suppress
from typing import Any

from heteps.config.deadlines import PARK_SECONDS
from heteps.coordinator import record
from heteps.coordinator.coordinator import Answers, Coordinator
from heteps.coordinator.job import Job
from heteps.errors import HetepsError, Moved
from heteps.protocol.effects import Now
from heteps.protocol.messages.base import Answer, Failure, Respond
from heteps.protocol.messages.raft import Entries, Follow, LogPosition, StateDiff
from heteps.servers.checkpoints.writer import CheckpointWriter
from heteps.servers.consensus.replicated_state import ReplicatedState

NOT_LEADER = Failure.of(Moved("This server does not coordinate the job."))
_REOPEN_SECONDS = 0.5


class Leader:
    """The leader of one term. No answer of its coordinator leaves before the state that it rests on is committed.

    With `--copies 2`, committed means that a majority of the voters has it. Otherwise there are no voters, and a
    write is committed at once. With checkpoints it is also in the journal, for servers that restart.
    """

    def __init__(
        self, job: Job, term: int, own_id: str, state: ReplicatedState, checkpoints: CheckpointWriter, now: Now
    ) -> None:
        self._job, self._id, self._state, self._checkpoints, self._now = job, own_id, state, checkpoints, now
        self.coordinator = Coordinator(job, term, own_id, now())
        self._recorder = record.Recorder(job)
        self._since = self._tried = self._ticked = now()
        self._uncommitted: deque[tuple[int, Respond[Any], Answer[object]]] = deque()  # each with the index it waits for
        self._followers: dict[Respond[StateDiff], tuple[LogPosition, float]] = {}  # their parked polls
        self._match_index: dict[str, int] = {}
        self._heard: dict[str, float] = {}
        self._journalled = False
        self._end_index = math.inf  # of the write that has the job's end
        self._voters = record.VOTERS.get(state.entries) or []
        state.begin_term(term)
        self._voters_index = state.applied.last_index + 1  # they may change again once this is committed
        self._committed = 0
        self._open_folder()
        self.commit([], review=True)

    @property
    def transferring(self) -> bool:
        """Whether it has chosen a transferee, and only waits for that to fetch the record and take over."""
        return self._job.transferee is not None

    @property
    def lost_quorum(self) -> bool:
        """Whether a majority has been silent for so long that it may have elected another leader."""
        now, timeout = self._ticked, self._job.deadlines.bulk
        found = self._since + self._job.config.deadlines.silence  # by when the followers have found a new leader
        near = [v for v in self._voters if v == self._id or now - self._heard.get(v, found) <= timeout]
        return bool(self._voters) and 2 * len(near) <= len(self._voters) and self._job.ended is None

    def answers(self, instance_id: str) -> bool:
        """During a transfer it answers only the transferee, which must still be able to find it."""
        return self._job.transferee in (None, instance_id)

    def serve_follower(self, follower: str, poll: Follow, respond: Respond[StateDiff]) -> None:
        self.coordinator.hear(follower, busy=poll.busy)
        self._heard[follower] = self._now()
        if poll.applied.term == self._state.applied.term:
            self._match_index[follower] = max(poll.applied.last_index, self._match_index.get(follower, 0))
        self._followers[respond] = poll.received, self._now()
        self.commit([], review=True)

    def tick(self, connected: Container[str] = ()) -> None:
        now = self._now()
        gap, self._ticked = now - self._ticked, now
        if gap > self._job.config.deadlines.standstill:  # this server has stood still, and could hear nobody
            self._since, self._heard = self._since + gap, {v: min(at + gap, now) for v, at in self._heard.items()}
        if not self.transferring:
            if now - self._tried > _REOPEN_SECONDS:
                self._open_folder()
            self.commit(self.coordinator.tick(now, connected), review=True)
        heartbeat = min(PARK_SECONDS, self._job.config.deadlines.control / 5)  # well short of the election timeout
        self._answer_followers([respond for respond, (_, at) in self._followers.items() if now - at >= heartbeat])

    def step_down(self) -> None:
        waiting = [*self.coordinator.take_parked(), *(each[1] for each in self._uncommitted), *self._followers]
        self._uncommitted, self._followers = deque(), {}
        self._checkpoints.close()
        for respond in waiting:
            respond(NOT_LEADER)

    def commit(self, answers: Answers, *, review: bool = False) -> None:
        """Write what has changed in the job, and send the answers whose writes are committed.

        Most requests change nothing, and need no look at the followers. `review` asks for one all the same.
        """
        if changes := self._recorder.changes():
            self._write(changes | record.TERM.entry(self._state.applied.term))
        if review := review or bool(changes):
            if self._job.ended is not None:
                self._end_index = min(self._end_index, self._state.applied.last_index)
            self._reconfigure()
            self._committed = self._commit_index()
        self._uncommitted.extend((self._state.applied.last_index, respond, answer) for respond, answer in answers)
        while self._uncommitted and self._uncommitted[0][0] <= self._committed:
            _, respond, answer = self._uncommitted.popleft()
            respond(answer)
        if review and (self._voters or self.transferring):  # otherwise the followers can wait for their next heartbeat
            self._answer_followers([r for r, (at, _) in self._followers.items() if at != self._state.applied])
        if self.transferring:
            self._checkpoints.close()
            for respond in self.coordinator.take_parked():
                respond(NOT_LEADER)

    def _answer_followers(self, due: list[Respond[StateDiff]]) -> None:
        for respond in due:
            respond(self._state.diff(self._followers.pop(respond)[0], self.coordinator.addresses()))

    def _commit_index(self) -> int:
        job, own = self._job, self._state.applied.last_index
        indices = sorted(own if voter == self._id else self._match_index.get(voter, 0) for voter in self._voters)
        majority = indices[(len(indices) - 1) // 2] if indices else own
        # Once the job's end is committed, the voters leave. One that is lost at that moment is not replaced.
        late = job.ended is not None and job.now - job.ended > job.config.deadlines.bulk
        return own if majority >= self._end_index or late else majority

    def _reconfigure(self) -> None:
        """Make the voters follow the live servers, one change at a time, so that any two majorities meet."""
        members, voters = self._job.membership, self._voters
        if self._job.config.copies == 1 or not members.started or self._job.ended is not None:
            return
        wanted = [server.info.instance_id for server in members.servers()]
        if set(wanted) == set(voters) or (voters and self._commit_index() < self._voters_index):
            return
        if gone := [voter for voter in voters if voter not in wanted]:
            wanted = [voter for voter in voters if voter != gone[0]]
        elif voters:
            wanted = [*voters, next(server for server in wanted if server not in voters)]
        added = {voter: self._now() for voter in wanted if voter not in voters}
        self._voters, self._heard = wanted, {v: at for v, at in (added | self._heard).items() if v in wanted}
        self._write(record.VOTERS.entry(wanted))
        self._voters_index = self._state.applied.last_index

    def _write(self, entries: Entries) -> None:
        job, changed, folder = self._job, self._state.write(entries), self._checkpoints.folder
        if folder and job.membership.started and (changed or not self._journalled):
            try:
                folder.append_journal(changed if self._journalled else self._state.entries, afresh=not self._journalled)
                self._journalled = True
            except OSError:  # a full disk must not stop training. The next checkpoint reports it
                self._journalled = False
                with suppress(OSError):  # a journal that is behind would mislead
                    folder.append_journal({}, afresh=True)

    def _open_folder(self) -> None:
        """Take the folder of the checkpoints, unless the last leader still has it."""
        self._tried = self._now()
        if self._job.config.folder is not None and not self._checkpoints.folder:
            with suppress(HetepsError):
                self._checkpoints.open(self._job.config.folder)
                self._write({})
