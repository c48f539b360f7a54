"""The shards of one server, and the rules for who may read and write them at the moment."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from heteps.errors import Fenced, Full, HetepsError, Moved, NotFinite, ProtocolError
from heteps.protocol.bounds import BACKUP_LANES
from heteps.protocol.codec import ADMITTED_BYTES
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import Event
from heteps.protocol.memory import TRANSFER_BYTES
from heteps.protocol.messages.base import ACK, Ack, Context, Failure, Request, Respond
from heteps.protocol.messages.commands import EpochReport, Fence, Marks, OpenPlan, PausedShard, PausePushes, SettleEpoch
from heteps.protocol.messages.local import Probe, PushChange
from heteps.protocol.messages.members import Statistics
from heteps.protocol.messages.shards import Assign, AssignRows, Fetch, Push, Replicate, RowCursor, Scanned
from heteps.servers.meter import LoadMeter
from heteps.servers.shard.replication import Backup, ReplicationLog
from heteps.servers.shard.shard import Shard
from heteps.servers.stores.base import Store
from heteps.tables.chunks import read_chunk

T = TypeVar("T")


class ShardSet:
    """The primaries and backups that one server holds under the current plan.

    New shards are staged beside the old ones, and take their place when a plan opens that has them. A request
    that may not be served yet is held, and not refused, so that its sender need not upload it again.
    `serve` and `admit` need only the lock of the request's shard, and every other method those of all.
    """

    def __init__(self, client: CoordinatorClient) -> None:
        self._client, self.meter = client, LoadMeter(client.now)
        self.appended = [Event() for _ in range(BACKUP_LANES)]  # each is set when a log has an entry to send
        self._held: dict[Respond[Any], tuple[Request[Any], Callable[[], None]]] = {}  # each with its next attempt
        self.logs: dict[int, ReplicationLog] = {}  # of the primaries that have backups
        self._not_finite, self._culprit = 0, ""
        self.clear()

    def clear(self) -> None:
        self._close_logs()
        self._plan = self._generation = 0
        self._shards: dict[int, Shard] = {}
        self._staged: tuple[int, Mapping[int, Shard]] = 0, {}
        self._marks: dict[int, Marks] = {}  # of each primary
        self._backups: dict[int, Backup] = {}
        self._allowed: Marks | None = None  # while pushes are paused, the marks up to which they still pass
        self._cut = 0  # and in local mode, the cut that is being made
        self._snapshot: tuple[int | None, dict[int, list[Store]]] = None, {}
        self._fence(Fence())
        self.release()

    def message_limit(self) -> int:
        """The most bytes that a request and its reply can rightly have."""
        return max([2 * TRANSFER_BYTES, *(shard.step_bytes for shard in list(self._shards.values()))])

    def primaries(self) -> dict[int, Shard]:
        return {index: self._shards[index] for index in self._marks}

    def passes(self, request: Request[Any]) -> bool:
        """Whether a worker's request may be served now. It raises a refusal, and needs neither buffers nor a lock."""
        sender, push, allowed = request.context, request.message, self._allowed
        self._addressed(self._marks, sender)
        if self._is_fenced(sender.incarnation):
            raise Fenced(f"{sender.name} has been lost or replaced, so its request is refused.")
        if (log := self.logs.get(sender.shard)) and log.broken:
            raise Moved("The shard's copy does not answer.")
        if log and log.stuck_since is not None:
            return False
        if isinstance(push, PushChange):
            return not (log and log.full) and (allowed is None or push.cut < self._cut)
        if not isinstance(push, Push):
            return True
        key, mark = _mark(push, sender)
        return not (log and log.full) and (allowed is None or (key in allowed and mark <= allowed[key]))

    def admit(self, request: Request[Push | PushChange], respond: Respond[Ack]) -> None:
        """Answer the header of a large push once its buffers may be sent."""
        if self.passes(request):
            respond(ACK)
        else:
            self._held[respond] = request, partial(self.admit, request, respond)

    def release(self) -> None:
        """Try the held requests again, in the order of their arrival."""
        held, self._held = self._held, {}
        for respond, (_, attempt) in held.items():
            try:
                attempt()
            except HetepsError as error:
                respond(Failure.of(error))

    def withdraw(self, respond: Respond[Any]) -> None:
        """Forget a held request, whose buffers are about to be reused."""
        self._held.pop(respond, None)

    def refuse_held(self) -> None:
        """Send the held requests back, since this server has lost the coordinator, and the plan may have changed."""
        held, self._held = self._held, {}
        for respond in held:
            respond(Failure.of(Moved("The server has lost its coordinator.")))

    def close(self) -> None:
        """Answer all that waits, since the server stops."""
        self._close_logs()
        self.refuse_held()

    def serve(self, handler: Callable[[Shard, Request[Any]], T], request: Request[Any], respond: Respond[T]) -> None:
        """Give a worker's request to its shard, and answer once any backup has it too."""
        if not self.passes(request):
            self._held[respond] = request, partial(self.serve, handler, request, respond)
            return
        sender, push = request.context, request.message
        shard, marks, log = self._shards[sender.shard], self._marks[sender.shard], self.logs.get(sender.shard)
        pushes = shard.pushes
        try:
            reply = handler(shard, request)
        except NotFinite:
            self._not_finite, self._culprit = self._not_finite + 1, sender.name
            raise
        except Full as error:
            advice = "Add a server or raise `memory`, or give the tables max_rows or max_age."
            raise Full(f"{self._client.who} is full, and can take no more rows. {error} {advice}") from None
        if isinstance(push, Push):
            key, mark = _mark(push, sender)
            marks[key] = max(mark, marks.get(key, mark))
        if log:
            writes = isinstance(push, Assign | AssignRows) or shard.pushes != pushes  # a resent push does not
            log.append(request if writes else None, respond, reply)
        else:
            respond(reply)

    def replicate(self, request: Request[Replicate], respond: Respond[Ack]) -> None:
        """Give an entry to its backup. One that has overtaken those before it is held until they have come."""
        backup = self._addressed(self._backups, request.context)
        if backup.is_early(request.message):
            self._held[respond] = request, partial(self.replicate, request, respond)
        else:
            respond(backup.apply(request))
            self.release()

    def fetch(self, request: Request[Fetch]) -> Scanned:
        what, snapshot, sender = request.message.what, request.message.snapshot, request.context
        self._check_job(sender)
        paused = sender.plan == self._plan and self._allowed is not None and sender.shard in self._marks
        if snapshot is not None and snapshot == self._snapshot[0] and sender.shard in self._snapshot[1]:
            stores = self._snapshot[1][sender.shard]
        elif snapshot is None and paused:
            stores = self._shards[sender.shard].stores
        else:
            raise HetepsError("The bytes that were to be fetched are no longer there.")
        if isinstance(what, RowCursor):
            tables = self._shards[sender.shard].tables
            rows = tables.part(what.table).rows
            return read_chunk(rows if snapshot is None else tables.snapshots[what.table], what, request.into)
        if what.section >= len(stores) or len(request.into) != 1:
            raise ProtocolError("A fetch does not name one part of one section.")
        store, into = stores[what.section], request.into[0]
        store.window(what.array, what.byte - store.start, into.size).read(into)
        return Scanned()

    def probe(self, request: Request[Probe]) -> Ack:
        for reply in request.into:
            reply[:] = 0
        return ACK

    def stage(self, generation: int, shards: Mapping[int, Shard]) -> None:
        self._staged = generation, shards

    def open(self, plan: OpenPlan) -> None:
        (generation, staged), self._staged = self._staged, (0, {})
        shards = self._shards if self._generation == plan.generation else {}
        shards = {**shards, **staged} if generation == plan.generation else shards
        rooms = {primary.shard: primary.room for primary in plan.primaries}
        if lacking := {*rooms, *plan.backups} - shards.keys():
            raise HetepsError(f"It does not have shard {min(lacking)}, which the plan gives it.")
        self._generation, self._shards = plan.generation, {index: shards[index] for index in (*rooms, *plan.backups)}
        for index, shard in self._shards.items():
            shard.tables.open(math.inf if (room := rooms.get(index)) is None else room)
        self._snapshot, self._allowed, self._cut = (None, {}), {} if plan.paused else None, 0
        self._fence(plan.fence)
        if plan.plan != self._plan:
            self._close_logs()
            self._plan, self._marks = plan.plan, {index: {} for index in rooms}
            self._backups = {index: Backup(shards[index]) for index in plan.backups}
            for index, backup, _ in plan.primaries:
                if backup:
                    context = Context(self._client.job, plan=self._plan, shard=index)
                    self.logs[index] = ReplicationLog(self._client, backup, context, self._log_changed)
        self.release()

    def settle(self, command: SettleEpoch, confirmed: Callable[[], object]) -> list[EpochReport]:
        """The reports hold only once `confirmed` is called: until then a backup may lack what is in them."""
        self._fence(command.fence)
        self.release()
        reports, waiting = [shard.settle(command.epoch) for shard in self.primaries().values()], [None, *self.logs]

        def confirm(answer: object) -> None:
            waiting.pop()
            if not waiting:
                confirmed()

        for log in self.logs.values():
            log.append_settle(command.epoch, confirm)
        confirm(ACK)
        return reports

    def pause(self, command: PausePushes) -> list[PausedShard]:
        self._allowed, self._cut = command.allowed, command.cut
        self.release()
        uploads: defaultdict[int, Marks] = defaultdict(dict)
        arrived = (request for request, _ in self._held.values() if request.sizes()[0] > ADMITTED_BYTES)
        for push, sender, *_ in (*self.meter.uploads(), *arrived):
            if isinstance(push, Push) and sender.plan == self._plan:
                key, mark = _mark(push, sender)
                uploads[sender.shard][key] = mark
        return [
            PausedShard(n, each.state(), dict(self._marks[n]), each.in_round, uploads[n], self.meter.arrived())
            for n, each in self.primaries().items()
        ]

    def resume(self, snapshot: int | None) -> None:
        self._snapshot = snapshot, {}
        for index, shard in self.primaries().items():
            shard.tables.release()
            if snapshot is not None:
                self._snapshot[1][index] = [store.snapshot() for store in shard.stores]
                shard.tables.snapshot()
        self._allowed = None
        self.release()

    def statistics(self, meter: dict[str, float]) -> Statistics:
        primaries = self.primaries().values()
        return Statistics(
            pushes=max((shard.pushes for shard in primaries), default=0),
            not_finite=self._not_finite,
            meter=meter,
            plan=self._plan,
            bytes=sum(shard.nbytes for shard in self._shards.values()),
            table_bytes=sum(shard.tables.nbytes for shard in self._shards.values()),
            tables=[shard.tables.usage() for shard in primaries if shard.tables.parts],
            progress=[shard.progress for shard in primaries],
            culprit=self._culprit,
            stuck_backups=[index for index, log in self.logs.items() if log.cut_off],
            tallies=dict(self._shards[0].tallies) if 0 in self._marks else None,
        )

    def _addressed(self, held: Mapping[int, T], sender: Context) -> T:
        self._check_job(sender)
        if sender.plan != self._plan:
            raise Moved(f"A request is for plan {sender.plan}; the plan here is {self._plan}.")
        if sender.shard not in held:
            raise Moved(f"A request is for shard {sender.shard}, which this server does not hold.")
        return held[sender.shard]

    def _check_job(self, sender: Context) -> None:
        if sender.job != self._client.job or sender.job is None:
            raise Moved("This server has no shard of that job.")

    def _fence(self, fence: Fence) -> None:
        self._fenced_up_to, self._unfenced = fence.up_to, frozenset(fence.live)
        for shard in self._shards.values():
            shard.changes.forget(self._is_fenced)

    def _is_fenced(self, incarnation: int) -> bool:
        return incarnation <= self._fenced_up_to and incarnation not in self._unfenced

    def _log_changed(self) -> None:
        for event in self.appended:
            event.set()

    def _close_logs(self) -> None:
        logs, self.logs = self.logs, {}
        for log in logs.values():
            log.close()


def _mark(push: Push, sender: Context) -> tuple[str, tuple[int, int]]:
    """The series that a push belongs to, and its place in there. The pushes of a round of sync mode go together."""
    return ("round", (push.epoch or 0, push.round[0])) if push.round else (str(sender.incarnation), (0, push.sequence))
