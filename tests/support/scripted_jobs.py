"""Jobs whose workers run a test's own script, with the real servers and `Trainer` on the simulator's network.

A script is a generator that takes its `ScriptedWorker`. It yields what the protocol yields, or seconds to spend.
A seeded random delay before each message decides the order of events.
"""

import io
import math
import random

import numpy as np

from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.errors import ProtocolError
from heteps.optimizers.plain import AddDelta
from heteps.protocol.codec import ClientCodec, ServerCodec
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.messages.base import Failure, Request, Waiting
from heteps.protocol.messages.members import Died
from heteps.protocol.messages.shards import Push, Pushed
from heteps.protocol.messages.training import EpochSignature, Mode, ModelSignature
from heteps.protocol.status import to_dict
from heteps.servers import dispatch
from heteps.testing.hardware import Hardware, Machine
from heteps.testing.loop import EventLoop, Process
from heteps.testing.members import Members
from heteps.testing.network import Fate, Network
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Update
from heteps.workers.order import Permutation
from heteps.workers.trainer import Learner, Loaded, Trainer

TIMEOUT = 10.0
WIDTH = 128  # the most examples that an epoch may have
SHARDS = 3
INSTANT = Hardware(bandwidth=1e12, delay=0.0, apply_seconds=0.0, apply_rate=math.inf)
EXAMPLES = 103
FILE = 1000  # the positions of a file
ASYNC = Mode()


def cluster(**workers):
    """Three servers with equal shares, and the given groups of workers."""
    return Cluster.model_validate({"servers": {"s": {"replicas": SHARDS, "share": 1}}, "workers": workers})


UNEQUAL = cluster(a={"speed": 10}, b={"speed": 9}, c={"speed": 5})  # batches of 10, 9 and 5
NAMES = list(UNEQUAL.worker_members)


class CountingLearner(Learner):
    """The learner of a model with a row for each shard, and a column for each example, which counts its applications.

    Its data is shuffled, and has an example at each position.
    """

    stop_after = None  # so many of the worker's pushes

    def __init__(self, worker):
        self.worker = worker

    def indices(self, batch):
        return Permutation(batch.epoch.signature.examples, batch.epoch.seed)[batch.start : batch.stop]

    def gradient(self, batch):
        gradient = np.zeros_like(self.worker.buffers.weights[0])
        gradient[:, self.indices(batch)] = 1
        return gradient

    def step(self, batch, iteration):
        worker, examples = self.worker, len(self.indices(batch))
        yield examples * worker.seconds_per_example
        worker.exchange.stage((0,), [self.gradient(batch)])
        worker.batches.append(batch)
        return Update(1.0, examples, metrics=np.float64(examples).tobytes())

    def end_step(self, batch, *, failed):
        return self.worker.pushes == self.stop_after


class StreamLearner(CountingLearner):
    """A counting learner whose data ends after so many examples, which only reading it shows."""

    def __init__(self, worker, examples):
        super().__init__(worker)
        self.examples = examples

    def indices(self, batch):
        return range(batch.start, min(batch.stop, self.examples))

    def load_batch(self, batch):
        size = len(self.indices(batch))
        return Loaded(size, size) if size else None


class FileLearner(StreamLearner):
    """A counting learner whose data is files of the given sizes, each leased as `FILE` positions."""

    def __init__(self, worker, files):
        super().__init__(worker, sum(files))
        self.files = files

    def indices(self, batch):
        file, at = divmod(batch.start, FILE)
        first = sum(self.files[:file])
        return range(first + at, first + min(at + batch.size, self.files[file]))


class ScriptedMember:
    """One process of a scripted job, on a machine of its own."""

    def __init__(self, job, name, address):
        self.job, self.name = job, name
        self.process = Process(job.loop, address)
        job.network.machines[address] = Machine(job.loop, INSTANT)

    @property
    def error(self):
        return self.job.members.errors.get(self.process)

    def kill(self):
        self.process.exit()


class ScriptedWorker(ScriptedMember):
    """What a script is given: the product's `Worker` as `protocol`, and the usual steps of counting with it."""

    seconds_per_example = 0.002
    cut_push = None  # (which push, the shards that it reaches): the worker dies in the middle of it
    undelivered = ()
    result = None

    def __init__(self, job, name, address):
        super().__init__(job, name, address)
        self.batches, self.seeds = [], []  # of each step that it has computed, and of each epoch

    @property
    def pushes(self):
        return len(self.batches)

    def start(self, script, host):
        def run(name, protocol):
            self.seeds = []  # it runs again after a rollback
            self.protocol, self.exchange, self.position = protocol, protocol.exchange, protocol.session.position
            self._start, self.exchange.routes.start = self.exchange.routes.start, self._start_or_die
            self.result = yield from script(self)

        self.session = self.job.members.start_worker(self.process, run, name=self.name, host=host)

    def declare(self, initial=0.0, width=WIDTH, reference=8, mode=ASYNC, *, learner=None, rule=None, rows=SHARDS):
        variables = [Variable("counts", (rows, width), "float32", 4, (rule or AddDelta()).spec())]
        self.buffers = Buffers(Layout(variables))
        self.buffers.weights[0][:] = initial
        self.learner = learner or CountingLearner(self)
        self.trainer = Trainer(self.protocol, self.learner)
        yield from self.protocol.declare(self.buffers, ModelSignature(variables, reference, mode))
        return self.buffers.weights[0].copy()

    def open_epoch(self, examples, **signature):
        signature = EpochSignature(examples, len(self.seeds), **signature)
        epoch = yield from self.trainer.open_epoch(signature, self.job.random.getrandbits(32))
        self.seeds.append(epoch.seed)
        return epoch

    def epoch(self, examples, *, break_after=None, **signature):
        """Returns the epoch's result, or None if the script breaks out of it after so many batches."""
        epoch = yield from self.open_epoch(examples, **signature)
        if break_after is None:
            return (yield from self.trainer.run(epoch))
        for _ in range(break_after):
            if not (batch := (yield from self.trainer.next_batch(epoch))):
                break
            yield from self.trainer.train(batch)
        return epoch.result

    def counts(self):
        """The true weights, at a moment when no worker pushes."""
        yield from self.protocol.barrier()
        yield from self.exchange.pull()
        counts = self.buffers.weights[0].copy()
        yield from self.protocol.barrier()
        return counts

    def _start_or_die(self, requests, timeout=0.0):
        if self.cut_push and self.cut_push[0] == self.pushes and isinstance(requests[0].message, Push):
            parts = [(self.exchange.routes.shards[shard].server, request) for shard, request in requests.items()]
            for shard in self.cut_push[1]:
                self.job.deliver(*parts[shard])
            self.undelivered = [part for shard, part in enumerate(parts) if shard not in self.cut_push[1]]
            self.kill()
            self.job.on_death(self)
            yield 0.0
        return (yield from self._start(requests, timeout))


class ScriptedJob:
    """A simulated job whose members a test starts one by one. It is also the source of its network's faults."""

    def __init__(self, cluster, seed=0, duplicates=0.0, timeout=TIMEOUT, **config):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.loop = EventLoop()
        self.network = Network(self.loop, {}, self)
        self.members = Members(self.network, JobConfig(cluster, Deadlines(timeout), **config))
        self.servers, self.workers = {}, []
        self.waits = set()  # all that parked requests were told
        self.duplicated = 0
        self.stalest = 0.0  # of all the pushes that any shard has applied
        self.latency = 0.002  # the mean of a round trip
        self.on_death = lambda worker: None
        self.on_request = lambda server, request: None  # before the server handles it
        self._duplicates = duplicates

    @property
    def now(self):
        return self.loop.now

    @property
    def leader(self):
        """The name of the server that coordinates."""
        return next(name for name, node in self.members.nodes.items() if node.election.leader)

    @property
    def coordinator(self):
        return self.members.nodes[self.leader].election.leader.coordinator

    def at(self, delay, action, *arguments):
        self.loop.after(delay, action, *arguments)

    def server(self, name, delay=0.0, memory=None, address=None):
        def start():
            self.members.start_server(server.process, name=name, memory=memory)
            listener = self.network.listeners[server.process.name]

            def handle(request, respond):
                self.on_request(server.process.name, request)
                listener.handle(request, lambda answer: (self.on_answer(answer), respond(answer)))

            self.network.listeners[server.process.name] = listener._replace(handle=handle)

        server = self.servers[address or name] = ScriptedMember(self, name, address or name)
        self.at(delay, start)
        return server

    def start_servers(self, memory=None):
        for name in self.cluster.server_members:
            self.server(name, memory=memory)
        return self

    def worker(self, name, script, delay=0.0, host="h", **traits):
        worker = ScriptedWorker(self, name, f"worker {len(self.workers)}")
        vars(worker).update(traits)
        self.workers.append(worker)
        self.at(delay, worker.start, script, host)
        return worker

    def tell(self, message, *context):
        """Send a request from outside the job. Returns the answer, if it comes at once."""
        return self.deliver(self.leader, Request(message, *context))

    def died(self, worker, restart=False):
        """Say what a launcher says."""
        self.tell(Died(worker.name, "worker", int(worker.session.client.instance_id), restart))

    def status(self):
        return to_dict(self.coordinator.status())

    def deliver(self, server, request):
        """Give a server a request, in no time. Returns the answer, if it comes at once."""
        return self.deliver_bytes(server, b"".join(ClientCodec().encode(request)))

    def deliver_bytes(self, server, content):
        node, answers = self.members.nodes[server], []
        try:
            request = ServerCodec(node.agent.shards.message_limit).decode(io.BytesIO(content))
        except ProtocolError as error:
            return Failure.of(error)
        dispatch.handle(node, request, answers.append)
        return answers[0] if answers else None

    def run(self):
        """Run until every process has ended. Returns the job's status."""

        def watch():
            if any(member.process.alive for member in (*self.servers.values(), *self.workers)):
                assert self.now < 6 * TIMEOUT, f"The job hangs, waiting for {self.waits}"
                self.at(0.05, watch)
            else:
                stop()

        stop, self.loop.stop = self.loop.stop, lambda: None
        self.at(0.0, watch)
        self.loop.run()
        return self.members.status

    def fate(self, sender, receiver, message, *, reply):
        duplicates = []
        if not reply and self.random.random() < self._duplicates:
            self.duplicated += 1
            duplicates.append(self._latency() * self.random.choice([1, 10, 100]))
        return Fate(late=self._latency() / 2, duplicates=duplicates)

    def holds(self, sender, receiver, release):
        return False

    def on_answer(self, answer):
        """Note an answer as it leaves a server."""
        if isinstance(answer, Waiting):
            self.waits.add(answer.reason)
        elif isinstance(answer, Pushed):
            self.stalest = max(self.stalest, answer.staleness)

    def _latency(self):
        return self.random.expovariate(1 / self.latency)


def epochs_of(learner, examples, epochs=1, *, reference=8, **signature):
    """A script that returns each epoch's result and the counts after it. `learner` makes one for a worker."""

    def script(worker):
        yield from worker.declare(reference=reference, learner=learner(worker))
        history = []
        for _ in range(epochs):
            history.append(((yield from worker.epoch(examples, **signature)), (yield from worker.counts())))
        return history

    return script


def start(script, seed=0, duplicates=0.0, names=NAMES):
    """A job of the `UNEQUAL` cluster, in which these of its workers run the script."""
    job = ScriptedJob(UNEQUAL, seed, duplicates).start_servers()
    for name in names:
        job.worker(name, script)
    return job


def assert_exactly_once(job, witness, examples=EXAMPLES):
    """Run the job. `witness` is there from the start, and returns the result of each epoch and the counts after it."""
    status = job.run()
    assert status["state"] == "finished", status["error"]
    assert witness.result, witness.error
    for epoch, (_, counts) in enumerate(witness.result, 1):
        np.testing.assert_array_equal(counts, np.tile(epoch * (np.arange(WIDTH) < examples), (SHARDS, 1)))
    assert [epoch["examples_by_shard"] for epoch in status["epochs"]] == [[examples] * SHARDS] * len(witness.result)
    assert sum(worker["examples"] for worker in status["workers"]) == examples * len(witness.result)
    assert np.frombuffer(witness.result[-1][0].metrics).tolist() == [examples]
    assert [server["bytes"] for server in status["servers"]] == [4 * WIDTH] * SHARDS
    return status
