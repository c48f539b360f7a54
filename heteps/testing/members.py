"""The product's servers and workers as simulated processes, and the tasks that carry out their effects."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, cast

import numpy as np
from msgspec import structs

from heteps.config.job import JobConfig
from heteps.errors import HetepsError, JobEnded, JobFailed, LinkError, RolledBack
from heteps.optimizers.kernels import Floats
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import Await, Compute, Coroutine, Start, WaitFor
from heteps.protocol.messages.base import Failure
from heteps.protocol.messages.members import MemberInfo, Role
from heteps.protocol.status import to_dict
from heteps.servers import dispatch
from heteps.servers.checkpoints.folder import Folder, Storage
from heteps.servers.node import Node
from heteps.tables.keys import buckets, mask_of
from heteps.tables.spec import Table
from heteps.testing.disk import Disk
from heteps.testing.loop import Process
from heteps.testing.network import Call, Network
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange
from heteps.workers.session import Session
from heteps.workers.worker import Worker

WorkerScript = Callable[[str, Worker], Coroutine[None]]

_MACHINE_MEMORY = 1 << 40
_LAUNCHER_SECONDS = 0.5


class _InFlight:
    """The calls of one `Start` that are not answered yet, and the answers to the others."""

    def __init__(self, start: Start, now: float, skipped: float) -> None:
        self.calls: dict[int, Call] = {}
        self.answers: list[object] = [None] * len(start.requests)
        self.timeout, self.deadline = start.timeout, now + start.timeout
        self.last = math.inf if start.bulk else now + 3 * start.timeout  # the coordinator keeps no request for long
        self.enough: Callable[[list[Any]], bool] | None = None
        self.skipped = skipped  # of the caller's time, by pauses

    def give_up(self, index: int) -> None:
        (call := self.calls.pop(index)).abandon()
        self.answers[index] = Failure.of(LinkError(f"{call.address} has not answered for {self.timeout:g} s."))


class Task:
    """A coroutine of a simulated process. It starts as an event of its own, and an exception of its ends the loop."""

    def __init__(self, network: Network, process: Process, coroutine: Coroutine[None]) -> None:
        self._network, self._process, self._coroutine = network, process, coroutine
        self._loop = process.loop
        self._waiting: _InFlight | WaitFor | None = None
        self._deadline = self._alarm = math.inf
        self._resume_after(0.0)

    def _resume_after(self, seconds: float, given: object = None) -> None:
        self._waiting = None
        self._loop.after(seconds, self._process.do, self._resume, given)

    def _resume(self, given: object) -> None:
        try:
            effect = self._coroutine.send(given)
            while isinstance(effect, Start | Compute):
                effect = self._coroutine.send(self._start(effect) if isinstance(effect, Start) else effect.function())
        except StopIteration:
            return
        if isinstance(effect, WaitFor):
            effect.event.wake = self._wake
            self._wait(effect, self._loop.now + effect.seconds)
            if effect.event.is_set:
                self._wake()
        elif not isinstance(effect, Await):
            self._resume_after(effect)
        elif effect.handle.calls:
            effect.handle.enough = effect.enough
            self._wait(effect.handle, max(effect.handle.deadline, self._loop.now))
        else:
            self._resume_after(0.0, effect.handle.answers)

    def _start(self, start: Start) -> _InFlight:
        sent = _InFlight(start, self._loop.now, self._process.skipped)
        for index, (address, request) in enumerate(start.requests):
            sent.calls[index] = Call(self._network, self._process, address, request, partial(self._hear, sent, index))
        return sent

    def _hear(self, sent: _InFlight, index: int, answer: object) -> None:
        sent.answers[index] = answer
        del sent.calls[index]
        if sent.enough and sent.enough(sent.answers):
            for other in list(sent.calls):
                sent.give_up(other)
        if not sent.calls and sent is self._waiting:
            self._waiting = None
            self._resume(sent.answers)

    def _wake(self) -> None:
        if isinstance(wait := self._waiting, WaitFor):
            wait.event.wake, wait.event.is_set = None, False
            self._resume_after(0.0)

    def _wait(self, what: _InFlight | WaitFor, deadline: float) -> None:
        """One alarm serves many waits: an event for each would outlive it by the whole timeout."""
        self._waiting, self._deadline = what, deadline
        if deadline < self._alarm:
            self._alarm = deadline
            self._loop.at(deadline, self._process.do, self._ring, deadline)

    def _ring(self, alarm: float) -> None:
        if alarm != self._alarm:
            return
        self._alarm = math.inf
        if self._waiting and self._loop.now < self._deadline:
            self._wait(self._waiting, self._deadline)
        elif isinstance(sent := self._waiting, _InFlight):
            woke, sent.skipped = sent.skipped != self._process.skipped, self._process.skipped
            for index, call in list(sent.calls.items()):
                if not (woke or (self._loop.now < sent.last and call.shows_progress())):
                    sent.give_up(index)
            if sent.calls:
                self._wait(sent, self._loop.now + sent.timeout)
            else:
                self._resume_after(0.0, sent.answers)
        else:
            self._wake()


class Members:
    """The processes of a simulated job, started as if by hand: nobody tells the job of a death."""

    def __init__(self, network: Network, config: JobConfig) -> None:
        self.network, self._loop, self._config = network, network.loop, config
        self.nodes: dict[str, Node] = {}  # the latest of each server
        self.errors: dict[Process, HetepsError] = {}
        self.status: dict[str, Any] | None = None  # that the job has ended with
        self._disk = Disk()
        self._finished: dict[str, tuple[Process, WorkerScript, dict[str, Any]]] = {}  # workers, by instance id
        self._pids = count(1)
        self._first = next(iter(config.cluster.server_members))

    def start_server(self, process: Process, **info: Any) -> None:
        name, config = process.name, self._config
        is_first = name == self._first and not (config.copies > 1 and self._started)
        client = self._client(process, [name] if is_first else None)
        disk = cast(Folder, self._disk)
        storage = Storage(lambda path: cast(Folder, self._disk.open(process, path)), lambda path: disk)
        said = self._info("server", name, {"address": name, "machine_memory": _MACHINE_MEMORY, "device": "cpu"} | info)
        node = self.nodes[name] = Node(client, said, lambda coordinator: name, storage=storage)
        if is_first:
            node.election.bootstrap(config)
        elif config.folder:
            node.election.recall(config.folder)
        if config.folder:
            Task(self.network, process, self._restart_finished_workers(node))
        handlers = partial(dispatch.handle, node), partial(dispatch.admit, node)
        self.network.listen(process, *handlers, node.agent.shards.message_limit, node.agent.meter)
        for coroutine in (*(coroutine for _, coroutine in node.background()), self._serve(process, node)):
            Task(self.network, process, coroutine)
        process.terminate = lambda: Task(self.network, process, self._drain(process, node))
        process.at_exit.append(lambda: self._remember(name, node))

    def start_worker(self, process: Process, script: WorkerScript, **info: Any) -> Session:
        session = Session(self._client(process), self._info("worker", process.name, info))
        session.spawn = partial(Task, self.network, process)
        Task(self.network, process, self._work(process, session, script, info))
        process.terminate = lambda: Task(self.network, process, self._resign(process, session))
        return session

    def report(self) -> dict[str, Any]:
        """The job's final status. Raises the reason if the job has failed."""
        if self.status is None:
            raise next(iter(self.errors.values()), JobFailed(f"No server was left at {self._loop.now:g} s."))
        if self.status["error"]:
            own = (error for error in self.errors.values() if str(error) == self.status["error"])
            raise next(own, JobFailed(self.status["error"]))
        return self.status

    def peek(self, exchange: Exchange, buffers: Buffers) -> bool:
        """Copy the true weights, in no time. Returns whether every shard was where this worker has it."""
        for index, route in enumerate(exchange.routes.shards):
            shard = self.nodes[route.server].agent.shards.primaries().get(index)
            stores = shard.stores if shard else []
            if [(store.start, store.start + store.size) for store in stores] != route.extents:
                return False
            for store, (start, stop) in zip(stores, route.extents, strict=True):
                store.read(0, 0, buffers.weight_bytes[start:stop])
        return bool(exchange.routes.shards)

    def peek_table(self, exchange: Exchange, table: Table) -> Floats:
        """Every row of a table that has a size, in no time. Its shards must be where this worker has them."""
        keys = np.arange(table.size or 0)
        matrix = np.empty((keys.size, table.width), np.float32)
        for index, route in enumerate(exchange.routes.shards):
            own = keys[mask_of(route.buckets)[buckets(keys)]]
            shard = self.nodes[route.server].agent.shards.primaries()[index]
            shard.tables.part(table.id).read(own, rows := matrix[own])
            matrix[own] = rows
        return matrix

    @property
    def _started(self) -> bool:
        return any(node.client.job for node in self._running().values())

    def _running(self) -> dict[str, Node]:
        return {name: node for name, node in self.nodes.items() if name in self.network.listeners}

    def _remember(self, name: str, node: Node) -> None:
        """Without copies, the server that coordinated must be started again as a first server."""
        if node.election.leader and self._config.copies == 1:
            self._first = name

    def _client(self, process: Process, addresses: list[str] | None = None) -> CoordinatorClient:
        known = addresses or list(dict.fromkeys([self._first, *(self._running() if self._started else ())]))
        return CoordinatorClient(
            process.name, known, self._config.deadlines, lambda: self._loop.now, awake=process.awake
        )

    def _info(self, role: Role, name: str, others: dict[str, Any]) -> MemberInfo:
        pid, host = next(self._pids), self.network.machines[name].hardware.host or name
        return structs.replace(MemberInfo(role, name, str(pid), pid, host), **others)

    def _serve(self, process: Process, node: Node) -> Coroutine[None]:
        try:
            yield from node.agent.run()
        except HetepsError as error:
            self.errors[process] = error
        yield from node.farewell()
        heard = node.client.job_end or process not in self.errors
        if heard and (leader := node.election.leader) and leader.coordinator.job.ended is not None:
            self.status = to_dict(leader.coordinator.status())
            self._loop.stop()
        process.exit()

    def _drain(self, process: Process, node: Node) -> Coroutine[None]:
        try:
            yield from node.drain()
        except HetepsError:
            process.exit()

    def _work(self, process: Process, session: Session, script: WorkerScript, info: dict[str, Any]) -> Coroutine[None]:
        heartbeat = session.heartbeat()
        try:
            yield from session.join()
            Task(self.network, process, heartbeat)
            yield from script(process.name, Worker(session))
        except JobEnded:
            pass
        except RolledBack:  # a real worker executes its script again, in the same process
            heartbeat.close()
            self.start_worker(process, script, **info)
            return
        except HetepsError as error:
            self.errors[process] = error
            yield from session.fail(str(error))
        else:
            yield from session.leave()
            self._finished[session.client.instance_id] = process, script, info
        process.exit()

    def _restart_finished_workers(self, node: Node) -> Coroutine[None]:
        """Do as `heteps run` does for workers that had finished what a rollback has undone."""
        while True:
            yield _LAUNCHER_SECONDS
            job = node.election.leader and node.election.leader.coordinator.job
            for worker in job.membership.of("worker") if job else ():
                if job and job.is_outdated(worker) and worker.info.instance_id in self._finished:
                    process, script, info = self._finished.pop(worker.info.instance_id)
                    self.start_worker(Process(self._loop, process.name), script, **info)

    def _resign(self, process: Process, session: Session) -> Coroutine[None]:
        yield from session.resign("was told to stop")
        process.exit()
