"""A whole job in one thread and in virtual time: the real coordinator, holdings and worker protocol.

A script is a generator that takes its `Worker`. It yields what the protocol yields, or seconds to spend.
A seeded random delay before each message decides the order of events.
"""

import heapq
import itertools
import random

import msgpack
import numpy as np

from heteps.cluster import Cluster
from heteps.coordinator.core import Coordinator
from heteps.errors import HetepsError
from heteps.layout import Layout, Variable
from heteps.message import Request, accepted, allocate, refusal
from heteps.optimizers.plain import AddDelta
from heteps.servers.holdings import Holdings
from heteps.workers.buffers import Buffers
from heteps.workers.protocol import Protocol, Update

TIMEOUT = 10.0
WIDTH = 128  # the most examples that a pass may have
SHARDS = 3


def cluster(**workers):
    """Three servers with equal shares, and the given groups of workers."""
    return Cluster.model_validate({"servers": {"s": {"replicas": SHARDS, "share": 1}}, "workers": workers})


def wire(header):
    return msgpack.unpackb(msgpack.packb(header))


class Process:
    def __init__(self, job, name):
        self.job, self.name = job, name
        self.identity = None
        self.steps = None
        self.running = True
        self.error = None
        self.result = None

    def join(self, role, **more):
        token = next(self.job.numbers)
        return {"op": "join", "role": role, "name": self.name, "token": token, "pid": token, "host": "h", **more}

    def kill(self):
        self.running = False


class Server(Process):
    def run(self, memory):
        self.holdings = Holdings()
        offer = {"memory": memory, "bandwidth": None, "share": None, "machine_memory": 1 << 30}
        identity = yield self.join("server", address=self.name, first=False, **offer)
        done, self.identity = {}, identity
        while True:
            order = yield {"op": "orders", **identity, "statistics": self.holdings.statistics(), **done}
            if order["op"] == "end":
                break
            done = {"done": order["number"], "result": self.holdings.obey(order)}
        yield {"op": "leave", **identity, "statistics": self.holdings.statistics()}


class Worker(Process):
    """Its model has a row for each shard, and a column for each example, which counts how often that was applied."""

    seconds_per_example = 0.002
    cut_push = None  # (which push, the shards that it reaches): the worker dies in the middle of it
    undelivered = ()

    def run(self, script, host):
        self.pushes, self.batches, self.seeds = 0, [], []
        self.position = yield self.join("worker", host=host)
        self.protocol = Protocol(self.position)
        self.identity = self.protocol.identity
        try:
            self.result = yield from script(self)
        except HetepsError as error:
            self.error = error
            yield {"op": "fail", "reason": str(error), **self.identity}
        else:
            yield {"op": "leave", **self.identity}

    def declare(self, initial=0.0, width=WIDTH, reference=8, **terms):
        layout = Layout([Variable("counts", (SHARDS, width), "float32", 4, AddDelta())])
        self.buffers = Buffers(layout, allocate(Buffers.size(layout)))
        self.buffers.weights[0][:] = initial
        yield from self.protocol.declare(self.buffers, reference, terms)
        return self.buffers.weights[0].copy()

    def epoch(self, examples, *, stop_after=None, break_after=None):
        terms = {"examples": examples, "epoch": len(self.seeds), "epochs": None}
        current = yield from self.protocol.open_pass(terms, self.job.random.getrandbits(32))
        self.seeds.append(current.seed)
        order = np.random.RandomState(current.seed).permutation(examples)
        for done in itertools.count(1):
            batch = yield from self.protocol.next_batch(current, lambda: self.job.now)
            if batch is None:
                return current.settled
            size = batch.stop - batch.start
            yield size * self.seconds_per_example
            self.buffers.gradients[0][:] = 0
            self.buffers.gradients[0][:, order[batch.start : batch.stop]] = 1
            self.pushes += 1
            self.batches.append(batch)
            yield from self.protocol.push(Update(1.0, size, metrics=np.float64(size).tobytes()), batch)
            current.stop = current.stop or done == stop_after
            if done == break_after:
                return None

    def counts(self):
        """The true weights, at a moment when no worker pushes."""
        yield from self.protocol.share({})
        yield from self.protocol.pull()
        counts = self.buffers.weights[0].copy()
        yield from self.protocol.share({})
        return counts


class Job:
    def __init__(self, cluster, seed=0, duplicates=0.0):
        self.cluster = cluster
        self.coordinator = Coordinator(cluster, TIMEOUT)
        self.random = random.Random(seed)
        self.now = 0.0
        self.numbers = itertools.count(1)
        self.servers, self.workers = {}, []
        self.waits = set()  # all that parked requests were told
        self.duplicated = 0
        self.stalest = 0.0  # of all the pushes that any shard has applied
        self.latency = 0.002  # the mean
        self.on_death = lambda worker: None
        self._duplicates = duplicates
        self._events = []
        self._tickets = {}
        self._tick()

    def at(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self.numbers), action, arguments))

    def server(self, name, delay=0.0, memory=None):
        server = self.servers[name] = Server(self, name)
        server.steps = server.run(memory)
        self.at(delay, self._resume, server)
        return server

    def start_servers(self, memory=None):
        for name in self.cluster.server_members:
            self.server(name, memory=memory)
        return self

    def worker(self, name, script, delay=0.0, host="h", **traits):
        worker = Worker(self, name)
        vars(worker).update(traits)
        worker.steps = worker.run(script, host)
        self.workers.append(worker)
        self.at(delay, self._resume, worker)
        return worker

    def tell(self, header):
        """Send a request from outside the job. Returns the reply, if it comes at once."""
        replies = []
        self._send(header, replies.append)
        return replies[0] if replies else None

    def status(self):
        return self.tell({"op": "status"})["status"]

    def deliver(self, route, request):
        try:
            reply = self.servers[route["server"]].holdings.handle(request._replace(header=wire(request.header)))
        except HetepsError as error:
            return refusal(error)
        self.stalest = max(self.stalest, reply.get("staleness", 0.0))
        return reply

    def run(self):
        """Until the job is over and every process has ended. Returns its status."""
        while not self.coordinator.over(self.now) or any(p.running for p in (*self.servers.values(), *self.workers)):
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now < 4 * TIMEOUT, f"The job hangs, waiting for {self.waits}"
            action(*arguments)
        return self.status()

    def _tick(self):
        self._answer(self.coordinator.tick(self.now))
        for worker in self.workers:
            if worker.running and worker.identity:
                self.tell({"op": "heartbeat", **worker.identity})
        self.at(0.25, self._tick)

    def _send(self, header, on_reply):
        ticket = next(self.numbers)
        self._tickets[ticket] = on_reply
        self._answer(self.coordinator.handle(ticket, wire(header), self.now))

    def _answer(self, replies):
        for ticket, reply in replies:
            self._tickets.pop(ticket)(wire(reply))  # each ticket is answered once

    def _latency(self):
        return self.random.expovariate(1 / self.latency)

    def _maybe_duplicate(self, action, *arguments):
        if self.random.random() < self._duplicates:
            self.duplicated += 1
            self.at(self._latency() * self.random.choice([1, 10, 100]), action, *arguments)

    def _resume(self, process, reply=None):
        if not process.running:
            return
        try:
            try:
                for each in reply if isinstance(reply, list) else [reply or {}]:
                    accepted(each)
            except HetepsError as error:
                wanted = process.steps.throw(error)
            else:
                wanted = process.steps.send(reply)
        except StopIteration:
            process.running = False
        except HetepsError as error:
            process.running, process.error = False, process.error or error
        else:
            if isinstance(wanted, float):
                self.at(wanted, self._resume, process)
            else:
                self.at(self._latency(), self._ask if isinstance(wanted, dict) else self._exchange, process, wanted)

    def _ask(self, process, header):
        def on_reply(reply):
            if "waiting" in reply:
                self.waits.add(reply["waiting"])
                self.at(self._latency(), self._ask, process, header)
            else:
                self.at(self._latency(), self._resume, process, reply)

        if process.running:
            self._send(header, on_reply)
            self._maybe_duplicate(self.tell, header)

    def _exchange(self, worker, exchange):
        if not worker.running:
            return
        is_push = exchange[0][1].header["op"] == "push"
        if is_push and worker.cut_push and worker.cut_push[0] == worker.pushes:
            reached = worker.cut_push[1]
            for shard in reached:
                self.deliver(*exchange[shard])
            worker.undelivered = [part for shard, part in enumerate(exchange) if shard not in reached]
            worker.kill()
            self.on_death(worker)
            return
        replies = [None] * len(exchange)

        def arrive(index):  # each shard sees the pushes in its own order
            route, request = exchange[index]
            replies[index] = self.deliver(route, request)
            if is_push:
                copies = [[buffer.copy() for buffer in buffers] for buffers in request[1:]]
                self._maybe_duplicate(self.deliver, route, Request(request.header, *copies))
            if None not in replies:
                self._resume(worker, replies)

        for index in range(len(exchange)):
            self.at(self._latency(), arrive, index)
