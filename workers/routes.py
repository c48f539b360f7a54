"""Where a worker's shards and rows are, and getting requests through to them while servers come and go."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from heteps.config.units import show_bytes
from heteps.errors import HetepsError, LinkError, Moved
from heteps.optimizers.kernels import Floats
from heteps.protocol.coordinator_client import Wait
from heteps.protocol.effects import Await, Coroutine, Start, send
from heteps.protocol.memory import Buffer, aligned
from heteps.protocol.messages.base import Context, Failure, Message, Request, accepted, retryable
from heteps.protocol.messages.members import GetRoutes, ShardAddress
from heteps.protocol.messages.raft import Locate
from heteps.tables.keys import BUCKETS, Keys, Places, buckets, mask_of
from heteps.tables.spec import MOST_STEP_BYTES, Table
from heteps.workers.meter import EXCHANGE
from heteps.workers.session import Session

T = TypeVar("T")

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.2
_MARGIN = 4  # an exchange that is so many times shorter than a doubled timeout shortens that again


class InFlight(NamedTuple, Generic[T]):
    """Requests to shards that have been sent, and whose answers have not been read."""

    requests: Mapping[int, Request[Message[T]]]
    plan: int
    started: float
    timeout: float
    handle: Any


class Routes:
    """A worker's routing table. It has no shards while the worker replays a model that a later one has replaced."""

    def __init__(self, session: Session) -> None:
        self.plan = self.origin = 0
        self.shards: list[ShardAddress] = []
        self.shard_of = np.zeros(0, np.uint16)  # each bucket of rows
        self._session, self._client = session, session.client
        self.model = -1
        self.replaced = False  # whether the job has gone on to a later model
        self.retained: list[int] = []  # the earlier models whose weights the job keeps
        self._addresses: list[str] = []
        self._doubled = 0.0  # the timeout after one has run out: gRPC shows no progress within a chunk

    def follow(self, model: int) -> Coroutine[None]:
        """Route to the model that was declared in this collective."""
        self.model, self.plan = model, 0
        yield from self.refresh()

    def refresh(self) -> Coroutine[int]:
        """Ask the coordinator for the plan. Returns the job's progress."""
        table = yield from self._session.ask(GetRoutes())
        self.replaced, self.retained = table.model > self.model >= 0, table.retained
        if table.plan > self.plan:  # in local mode several coroutines ask, and answers may overtake each other
            self.plan, self.origin = table.plan, table.origin
            self.shards = table.shards if table.model == self.model else []
            self._addresses = [self._client.dialable(shard.address) for shard in self.shards]
            if any(shard.buckets for shard in self.shards):
                self.shard_of = np.zeros(BUCKETS, np.uint16)
                for index, shard in enumerate(self.shards):
                    self.shard_of[mask_of(shard.buckets)] = index
        return table.progress

    def context(self, shard: int) -> Context:
        return self._client.context(self.plan, shard)

    def by_server(self, by_address: Mapping[str, str]) -> dict[str, str]:
        pairs = zip(self.shards, self._addresses, strict=False)
        return {shard.server: by_address[address] for shard, address in pairs if address in by_address}

    def send(self, requests: Mapping[int, Request[Message[T]]]) -> Coroutine[dict[int, T]]:
        return (yield from self.finish((yield from self.start(requests))))

    def start(self, requests: Mapping[int, Request[Message[T]]], timeout: float = 0.0) -> Coroutine[InFlight[T]]:
        """Send a request to each of some shards."""
        deadlines, meter = self._client.deadlines, self._session.meter
        timeout = min(timeout or max(deadlines.bulk, self._doubled), deadlines.timeout)
        phase, started = meter.enter(EXCHANGE), self._client.awake()
        plan = self.plan  # another coroutine may hear of a new one while these are sent
        handle = yield Start([(self._addresses[shard], request) for shard, request in requests.items()], timeout, True)
        meter.enter(phase)
        return InFlight(requests, plan, started, timeout, handle)

    def finish(self, sent: InFlight[T]) -> Coroutine[dict[int, T]]:
        """Wait for the replies, and resend what has failed. Raises Moved once the plan has changed."""
        client, session = self._client, self._session
        replies: dict[int, T] = {}
        wait, pause, phase = None, _FIRST_PAUSE, session.meter.enter(EXCHANGE)
        try:
            while True:
                failures: dict[int, Failure] = {}
                for shard, answer in zip(sent.requests, (yield Await(sent.handle)), strict=True):
                    if retryable(answer):
                        failures[shard] = answer
                    else:
                        replies[shard] = accepted(answer)
                if not failures:
                    break
                wait = wait or Wait(client)
                timeout = yield from self._prepare_retry(sent, failures, wait, pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                sent = yield from self.start({shard: sent.requests[shard] for shard in failures}, timeout)
        finally:
            if wait:
                client.unreachable = None
            session.meter.enter(phase)
        if self._doubled and _MARGIN * (client.awake() - sent.started) < self._doubled:
            self._doubled *= 0.9
        session.statistics.activity += 1
        return replies

    def _prepare_retry(
        self, sent: InFlight[Any], failures: Mapping[int, Failure], wait: Wait, pause: float
    ) -> Coroutine[float]:
        """Tell the coordinator of a server whose link has failed, and look for a new plan. Returns the next timeout."""
        self._check_plan(sent)
        client, shard = self._client, max(failures, key=lambda shard: failures[shard].is_a(LinkError))
        server, link_failed = self.shards[shard].server, failures[shard].is_a(LinkError)
        timed_out = link_failed and client.timed_out(sent.started, sent.timeout)
        timeout = 2 * sent.timeout if timed_out else sent.timeout
        # The report expires, since an attempt that outlasts its timeout is getting through.
        client.unreachable = (server, client.now() + timeout + 1) if link_failed else None
        if not timed_out:
            yield pause
        progress = yield from self._confirm_plan(sent)
        if timed_out and (yield from self._answers(shard)):  # only this exchange is slow
            client.unreachable, self._doubled = None, timeout
        elif timed_out:  # its backup may have taken over during the probe
            yield from self._confirm_plan(sent)
        self._check_plan(sent)
        wait.go_on(f"{server} ({self._addresses[shard]}) to answer", None if link_failed else progress, LinkError)
        return timeout

    def _confirm_plan(self, sent: InFlight[Any]) -> Coroutine[int]:
        """Ask the coordinator whether the requests' plan still holds. Returns the job's progress."""
        progress = yield from self.refresh()
        self._check_plan(sent)
        return progress

    def _check_plan(self, sent: InFlight[Any]) -> None:
        if self.plan != sent.plan:
            raise Moved("The shards have moved.")

    def _answers(self, shard: int) -> Coroutine[bool]:
        probe = self._addresses[shard], Request(Locate(), self._client.context())
        (answer,) = yield from send([probe], self._client.deadlines.control / 2)
        return not isinstance(answer, Failure)


class KeyPartition:
    """The keys of several tables, grouped by shard, with the buffers of the requests for them.

    The buffers are cut from `memory` while that lasts, and so are valid only until the next partition is made.
    """

    def __init__(self, routes: Routes, wanted: Sequence[tuple[Table, Keys]], memory: Buffer) -> None:
        self._wanted, self._memory, count = wanted, memory, len(routes.shards)
        self._places: list[Sequence[Places | slice]] = []  # by table, then by shard
        for _, keys in wanted:
            if count == 1:
                self._places.append([slice(None)])
            else:
                shards = routes.shard_of[buckets(keys)]
                edges = np.bincount(shards, minlength=count).cumsum()[:-1]
                self._places.append(np.split(np.argsort(shards, kind="stable"), edges))
        self._keys = [[keys[at] for at in places] for (_, keys), places in zip(wanted, self._places, strict=True)]
        if (size := sum(keys.size * (8 + 4 * table.width) for table, keys in wanted)) > MOST_STEP_BYTES:
            raise HetepsError(
                f"One batch needs {show_bytes(size)} of rows, and the limit is {show_bytes(MOST_STEP_BYTES)}. "
                "Use smaller batches."
            )

    def listed(self, shard: int) -> list[tuple[str, int]]:
        return [(table.id, keys[shard].size) for (table, _), keys in zip(self._wanted, self._keys, strict=True)]

    def keys(self, shard: int) -> Buffer:
        return self._end_to_end([keys[shard] for keys in self._keys])

    def buffers(self, shard: int, values: Sequence[Floats]) -> list[Buffer]:
        """The shard's keys, and its part of `values`, which has a row for each key of each table."""
        parts = [rows[places[shard]] for rows, places in zip(values, self._places, strict=True)]
        return [self.keys(shard), self._end_to_end(parts)]

    def room(self, shard: int) -> Buffer:
        return self._cut(4 * sum(self._elements(shard)))

    def joined(self, replies: Mapping[int, Buffer]) -> list[Floats]:
        """What the shards have put in their `room`, by table and in the order of its keys."""
        found = [np.empty((keys.size, table.width), np.float32) for table, keys in self._wanted]
        for shard, reply in replies.items():
            values = reply.view(np.float32)
            for index, count in enumerate(self._elements(shard)):
                found[index][self._places[index][shard]] = values[:count].reshape(-1, found[index].shape[1])
                values = values[count:]
        return found

    def _elements(self, shard: int) -> list[int]:
        return [keys[shard].size * table.width for (table, _), keys in zip(self._wanted, self._keys, strict=True)]

    def _end_to_end(self, arrays: Sequence[NDArray[Any]]) -> Buffer:
        whole = self._cut(sum(array.nbytes for array in arrays))
        np.concatenate(arrays, axis=None, out=whole.view(arrays[0].dtype))
        return whole

    def _cut(self, size: int) -> Buffer:
        if size > self._memory.size:
            return np.empty(size, np.uint8)
        cut, self._memory = self._memory[:size], self._memory[aligned(size) :]
        return cut
