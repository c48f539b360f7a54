"""The control loop that derives, from a job's state, what the servers are to do next."""

from heteps.coordinator import leasing, rollback, shard_tasks
from heteps.coordinator.checkpoint_scheduler import CheckpointScheduler
from heteps.coordinator.commands import CommandFailed, Commands, Task
from heteps.coordinator.job import Job
from heteps.coordinator.leases.table import LeaseTable
from heteps.coordinator.membership.members import Member
from heteps.coordinator.placement.plan import with_backups_added
from heteps.coordinator.quiescer import Quiescer
from heteps.errors import HetepsError, listed
from heteps.protocol.messages.commands import Ping

_RECOVERY_TRIES = 5


class Reconciler:
    """The coordinator's control loop. It runs one task at a time, and any task may be cancelled and derived again."""

    def __init__(self, job: Job, term: int) -> None:
        self._job, self._members = job, job.membership
        self.commands = Commands(term, job.changed)
        self._needs_recovery = job.model >= 0  # it is not known what the servers hold, and which leases are out
        self._failures = 0  # tasks in a row that a server has failed at
        self._since = job.now
        self._quiescer = Quiescer(job, term)
        self.checkpoints = CheckpointScheduler(job, term, self._quiescer)

    def restart(self) -> None:
        """Cancel the running task and recover, since a server has gone."""
        self.commands.cancel()
        self._job.cut = 0
        self._needs_recovery, self._failures = True, 0
        self._quiescer.reset()
        self._job.changed()

    def advance(self) -> None:
        job = self._job
        if job.ended is None and self._members.started and not job.transferee:
            if leases := job.open_epoch:
                leasing.review(job, leases, serving=not self.commands.busy)
            while job.ended is None and not self.commands.busy and (task := self._next()):
                self.commands.start(self._guarded(task), job.now)

    def _next(self) -> Task[None] | None:
        job, leases, unfinished = self._job, self._job.open_epoch, self._job.unfinished_collective
        if job.transferee or not self._members.find(job.leader_id):
            return None
        if self._needs_recovery:
            return self._recover()
        if self.checkpoints.written:
            return self.checkpoints.conclude()
        if job.rollback:
            return None if self.checkpoints.busy else rollback.restore(job, job.rollback)
        if job.plan.model != job.model:
            return None if self.checkpoints.busy else shard_tasks.place(job)
        if leases and (leases.drained or leases.orphans):
            return self._settle(leases)
        if unfinished and (chief := self._members.appoint()) and unfinished.cleared != chief.incarnation:
            return self._clear(chief)
        assigning = unfinished and unfinished.chief_task == "weights"
        if not assigning and not self.checkpoints.busy and (task := self._maintenance()):
            return task
        if not leases and not unfinished and (collective := job.complete_collective()):
            if collective.declares and not self.checkpoints.retain():
                return None
            job.open_collective(collective)
            return self._next()
        workers_may_come = job.no_workers_since is not None or self._members.expected
        if self.checkpoints.busy or self._members.has_workers or workers_may_come:
            return None
        return self._end() if self.checkpoints.finish() else None

    def _end(self) -> Task[None]:
        """An epoch that the workers have left is closed only now, so that the last checkpoint has it open."""
        job = self._job
        if leases := job.open_epoch:
            reports = yield from shard_tasks.settle(job)
            if self._members.workers():  # one has come meanwhile
                return
            leases.abandon()
            leases.settle(reports, job.now, takers=False)
        job.end(self.checkpoints.failure_at_end())

    def _maintenance(self) -> Task[None] | None:
        """Draining, moving shards and checkpoints."""
        job, available = self._job, self._members.available_servers()
        draining = [server for server in self._members.servers() if server.state == "draining"]
        if job.leader in draining and available:
            return self._transfer_leadership(max(available, key=lambda server: server.seen))
        empty = [server for server in draining if server.name not in job.plan.held() and server is not job.leader]
        if empty and self._found_by_all():
            return self._dismiss(empty)
        if self._quiescer.backing_off or job.model < 0:
            return None
        if self.checkpoints.urgent:
            return self.checkpoints.begin()
        if list(job.plan.server_set) != [server.incarnation for server in available]:
            return self._rebalance()
        return self.checkpoints.begin() if self.checkpoints.due else None

    def _found_by_all(self) -> bool:
        """Whether every worker has found this leader. The last one may be the only server that some worker knows."""
        late = self._job.now - self._since > self._job.config.deadlines.silence
        return late or all(worker.seen > self._since for worker in self._members.workers())

    def _guarded(self, task: Task[None]) -> Task[None]:
        """A server that fails at a command may be about to be found dead. Anything else that fails ends the job."""
        try:
            yield from task
        except CommandFailed as error:
            self._needs_recovery, self._failures = True, self._failures + 1
            if self._failures >= _RECOVERY_TRIES:
                self._job.end(str(error))
            yield self._job.config.deadlines.control
        except HetepsError as error:
            self._job.end(str(error))

    def _recover(self) -> Task[None]:
        """Every worker is fenced first, since nobody knows which leases the pushes in flight belong to."""
        job = self._job
        if job.plan.routes:
            for worker in self._members.workers():
                self._members.renew(worker, keep_steps=True)
        if leases := job.open_epoch:
            leases.forget()
            if job.is_local and job.plan.routes:
                leases.await_flush(taker.incarnation for taker in leasing.takers(job, leases))
        if job.model >= 0 and not job.rollback:
            yield from shard_tasks.place(job) if job.declaring else shard_tasks.recover(job)
        self._needs_recovery, self._failures = False, 0

    def _settle(self, leases: LeaseTable) -> Task[None]:
        job, whole, orphans = self._job, leases.drained, leases.take_orphans()
        reports = yield from shard_tasks.settle(job)
        if whole:
            leases.settle(reports, job.now, takers=bool(leasing.takers(job, leases)) or not self._members.workers())
        else:
            leases.refill(reports, orphans)

    def _clear(self, chief: Member) -> Task[None]:
        """Let a new chief do its task. The old one may still be sending its weights, so it is fenced first."""
        collective, incarnation = self._job.collectives[-1], chief.incarnation
        yield from shard_tasks.settle(self._job)
        collective.cleared = incarnation

    def _transfer_leadership(self, transferee: Member) -> Task[None]:
        """The transferee must answer first: a transfer cannot be taken back, since it may have succeeded unheard."""
        yield {transferee.name: Ping()}
        if transferee.state == "joined":
            self._job.transferee = transferee.info.instance_id

    def _dismiss(self, servers: list[Member]) -> Task[None]:
        for server in servers:
            self._members.set_state(server, "left")
        self._job.note(f"{listed(server.name for server in servers)} is drained, and leaves.")
        yield {}

    def _rebalance(self) -> Task[None]:
        """Place the shards afresh, since the set of servers has changed."""
        job, old = self._job, self._job.plan
        try:
            plan = job.replan()
            if list(plan.routes) == list(old.routes):
                job.plan = old._replace(server_set=plan.server_set, summaries=plan.summaries)
                return
        except HetepsError as error:
            for server in self._members.servers():  # none of them can be drained
                self._members.set_state(server, "joined")
            job.plan = old._replace(server_set=[server.incarnation for server in self._members.available_servers()])
            job.note(f"The shards stay where they are. {error}")
            yield from self._add_backups()
            return
        paused = job.now
        if (state := (yield from self._quiescer.quiesce(to_move=True))) is None:
            yield from self._add_backups()
            return
        cut = job.now
        try:
            yield from shard_tasks.move(job, plan, state)
        except CommandFailed as error:
            job.note(f"The shards could not move, and will be tried again. {error}")
            yield from shard_tasks.publish(job, job.plan)
            self._quiescer.back_off()
            return
        self._quiescer.reset()
        copied = ", each with a copy" if plan.routes[0].backup else ""
        primaries = listed(dict.fromkeys(route.primary.name for route in plan.routes))
        held = f"The pushes under way took {cut - paused:.2f} s to finish, and all were held for {job.now - cut:.2f} s."
        job.note(f"The shards are now on {primaries}{copied}. {held}")

    def _add_backups(self) -> Task[None]:
        """Shards that cannot be placed afresh just now must not go without backups meanwhile."""
        job = self._job
        if job.config.copies > 1 and not job.plan.routes[0].backup:
            plan = with_backups_added(job.plan, job.signature, self._members, job.config, job.table_bytes)
            if plan and (yield from shard_tasks.add_backups(job, plan)):
                job.note("The shards stay where they are for now, each with a copy.")
