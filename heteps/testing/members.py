"""The product's coordinator, holdings and worker protocol, as tasks and handlers on the simulated network."""

import copy
from collections.abc import Callable, Generator
from itertools import count
from typing import Any, TypeVar, cast

from heteps.cluster import Cluster
from heteps.coordinator.core import Coordinator, Replies
from heteps.errors import HetepsError, JobFailed, LinkError
from heteps.message import Header, Request, accepted
from heteps.servers.holdings import OPERATIONS, Holdings
from heteps.testing.loop import Process
from heteps.testing.network import Network, Respond
from heteps.testing.tasks import Send, Task
from heteps.workers.buffers import Buffers
from heteps.workers.protocol import Protocol

T = TypeVar("T")
Steps = Generator[float | Send, Any, T]
Script = Callable[[str, Protocol], Generator[Any, Any, None]]

_TICK_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_RETRY_SECONDS = 0.05
_MACHINE_MEMORY = 1 << 40


class Members:
    """Starts members. The loop stops when the job is over, and a member's error is raised out of it."""

    def __init__(self, network: Network, cluster: Cluster, timeout: float) -> None:
        self._network, self._loop, self._cluster, self._timeout = network, network.loop, cluster, timeout
        self._first = next(iter(cluster.server_members))
        self._coordinator: Coordinator | None = None
        self._pids = count(1)

    def start_server(self, process: Process) -> None:
        holdings, first = Holdings(), self._coordinator is None
        coordinator = self._coordinator = self._coordinator or Coordinator(self._cluster, self._timeout)

        def handle(request: Request, respond: Respond) -> None:
            if request.header["op"] in OPERATIONS:
                respond(holdings.handle(request))
            elif first:
                _deliver(coordinator.handle(respond, request.header, self._loop.now))
            else:
                raise JobFailed(f"{process.name} has started again, and has lost the job.")

        self._network.listen(process, handle, holdings.message_limit)
        Task(self._network, process, self._serve(process.name, holdings, first))
        if first:
            Task(self._network, process, self._tick(coordinator))

    def start_worker(self, process: Process, script: Script) -> None:
        Task(self._network, process, self._work(process, script))
        process.at_exit(lambda: self._network.call_now(self._first, Request({"op": "exited", "name": process.name})))

    def report(self) -> Header:
        status: Header = accepted(self._network.call_now(self._first, Request({"op": "status"})))["status"]
        return status

    def peek(self, protocol: Protocol, buffers: Buffers) -> bool:
        observer = copy.copy(protocol)
        observer.buffers = buffers
        steps, replies = observer.peek(0), None
        try:
            while True:
                exchange: Any = steps.send(replies)
                replies = [accepted(self._network.call_now(route["server"], request)) for route, request in exchange]
        except StopIteration as done:
            return bool(done.value)
        except HetepsError:
            return False

    def _tick(self, coordinator: Coordinator) -> Steps[None]:
        while not coordinator.over(self._loop.now):
            yield _TICK_SECONDS
            _deliver(coordinator.tick(self._loop.now))
        self._loop.stop()

    def _serve(self, name: str, holdings: Holdings, first: bool) -> Steps[None]:
        offer = {"memory": None, "bandwidth": None, "share": None, "machine_memory": _MACHINE_MEMORY}
        identity = yield from self._join(name, {"role": "server", "address": name, "first": first, **offer})
        done: Header = {}
        while identity:
            order = yield from self._ask_once({"op": "orders", **identity, "statistics": holdings.statistics(), **done})
            if order.get("op") == "end":
                yield from self._ask_once({"op": "leave", **identity, "statistics": holdings.statistics()})
                return
            if "waiting" not in order:
                done = {"done": order["number"], "result": holdings.obey(order)}

    def _work(self, process: Process, script: Script) -> Steps[None]:
        joined = yield from self._join(process.name, {"role": "worker"})
        if not joined:
            return
        protocol = Protocol(joined)
        statistics = {"activity": 0}
        Task(self._network, process, self._beat({"op": "heartbeat", **protocol.identity, "statistics": statistics}))
        steps, reply = script(process.name, protocol), cast(Any, None)
        while True:
            try:
                wanted = steps.send(reply)
            except StopIteration:
                break
            if isinstance(wanted, float):
                reply = yield wanted
            elif isinstance(wanted, dict):
                reply = yield from self._ask(wanted)
            else:
                statistics["activity"] += 1
                reply = yield from self._send([(route["server"], request) for route, request in wanted])
        yield from self._ask({"op": "leave", **protocol.identity})
        process.exit()

    def _beat(self, header: Header) -> Steps[None]:
        while True:
            yield min(_HEARTBEAT_SECONDS, self._timeout / 5)
            yield Send([(self._first, Request(header))], self._timeout)

    def _join(self, name: str, more: Header) -> Steps[Header | None]:
        pid = next(self._pids)
        try:
            return (yield from self._ask({"op": "join", "name": name, "token": pid, "pid": pid, "host": name, **more}))
        except JobFailed:  # it is too late. If the job has failed, its members say why
            return None

    def _ask(self, header: Header) -> Steps[Header]:
        since, progress = self._loop.now, None
        while "waiting" in (reply := (yield from self._ask_once(header))):
            if reply["progress"] != progress:
                since, progress = self._loop.now, reply["progress"]
            if self._loop.now - since > self._timeout:
                raise JobFailed(f"{header['name']} has waited {self._timeout:g} s for {reply['waiting']}.")
        return reply

    def _ask_once(self, header: Header) -> Steps[Header]:
        return (yield from self._send([(self._first, Request(header))]))[0]

    def _send(self, calls: list[tuple[str, Request]]) -> Steps[list[Header]]:
        """Every request may be repeated, so one whose link breaks is sent again, until the timeout."""
        deadline = self._loop.now + self._timeout
        replies: list[Header] = yield Send(calls, self._timeout)
        while broken := [index for index, reply in enumerate(replies) if reply.get("error") == LinkError.__name__]:
            yield _RETRY_SECONDS
            if self._loop.now >= deadline:
                raise LinkError(replies[broken[0]]["message"])
            again = yield Send([calls[index] for index in broken], deadline - self._loop.now)
            for index, reply in zip(broken, again, strict=True):
                replies[index] = reply
        return [accepted(reply) for reply in replies]


def _deliver(replies: Replies) -> None:
    for respond, reply in replies:
        cast(Respond, respond)(reply)
