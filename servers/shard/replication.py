"""Primary-backup replication of a shard. Nobody is answered before the backup has what the primary has done.

See Alsberg and Day, "A Principle for Resilient Sharing of Distributed Resources", 1976.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from msgspec import structs

from heteps.errors import Moved, ProtocolError
from heteps.protocol.bounds import BACKUP_LANES, FULL_LOG_BYTES, FULL_LOG_WRITES
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.memory import Buffer
from heteps.protocol.messages.base import ACK, Ack, Context, Failure, Request, Respond
from heteps.protocol.messages.local import PushChange
from heteps.protocol.messages.shards import Assign, AssignRows, Push, Replicate
from heteps.servers.shard.shard import Shard

_RETRY_SECONDS = 0.02
_LONGEST_TIMEOUT = 8  # times the first
_WINDOW_BYTES = 4 << 20  # on their way, beyond two entries: more would only share the link, and all come late


@dataclass(eq=False)
class _Entry:
    """An entry of a log, and the replies that wait for the backup to confirm it."""

    request: Request[Replicate]
    waiting: list[tuple[Respond[Any], object]]
    sent: bool = False

    @property
    def size(self) -> int:
        return self.request.sizes()[0]


class ReplicationLog:
    """The requests that a primary has served and its backup has yet to confirm. Several are on their way at once.

    Even a read waits here, since only the backup can confirm that this server is still the primary. While the log
    is `full` the primary holds new pushes, so a slow backup slows the workers. `wake` tells the lanes of a change.
    """

    def __init__(self, client: CoordinatorClient, address: str, context: Context, wake: Callable[[], None]) -> None:
        self._client, self._address, self._context, self._wake = client, client.dialable(address), context, wake
        self.entries: deque[_Entry] = deque()
        self.stuck_since: float | None = None
        self._retry_failed = False
        self.full = False
        self._index = 0
        self._timeout_factor = 1

    @property
    def broken(self) -> bool:
        """Whether the backup has been silent for so long that workers should look for another primary."""
        since = self.stuck_since
        return since is not None and self._client.awake() - since >= self._client.deadlines.control

    @property
    def cut_off(self) -> bool:
        """Whether the job should go on without the backup.

        A retry must have failed too: on a full link one connection may stall, and the next be slow but sound.
        """
        since = self.stuck_since if self._retry_failed else None
        return since is not None and self._client.awake() - since > self._client.deadlines.lost

    def append(self, write: Request[Any] | None, respond: Respond[Any], reply: object) -> None:
        """Make a reply wait for its write. One with no write shares the next entry that leaves."""
        if write:
            entry = Replicate(self._index + 1, write.context, write.message)
            self._add(entry, [buffer.copy() for buffer in write.buffers], respond, reply)
        elif self.entries and not self.entries[-1].sent and self.entries[-1].request.message.settle is None:
            self.entries[-1].waiting.append((respond, reply))
        else:
            self._add(Replicate(self._index + 1, self._context), (), respond, reply)

    def append_settle(self, epoch: int, respond: Respond[Ack]) -> None:
        self._add(Replicate(self._index + 1, self._context, settle=epoch), (), respond, ACK)

    def next_entry(self) -> _Entry | None:
        """The oldest that no lane has taken, if there is room for it on the way."""
        sent = list(takewhile(lambda entry: entry.sent, self.entries))
        has_room = len(sent) < 2 or (len(sent) < BACKUP_LANES and sum(entry.size for entry in sent) < _WINDOW_BYTES)
        return self.entries[len(sent)] if has_room and len(sent) < len(self.entries) else None

    def forward(self, entry: _Entry) -> Coroutine[None]:
        """Send an entry until the backup has confirmed it, and so all before it, or the log is closed."""
        client, entry.sent = self._client, True
        while entry in self.entries:
            started, factor, is_retry = client.awake(), self._timeout_factor, self.stuck_since is not None
            timeout = factor * client.deadlines.bulk
            (answer,) = yield from send([(self._address, entry.request)], timeout, bulk=True)
            if isinstance(answer, Ack):
                self.stuck_since, self._retry_failed = None, False
                while self.entries and self.entries[0].request.message.index <= entry.request.message.index:
                    for respond, reply in self.entries.popleft().waiting:
                        respond(reply)
                self._changed()
            elif entry in self.entries:
                timed_out = client.timed_out(started, timeout)
                if self.stuck_since is None:
                    self.stuck_since = client.awake() - timed_out * timeout
                elif is_retry:
                    self._retry_failed = True
                if timed_out:  # gRPC shows no progress within a chunk. Lanes that fail together double it once
                    self._timeout_factor = max(self._timeout_factor, min(2 * factor, _LONGEST_TIMEOUT))
                for each in self.entries if self.broken else ():
                    if each.request.message.settle is None:
                        _refuse(each, "The shard's copy does not answer.")
                yield _RETRY_SECONDS

    def close(self) -> None:
        """Refuse what waits. Its senders ask again, under the new plan."""
        while self.entries:
            _refuse(self.entries.popleft(), "The shard's copy has changed.")

    def _add(self, entry: Replicate, buffers: Sequence[Buffer], respond: Respond[Any], reply: object) -> None:
        self._index += 1
        self.entries.append(_Entry(Request(entry, self._context, buffers), [(respond, reply)]))
        self._changed()

    def _changed(self) -> None:
        sizes = [entry.size for entry in self.entries if entry.request.buffers]
        self.full = len(sizes) >= FULL_LOG_WRITES and sum(sizes) >= FULL_LOG_BYTES
        self._wake()


def _refuse(entry: _Entry, why: str) -> None:
    while entry.waiting:
        entry.waiting.pop(0)[0](Failure.of(Moved(why)))


class Backup:
    """A shard that applies the entries of its primary's log, each once and in order."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._index = 0

    def is_early(self, entry: Replicate) -> bool:
        """Whether entries before this one are still on their way."""
        return self._index + 1 < entry.index <= self._index + BACKUP_LANES

    def apply(self, request: Request[Replicate]) -> Ack:
        entry, buffers = request.message, request.buffers
        if entry.index > self._index + 1:
            raise ProtocolError(f"The backup has {self._index} entries of the log, and was sent entry {entry.index}.")
        if entry.index <= self._index:
            return ACK
        if isinstance(write := entry.write, Push):
            # Nobody reads the reply to this push, so it overwrites the gradient.
            gradients = len(buffers) - len(write.adjustments) - 2 * bool(write.rows)
            self._shard.push(Request(write, entry.sender, buffers, () if write.round else buffers[:gradients]))
        elif isinstance(write, PushChange):
            self._shard.push_change(Request(structs.replace(write, reply="none"), entry.sender, buffers))
        elif isinstance(write, Assign):
            self._shard.assign(Request(write, entry.sender, buffers))
        elif isinstance(write, AssignRows):
            self._shard.assign_rows(Request(write, entry.sender, buffers))
        elif entry.settle is not None:
            self._shard.settle(entry.settle)
        self._index = entry.index
        return ACK
