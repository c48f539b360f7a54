"""A job's state, and its progress through the script: collectives open, and epochs are leased."""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from heteps.config.deadlines import Deadlines, DelayEstimate
from heteps.config.job import JobConfig
from heteps.coordinator.collective_log import CollectiveLog, Run
from heteps.coordinator.collectives import Collective, starts_epoch
from heteps.coordinator.leases.shares import Shares
from heteps.coordinator.leases.sizing import BatchSizer
from heteps.coordinator.leases.stream import BatchStream
from heteps.coordinator.leases.table import EpochRecord, LeaseTable, lease_table_for
from heteps.coordinator.membership.members import Member, Membership
from heteps.coordinator.placement.plan import HeldRows, Plan, check_room_to_move, make_plan
from heteps.coordinator.reporting.gauges import Gauge
from heteps.coordinator.reporting.history import HistoryRecorder
from heteps.errors import Fenced, HetepsError, ProtocolError, listed
from heteps.protocol.messages import training
from heteps.protocol.messages.base import ACK, Ack
from heteps.protocol.messages.leases import Draw, Drawn, RequestLease
from heteps.protocol.messages.local import Choice, Measurement
from heteps.protocol.messages.members import Tally
from heteps.protocol.messages.training import Arrive, EpochSignature, ModelSignature, Payload
from heteps.protocol.status import Checkpoints, JobEvent, Status
from heteps.tables.keys import BUCKETS
from heteps.tables.spec import UNTRAINED, Table

_MOST_EVENTS = 100


class Rollback(NamedTuple):
    """The decision to build all shards from a checkpoint, which stands until they serve again."""

    cause: str = ""  # for the user. Empty if nothing is left to undo, as when a job resumes
    since: float = 0.0
    restart: bool = False  # whether the workers must start again, however little is undone
    model: int | None = None  # go back to the end of this earlier model, and not to the newest checkpoint


@dataclass(eq=False, kw_only=True)
class JobRecord:
    """The attributes of a `Job` that are recorded together, as one entry."""

    identity: str
    lineage: str  # a job that resumes from a checkpoint keeps that of the job that wrote it
    seed: int  # that the launchers give every worker. A job that resumes keeps this too
    leader_id: str = ""  # the instance id of the server that coordinates
    transferee: str | None = None  # and of the one that is to, from now on
    now: float = 0.0
    model: int = -1  # the last collective that declared one. The plan follows
    pushes: int = 0  # the most that any member knows of
    unleased_in_doubt: int = 0  # examples of batches with no lease, which a fault may have kept from some shard
    rollback: Rollback | None = None
    outdated: int = 0  # workers up to this incarnation have passed points of the script that a rollback has undone
    retained: list[int] = field(default_factory=list)  # the earlier models whose last checkpoint is kept
    choice: Choice | None = None  # the last mode that the workers have asked for
    checkpoints: Checkpoints
    no_workers_since: float | None = None  # when the last worker was lost, with work left
    ended: float | None = None
    failure: str | None = None


class Job(JobRecord):
    """All that the coordinator knows of a job.

    A method that returns None in place of a reply means "not yet". `changes` counts the events that can end that wait.
    """

    def __init__(self, config: JobConfig, identity: str) -> None:
        seed = zlib.crc32(identity.encode()) >> 1
        super().__init__(identity=identity, lineage=identity, seed=seed, checkpoints=Checkpoints(config.folder))
        self.config = config
        self.membership = Membership(config.cluster)
        self.plan = Plan()
        self.signature = ModelSignature([], 1)  # of the last model that was declared
        self.sizer = BatchSizer(self.signature)
        self.batch_sizes: dict[str, int] = {}  # the last of each worker, whether it is still here or not
        self.shares = Shares(self.membership)
        self.cut = 0  # in local mode, the consistent cut that waits for the workers to flush
        self.measurements: dict[str, tuple[int, Measurement | None]] = {}  # by instance id, for a collective's mode
        self.measuring = -1  # the collective for which the workers have been told to measure
        self.collectives = CollectiveLog()
        self.epochs: list[LeaseTable] = []
        self.streams: dict[int, BatchStream] = {}
        self.drawn: set[int] = set()  # the streams that have changed since they were recorded
        self.tallies: dict[str, Tally] = {}  # by worker, from the first shard
        self.gauges: defaultdict[str, Gauge] = defaultdict(Gauge)  # by member
        self.history = HistoryRecorder()
        self.delay = DelayEstimate()  # between the servers
        self.events: deque[JobEvent] = deque(maxlen=_MOST_EVENTS)
        self.report: Status | None = None  # of a job that had ended when this coordinator took it over
        self.changes = 0
        self.revision = 0  # grows whenever progress is undone
        self.dirty = False  # whether the reconciler may have something new to do
        self._gathering: Collective | None = None

    @property
    def deadlines(self) -> Deadlines:
        return self.config.deadlines._replace(delay=self.delay.at(self.now))

    @property
    def leader(self) -> Member:
        leader = self.membership.find(self.leader_id)
        assert leader
        return leader

    @property
    def is_local(self) -> bool:
        return self.signature.mode.name == "local"

    @property
    def tables(self) -> list[Table]:
        return self.tables_in(self.model)

    def tables_in(self, model: int) -> list[Table]:
        return self.collectives[model].broadcast.chief.tables if model >= 0 else []

    @property
    def table_bytes(self) -> float:
        """The size of all rows, without backups. Keys hash evenly, so the shards that have reported stand for all."""
        shards = [shard for server in self.membership.servers() for shard in server.statistics.tables]
        return BUCKETS * sum(shard.bytes for shard in shards) / max(sum(shard.buckets for shard in shards), 1)

    def make_plan(self, table_bytes: float = 0.0) -> Plan:
        """The model's next plan, for the servers that are here."""
        rows = HeldRows(self.tables, table_bytes, self.plan)
        return make_plan(self.plan.version + 1, self.model, self.signature, self.membership, self.config, rows)

    def replan(self) -> Plan:
        """The model's next plan, if the servers have room to move the shards there."""
        plan = self.make_plan(self.table_bytes)
        if list(plan.routes) != list(self.plan.routes):
            check_room_to_move(self.plan, plan, self.table_bytes)
        return plan

    @property
    def open_epoch(self) -> LeaseTable | None:
        return self.epochs[-1] if self.epochs and self.epochs[-1].record.result is None else None

    @property
    def unfinished_collective(self) -> Collective | None:
        """The one that waits for the chief's task."""
        return self.collectives[-1] if self.collectives and self.collectives[-1].result is None else None

    def weights_set_since(self, number: int) -> bool:
        """Whether a script has set the weights in this collective or a later one."""
        return any(each.result and each.result.changed for _, each in self.collectives.stored(number))

    @property
    def declaring(self) -> bool:
        """Whether the servers do not have the model's first weights yet."""
        return self.model >= 0 and self.collectives[self.model].result is None

    def changed(self) -> None:
        self.changes += 1
        self.dirty = True

    def note(self, text: str) -> None:
        """Tell the user of a fault, or of what was done about it."""
        self.events.append(JobEvent(self.events[-1].number + 1 if self.events else 1, round(self.now, 3), text))
        self.changed()

    def end(self, failure: str | None = None) -> None:
        if self.ended is None:
            self.ended, self.failure = self.now, failure
            self.changed()

    def roll_back(self, cause: str, *, restart: bool = False, model: int | None = None) -> None:
        """Give up all shards, for those of a checkpoint."""
        if self.config.folder is None:
            raise HetepsError(f"{cause}, and the job has no checkpoints. Run it with --checkpoint-dir or --copies 2.")
        self.rollback, self.plan = Rollback(cause, self.now, restart, model), Plan(self.plan.version + 1)
        self.changed()

    def doubt_last_batches(self, tallies: Iterable[Tally]) -> None:
        """Count a mean batch of each of these workers as in doubt, if they train with no lease to hand it on by."""
        if not any(epoch.record.collective > self.model for epoch in self.epochs[-1:]):
            self.unleased_in_doubt += sum(-(-tally.examples // tally.pushes) for tally in tallies if tally.pushes)

    def is_outdated(self, worker: Member) -> bool:
        """Whether a worker is to start its script again, for work that a rollback has undone and nobody has redone."""
        return 0 < worker.incarnation <= self.outdated and not self.membership.chief_done and self.ended is None

    def arrive(self, worker: Member, arrival: Arrive) -> training.Released | None:
        if arrival.number > len(self.collectives):
            self.end("The first server's journal lacks the job's last steps. Run the job again, to resume it.")
            return None
        if worker.collective < arrival.number < len(self.collectives) and not self.rollback:
            self._allow_more_epochs(worker, arrival)
        if self.rollback:
            return None
        if arrival.number < len(self.collectives):
            collective = self.collectives[arrival.number]
        else:
            collective = self._gathering or Collective(worker.name, arrival.signature, arrival.chief_task)
            self._gathering = collective
        if worker.collective < arrival.number:
            self._compare(worker, collective, arrival)
        if collective is self._gathering or self.ended is not None:
            return None
        if collective.error:
            raise HetepsError(collective.error)
        if self.plan.model != self.model:
            return None
        past = arrival.number < len(self.collectives) - 1
        is_chief = not past and worker is self._chief_for(collective)
        if collective.result is None and not (is_chief and collective.cleared == worker.incarnation):
            return None
        if is_chief:
            collective.heard_by = worker.info.instance_id
        released = training.Released(
            collective.broadcast, collective.result, is_chief, past, bool(collective.checkpoint)
        )
        run = self.collectives.run_of(arrival.number)
        released.period, released.until = len(run.pattern), min(run.stop, len(self.collectives) - 1)
        return released

    def finish_task(self, worker: Member, message: training.FinishTask) -> Ack:
        if message.number >= len(self.collectives):
            raise ProtocolError(f"{worker.name} has finished a task that the job has not given.")
        collective = self.collectives[message.number]
        if collective.result is None:
            if collective.cleared != worker.incarnation:  # it was cleared by an earlier coordinator
                raise Fenced("This member must join again.")
            collective.result = message.result
            self._keep_logs(message.result)
            self.changed()
        return ACK

    def draw(self, worker: Member, message: Draw) -> Drawn:
        if message.stream not in self.streams:
            self.streams[message.stream] = BatchStream.among([w.info.instance_id for w in self.membership.workers()])
        self.drawn.add(message.stream)
        return self.streams[message.stream].draw(worker.info.instance_id, message.sequence)

    def awaited(self, parked: Arrive | RequestLease) -> str:
        """In words, which workers a parked request is waiting for."""
        workers, unfinished = self.membership.workers(), self.unfinished_collective
        if isinstance(parked, RequestLease):
            leases = self.epochs[parked.epoch]
            holders = listed(worker.name for worker in workers if worker.incarnation in leases.holders)
            return f"{holders or 'the other workers'} to finish the {'step' if leases.lock_step else 'epoch'}"
        if behind := [worker.name for worker in workers if worker.collective < parked.number]:
            return f"{listed(behind)} to reach the same point of the script"
        return f"the chief to send its {unfinished.chief_task if unfinished else 'weights'}"

    def complete_collective(self) -> Collective | None:
        """The one that every worker has reached, but for stragglers, and that has yet to open."""
        collective, number = self._gathering, len(self.collectives)
        if collective is None or self._awaits_more():
            return None
        workers = self.membership.workers()
        behind = [worker for worker in workers if worker.collective < number]
        return collective if not (behind and collective.needs_all) and len(behind) < len(workers) else None

    def open_collective(self, collective: Collective) -> None:
        number = len(self.collectives)
        before, chief = self.membership.live_chief(), self.membership.appoint(number)
        assert chief
        if before and before is not chief:
            self.note(f"{chief.name} is now the chief, since {before.name} is slow.")
        self._gathering, self.membership.chief_done = None, False
        self.collectives.append(collective)
        self.changed()
        collective.open(chief, [worker for worker in self.membership.workers() if worker.collective >= number])
        self._keep_logs(collective.broadcast.chief)
        try:
            if isinstance(collective.signature, ModelSignature) and not collective.error:
                self._declare(number, collective.signature)
            elif isinstance(collective.signature, EpochSignature) and collective.opens_epoch and not collective.error:
                self._start_epoch(number, collective.signature)
        except HetepsError as error:
            collective.error = str(error)
        if collective.error:
            collective.result = Payload()
        if collective.broadcast.means and self.epochs:
            self._keep_logs(Payload(logs=self.epochs[-1].record.logs | collective.broadcast.means))

    def restore(self, model: int, runs: list[Run], epochs: list[EpochRecord]) -> None:
        """Take over the progress that a checkpoint or another coordinator has recorded. No lease is out then."""
        collectives = CollectiveLog(runs)
        self.model, self.collectives, self.epochs, self._gathering = model, collectives, [], None
        if model >= 0 and isinstance(signature := collectives[model].signature, ModelSignature):
            self.signature, self.sizer = signature, BatchSizer(signature)
        for record in epochs:
            signature = collectives[record.collective].signature
            assert isinstance(signature, EpochSignature)
            self.epochs.append(lease_table_for(self.signature, len(self.epochs), signature, record))
            self.epochs[-1].forget()

    def size_batches(self) -> None:
        if groups := self.membership.groups():
            self.sizer.admit(groups)
            self.batch_sizes |= self.sizer.sizes

    def _allow_more_epochs(self, worker: Member, arrival: Arrive) -> None:
        """Where a resumed script goes on training and the first run had stopped, forget what that run did next."""
        number, recorded = arrival.number, self.collectives[arrival.number]
        declared = [n for n, each in self.collectives.stored(0, number) if each.declares]
        if not (declared and recorded.checkpoint and recorded.disagreement(worker.name, arrival)):
            return
        end = next((n for n, each in self.collectives.stored(number) if each.declares), len(self.collectives))
        trained = self.collectives.has_trained(number, end)
        ahead = any(other.collective >= number for other in self.membership.workers())
        if trained or ahead or isinstance(arrival.signature, ModelSignature):
            return
        if declared[-1] == self.model:
            self.collectives.truncate(number)
            self.streams = {key: stream for key, stream in self.streams.items() if key <= number}
            self.revision += 1
            self.note(f"The script goes on from where the run that wrote {recorded.checkpoint} had stopped training.")
        elif declared[-1] in self.retained and starts_epoch(arrival.signature):
            self.roll_back("The script has more epochs for an earlier model", restart=True, model=declared[-1])

    def _compare(self, worker: Member, collective: Collective, arrival: Arrive) -> None:
        """Take a worker's first arrival at a collective, and check it against the others'."""
        worker.collective, workers = arrival.number, self.membership.workers
        worker.straggler &= arrival.number < len(self.collectives) - 1
        self.dirty |= collective is not self._gathering or self.open_epoch is not None or not self._awaits_more()
        problem = collective.disagreement(worker.name, arrival)
        if collective is self._gathering:
            collective.payloads[worker.name] = arrival.payload
            collective.error = collective.error or problem
        elif problem and collective.checkpoint and all(other.collective <= worker.collective for other in workers()):
            self.end(
                f"The checkpoint in {self.config.folder} is of another model or script. {problem} "
                "To start afresh, give --checkpoint-dir another folder."
            )
        elif problem:  # a worker that has joined late must not bring the job down
            self.membership.set_state(worker, "left")
            if not workers() and not self.membership.chief_done:
                self.no_workers_since = self.now
            self.note(f"{worker.name} was turned away: its script differs.")
            raise HetepsError(problem)
        elif collective.checkpoint and self.model == arrival.number == len(self.collectives) - 1:
            # Nothing was trained with the data that the checkpoint describes, so the first worker's replaces it.
            first = all(other is worker or other.collective < arrival.number for other in workers())
            if first:
                collective.broadcast.chief.sample = arrival.payload.sample
                self.changed()

    def _awaits_more(self) -> bool:
        """Whether a worker that is no straggler has yet to reach the next collective."""
        number = len(self.collectives)
        return self.membership.any_worker(lambda worker: worker.collective < number and not worker.straggler)

    def _chief_for(self, collective: Collective) -> Member | None:
        members = self.membership
        if not members.live_chief() and (collective.result is None or not members.chief_done):
            members.appoint()
            self.changed()
        return members.live_chief()

    def _declare(self, number: int, signature: ModelSignature) -> None:
        _check_declaration(signature, self.collectives[number].broadcast.chief, self.tables)
        sizer = BatchSizer(signature)
        sizer.admit(self.membership.groups())
        sizer.check()
        tables, there = self.tables_in(number), {table.id for table in self.tables}
        if dropped := [table.name for table in tables if table.declared_in < number and table.id not in there]:
            raise HetepsError(f"The servers have dropped the table '{dropped[0]}', since the chief no longer had it.")
        make_plan(0, number, signature, self.membership, self.config, HeldRows(tables))  # refuses what does not fit
        self.model, self.signature, self.sizer, self.batch_sizes = number, signature, sizer, dict(sizer.sizes)

    def _start_epoch(self, number: int, signature: EpochSignature) -> None:
        if self.model < 0:
            raise HetepsError("An epoch cannot start while the servers hold no variables. Declare a model first.")
        self.size_batches()
        for old in self.epochs[-2:-1]:
            old.compact()
        self.collectives[number].broadcast.epoch = len(self.epochs)
        record = EpochRecord.starting(number, signature, self.now)
        self.epochs.append(lease_table_for(self.signature, len(self.epochs), signature, record))

    def _keep_logs(self, payload: Payload) -> None:
        if payload.logs is not None and self.epochs:
            self.epochs[-1].record.logs = payload.logs


def _check_declaration(signature: ModelSignature, chief: Payload, held: list[Table]) -> None:
    """Refuse a model from which no shard could be built. `held` are the tables that the servers have now."""
    trained = [table for table in chief.tables if table.optimizer != UNTRAINED]
    named = {0, *(variable.optimizer for variable in signature.variables), *(table.optimizer for table in trained)}
    if not all(0 <= number < len(chief.iterations) for number in named) or not all(table.rule for table in trained):
        raise ProtocolError("A declaration is malformed: it lacks an optimizer that the model needs.")
    if signature.mode.name == "auto" or (signature.mode.name == "local" and trained):
        raise ProtocolError("A declaration is malformed: it has no mode that the servers can run.")
    widths = {table.id: table.width for table in chief.tables}
    if len(widths) < len(chief.tables) or any(widths.get(table.id, table.width) != table.width for table in held):
        raise ProtocolError("A declaration is malformed: two different tables have the same id.")
