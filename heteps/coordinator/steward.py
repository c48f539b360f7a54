"""What the coordinator has the servers do next. Each task follows from the job's state, so any can start over."""

from heteps.coordinator import record, shards
from heteps.coordinator.cut import cut
from heteps.coordinator.job import Job
from heteps.coordinator.ledger import Ledger
from heteps.coordinator.membership import Member, listed
from heteps.coordinator.orders import OrderFailed, Orders, Task
from heteps.coordinator.plan import Plan, basis_of, check_room_to_move, draw_up
from heteps.errors import HetepsError
from heteps.message import Header

_CUT_SECONDS = 1.0
_MOST_DOUBLINGS = 6
_LAST_TRIES = 3  # at a checkpoint that somebody waits for
_RECOVERY_TRIES = 5


class Steward:
    def __init__(self, job: Job, term: int, *, unsure: bool) -> None:
        self._job, self._members, self._term = job, job.membership, term
        self.orders = Orders(term, job.changed)
        self._unsure = unsure  # of what the servers hold, and of which leases are out
        self._failures = 0  # tasks in a row that have come to nothing
        self._since, self._not_before = job.now, 0.0
        self._due = job.now + job.policy.every
        self._saved_model = job.model if job.checkpoints["resumed_from"] else -1
        self._saved_calls = len(job.calls) if job.checkpoints["resumed_from"] else 0
        self._attempts = 0  # at checkpoints
        self._concluded = 0  # the last attempt that is over, for better or worse
        self._writing: int | None = None
        self._outcome: Header = {}
        self._requests: dict[str, int] = {}  # for checkpoints: the attempt that satisfies each
        self._saved: tuple[int, int] | None = None  # pushes and calls, in the last checkpoint

    def unsettle(self) -> None:
        self.orders.cancel()
        self._unsure, self._failures, self._not_before = True, 0, 0.0
        self._job.changed()

    def save(self, key: str) -> Header | None:
        """Answered once a checkpoint that began after the request is over."""
        job = self._job
        if job.policy.folder is None or job.ended is not None or job.model < 0 or job.declaring:
            return {}
        if key not in self._requests:
            self._requests[key], self._not_before = self._attempts + 1, 0.0
            job.stirred = True
        return {} if self._concluded >= self._requests[key] else None

    def saved(self, outcome: Header) -> None:
        self._outcome = outcome
        self._job.changed()

    def advance(self) -> None:
        job = self._job
        if job.ended is None and self._members.started and not job.heir:
            if ledger := job.open_pass:
                job.review_pass(ledger)
            while job.ended is None and not self.orders.busy and (task := self._next()):
                self.orders.start(self._guarded(task), job.now)

    def _next(self) -> Task[None] | None:
        job, ledger, duty = self._job, self._job.open_pass, self._job.open_duty
        if job.heir or not self._members.with_token(job.home):
            return None
        if self._unsure:
            return self._recover()
        if self._writing and self._outcome.get("snapshot") == self._writing:
            return self._conclude_checkpoint()
        if job.plan.model != job.model:
            return None if self._writing else shards.place(job)
        if ledger and (ledger.drained or ledger.orphans):
            return self._settle(ledger)
        if duty and (chief := self._members.appoint()) and duty.cleared != chief.incarnation:
            return self._clear(chief)
        if not (duty and duty.duty == "weights") and not self._writing and (chore := self._chore()):
            return chore
        if not ledger and not duty and job.open_next():
            return _nothing()
        idle = not (self._writing or self._members.workers() or job.workers_may_come)
        return self._end() if idle and self.save(f"the end, after {self._members.incarnations}") is not None else None

    def _end(self) -> Task[None]:
        """An epoch that the workers have left is closed only now, so that the last checkpoint has it open."""
        job = self._job
        if ledger := job.open_pass:
            reports = yield from shards.settle(job)
            if self._members.workers():  # one has come meanwhile
                return
            ledger.abandon()
            ledger.settle(reports, job.now, takers=False)
        job.end()

    def _chore(self) -> Task[None] | None:
        job, members = self._job, self._members
        draining = [server for server in members.servers() if server.state == "draining"]
        if any(server.token == job.home for server in draining) and basis_of(members):
            return self._hand_over(max(basis_of(members), key=lambda server: server.seen))
        empty = [server for server in draining if server.name not in job.plan.held() and server.token != job.home]
        if empty and self._found_by_all():
            return self._dismiss(empty)
        if job.now < self._not_before or job.model < 0:
            return None
        asked = self._concluded < max(self._requests.values(), default=0)
        urgent = asked or self._saved_model != job.model
        if job.policy.folder is not None and (urgent or job.rewritten(self._saved_calls)):
            return self._checkpoint(last=asked)
        if list(job.plan.basis) != [server.incarnation for server in basis_of(members)]:
            return self._reshape()
        return self._checkpoint(last=False) if job.policy.folder is not None and job.now >= self._due else None

    def _found_by_all(self) -> bool:
        """A server that has handed over the job may be the only one that some worker knows. It points the way."""
        late = self._job.now - self._since > self._job.policy.deadlines.silence
        return late or all(worker.seen > self._since for worker in self._members.workers())

    def _guarded(self, task: Task[None]) -> Task[None]:
        """A server that fails at an order may be about to be found dead. Anything else that fails ends the job."""
        try:
            yield from task
        except OrderFailed as error:
            self._unsure, self._failures = True, self._failures + 1
            if self._failures >= _RECOVERY_TRIES:
                self._job.end(str(error))
            yield self._job.policy.deadlines.control
        except HetepsError as error:
            self._job.end(str(error))

    def _recover(self) -> Task[None]:
        """Nothing that is in flight may arrive, since nobody knows which leases it belongs to."""
        job = self._job
        if job.plan.routes:
            for worker in self._members.workers():
                self._members.renew(worker)
        if ledger := job.open_pass:
            ledger.forget()
        if job.declaring or job.plan.model != job.model:
            yield from shards.place(job)
        elif job.model >= 0:
            lost = job.lost_updates
            yield from shards.recover(job)
            self._due = job.now if job.lost_updates != lost else self._due
        self._unsure = False

    def _settle(self, ledger: Ledger) -> Task[None]:
        job, whole, orphans = self._job, ledger.drained, ledger.take_orphans()
        reports = yield from shards.settle(job)
        if whole:
            ledger.settle(reports, job.now, takers=bool(job.takers(ledger)) or not self._members.workers())
        else:
            ledger.refill(reports, orphans)

    def _clear(self, chief: Member) -> Task[None]:
        """An old chief may still be sending its weights, so it is fenced before the new one starts."""
        call, incarnation = self._job.calls[-1], chief.incarnation
        yield from shards.settle(self._job)
        call.cleared = incarnation

    def _hand_over(self, heir: Member) -> Task[None]:
        """It cannot be taken back, since the heir may have taken over unheard. So the heir must answer first."""
        yield {heir.name: {"op": "report"}}
        if heir.state == "joined":
            self._job.heir = heir.token

    def _dismiss(self, servers: list[Member]) -> Task[None]:
        for server in servers:
            server.state = "left"
        self._job.note(f"{listed(server.name for server in servers)} is drained, and leaves.")
        yield {}

    def _reshape(self) -> Task[None]:
        job, old = self._job, self._job.plan
        try:
            plan = draw_up(old.version + 1, job.model, job.terms, self._members, job.policy)
            if list(plan.routes) == list(old.routes):
                job.plan = old._replace(basis=plan.basis, summaries=plan.summaries)
                return
            check_room_to_move(old, plan)
        except HetepsError as error:
            self._stay(old, error)
            return
        started = job.now
        if (state := (yield from self._cut())) is None:
            return
        try:
            yield from shards.move(job, plan, state)
        except OrderFailed as error:
            job.note(f"The shards could not move, and will be tried again. {error}")
            yield from shards.publish(job, job.plan)
            self._back_off()
            return
        self._failures, copied = 0, ", each with a copy" if plan.routes[0].copy else ""
        owners = listed(route.owner.name for route in plan.routes)
        job.note(f"The shards are now on {owners}{copied}. Pushes were held for {job.now - started:.2f} s.")

    def _stay(self, plan: Plan, why: HetepsError) -> None:
        for server in self._members.servers():
            server.state = "joined"
        self._job.plan = plan._replace(basis=[server.incarnation for server in basis_of(self._members)])
        self._job.note(f"The shards stay where they are. {why}")

    def _checkpoint(self, *, last: bool) -> Task[None]:
        job = self._job
        self._attempts += 1
        if (state := (yield from self._cut())) is None:
            if last and (self._failures >= _LAST_TRIES or not self._members.workers()):
                self._record({"error": "The shards do not agree, since a worker was lost in the middle of a push."})
            return
        self._failures, self._due, self._saved_model = 0, job.now + job.policy.every, job.model
        self._saved_calls = len(job.calls)
        if (mark := (state["pushes"], len(job.calls))) == self._saved:
            self._concluded = self._attempts
            yield from shards.to_owners(job, {"op": "release"})
            return
        key, content = self._term << 32 | self._attempts, record.checkpoint_of(job, state)
        yield from shards.to_owners(job, {"op": "release", "snapshot": key})
        order = {"op": "save", "snapshot": key, "state": content, "variables": job.terms["variables"]}
        yield {shards.home_of(job).name: order | {"sources": shards.sources_of(job, key)}}
        self._writing, self._saved = key, mark

    def _conclude_checkpoint(self) -> Task[None]:
        self._writing = None
        self._record(self._outcome)
        yield from shards.to_owners(self._job, {"op": "release"})

    def _record(self, outcome: Header) -> None:
        job, error = self._job, outcome["error"]
        if error and error != job.checkpoints["error"]:
            job.note(f"A checkpoint could not be written, and the last good one stays. {error}")
        if error:
            self._saved = None
        job.checkpoints = job.checkpoints | {"written": job.checkpoints["written"] + (not error), "error": error}
        self._concluded = self._attempts

    def _cut(self) -> Task[Header | None]:
        state = yield from cut(self._job, _CUT_SECONDS * 2 ** min(self._failures, _MOST_DOUBLINGS))
        if state is None:
            self._back_off()
        return state

    def _back_off(self) -> None:
        self._not_before = self._job.now + _CUT_SECONDS * 2 ** min(self._failures, _MOST_DOUBLINGS)
        self._failures += 1


def _nothing() -> Task[None]:
    yield {}
