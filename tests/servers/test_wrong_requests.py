"""Requests that are well typed but wrong are refused. None trips a handler, or anything else that a server runs."""

from contextlib import suppress
from random import Random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from heteps.errors import HetepsError, Moved, ProtocolError
from heteps.optimizers.plain import Frozen
from heteps.optimizers.sgd import SGD
from heteps.protocol.codec import ClientCodec, ServerCodec
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.memory import allocate
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.commands import PollCommand
from heteps.protocol.messages.leases import RequestLease
from heteps.protocol.messages.members import Exited, Leave, Resign
from heteps.protocol.messages.shards import Assign, Fetch, LookUpRows, Offset, Pull, Push, Replicate, ScanRows
from heteps.protocol.messages.training import Arrive, BarrierSignature, FinishTask, Mode, ModelSignature, Payload
from heteps.servers import dispatch
from heteps.tables.initial import Initial
from heteps.tables.spec import Table
from heteps.workers.buffers import Buffers
from heteps.workers.trainer import Trainer
from tests.support.arbitrary import Arbitrary, described
from tests.support.scripted_jobs import SHARDS, WIDTH, CountingLearner, ScriptedJob, cluster
from tests.support.wire import Trickle

EXAMPLES, EPOCHS, MEMORY = 24, 2, 1 << 20
CLUSTER = cluster(w={"replicas": 2})
COUNTS = Variable("counts", (SHARDS, WIDTH), "float32", 4, SGD().spec())
MODEL = ModelSignature([COUNTS], reference=8)
TABLE = Table("0.0", "table", 2, Initial("uniform", 0.0, 1.0, 0), rule_spec=SGD().spec(), optimizer=0)
PAYLOAD = Payload(tables=[TABLE])
MODES = [Mode(), Mode("bounded", max_staleness=1.0), Mode("sync")]


class RowLearner(CountingLearner):
    """A counting learner that also reads and pushes a row for each example."""

    def step(self, batch, iteration):
        keys = np.array(self.indices(batch), np.int64)
        (rows,) = yield from self.worker.protocol.rows.look_up([(TABLE, keys)])
        update = yield from super().step(batch, iteration)
        return update._replace(rows=[(TABLE, keys, np.ones_like(rows))])


def train(worker, model=MODEL, payload=PAYLOAD):
    """A script that makes every request of a worker."""
    worker.buffers, worker.trainer = Buffers(Layout([COUNTS])), Trainer(worker.protocol, RowLearner(worker))
    first_rows = [(TABLE, np.arange(4), np.ones((4, 2), np.float32))]
    yield from worker.protocol.declare(worker.buffers, model, payload, rows=lambda _: first_rows)
    for epoch in range(EPOCHS):
        yield from worker.epoch(EXAMPLES)
        yield from worker.protocol.draw(epoch, 0)
        yield from worker.protocol.share_logs(lambda: {"loss": 1.0})
    yield from worker.protocol.rows.scan(TABLE)
    return (yield from worker.counts())


def start(script, seed=0, **config):
    job = ScriptedJob(CLUSTER, seed, **config).start_servers(memory=MEMORY)
    for name in CLUSTER.worker_members:
        job.worker(name, script)
    return job


def send(job, server, request):
    """Give a server a request as a link would. Returns a list that gets the answer, as its sender would read it."""
    node, caller, answers = job.members.nodes[server], ClientCodec(), []
    other = ServerCodec(node.agent.shards.message_limit)
    decoded = other.decode(Trickle(caller.encode(request)))
    dispatch.handle(node, decoded, lambda answer: answers.append(caller.decode(Trickle(other.encode(answer)))))
    return answers


def disturbed_job(kind, seed):
    """Run a job in which wrong requests of one kind come just before some right ones, from the same senders.

    Most are refused. The others may end the job or mislead its workers, as any member's lie can.
    """
    random, answers = Random(f"{kind.__name__} {seed}"), []
    words = ["", "0.0", "checkpoint-1", "full", "1", "4", *CLUSTER.server_members, *CLUSTER.worker_members]
    arbitrary, calm_until = Arbitrary(random, words), random.choice([0.0, 0.0, random.uniform(0, 0.3)])

    def script(worker):
        with suppress(Exception):
            yield from train(worker, replace(MODEL, mode=MODES[seed % len(MODES)]))

    def resized(buffers):
        if random.random() < 0.7:
            return [buffer.copy() for buffer in buffers]
        sizes = [0, 2, 4, 8, 64, 512, *(buffer.size for buffer in buffers)]
        return [allocate(random.choice(sizes)) for _ in range(random.randrange(4))]

    def disturb(server, request):
        message, context, buffers, into, _ = request
        chance = 0.4 if type(message) is kind else 0.1 if type(message).__module__ == kind.__module__ else 0.02
        if job.now < calm_until or random.random() > chance:
            return
        message = arbitrary.changed(message) if type(message) is kind else arbitrary.value(described(kind))
        context = arbitrary.changed(context) if random.random() < 0.1 else context
        answers.append(send(job, server, Request(message, context, resized(buffers), resized(into))))

    job = start(script, seed, copies=1 + seed % 2, folder="saved", every=0.1)
    job.on_request = disturb
    if seed % 4 > 1:  # for the requests of an election and of a restore
        victim = "s-0" if seed % 2 else "s-1"
        job.at(0.2, job.servers[victim].kill)
        job.server(victim, delay=0.3, memory=MEMORY, address="restarted")
    job.at(3.0 if seed % 4 > 1 else 1.0, job.loop.stop)
    job.loop.run()  # raises what any handler or coroutine of a server has raised
    for node in job.members.nodes.values():
        node.election.step_down()  # which also makes the job's last status
    return answers


def misdeclared_job(seed):
    """Run a job whose workers agree on a declaration, or on a second one, that is not that of what they then send."""
    arbitrary = Arbitrary(Random(seed), ["", "float32", "normal", "divide"])
    model = replace(MODEL, mode=MODES[seed % len(MODES)])
    model, payload = [
        (arbitrary.changed(model), PAYLOAD),
        (replace(model, variables=[arbitrary.changed(COUNTS)]), PAYLOAD),
        (model, arbitrary.changed(PAYLOAD)),
        (model, Payload(tables=[arbitrary.changed(TABLE)])),
    ][seed % 4]

    def script(worker):
        with suppress(Exception):
            if seed % 5 < 2:
                yield from train(worker)
            yield from train(worker, model, payload)

    job = start(script, seed, folder="saved")
    job.at(1.0, job.loop.stop)
    job.loop.run()
    return job.status()


SEEDS = pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 24), marks=pytest.mark.long)], ids=str)


@SEEDS
@pytest.mark.filterwarnings("ignore:overflow encountered")  # a rate that is finite, but not as a float32
@pytest.mark.parametrize("kind", dispatch.HANDLERS, ids=lambda kind: kind.__name__)
def test_no_wrong_request_trips_a_server(kind, seeds):
    answers = [answer for seed in seeds for answer in disturbed_job(kind, seed)]
    assert any(answers) and all(len(answer) <= 1 for answer in answers)


@SEEDS
def test_no_wrong_declaration_trips_a_server(seeds):
    states = [misdeclared_job(seed)["state"] for seed in range(15 * seeds.start, 15 * seeds.stop)]
    assert "finished" in states


def assert_trained(job):
    """Run the job. Each of its workers must find that every example, and no other, has moved the weights."""
    status = job.run()
    assert status["state"] == "finished", status["error"]
    assert [epoch["examples_by_shard"] for epoch in status["epochs"]] == [[EXAMPLES] * SHARDS] * EPOCHS
    for worker in job.workers:
        np.testing.assert_array_equal(worker.result < 0, np.tile(np.arange(WIDTH) < EXAMPLES, (SHARDS, 1)))


DECLARATIONS = {
    "no iterations": (MODEL, Payload(iterations=[])),
    "a variable's optimizer": (replace(MODEL, variables=[replace(COUNTS, optimizer=1)]), PAYLOAD),
    "a table's optimizer": (MODEL, Payload(tables=[replace(TABLE, optimizer=1)])),
    "a negative optimizer": (MODEL, Payload(tables=[replace(TABLE, optimizer=-2)])),
    "a trained table with no rule": (MODEL, Payload(tables=[replace(TABLE, rule_spec=None)])),
    "one id for two tables": (MODEL, Payload(tables=[TABLE, TABLE])),
    "a table whose width has changed": (MODEL, Payload(tables=[replace(TABLE, width=3)])),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_a_wrong_declaration_is_refused_and_the_job_goes_on(name):
    def script(worker):
        buffers = Buffers(Layout([COUNTS]))
        yield from worker.protocol.declare(buffers, MODEL, PAYLOAD)
        with pytest.raises(HetepsError, match="A declaration is malformed"):
            yield from worker.protocol.declare(buffers, *DECLARATIONS[name])
        return (yield from train(worker))

    assert_trained(start(script))


@pytest.mark.parametrize(
    "change",
    [
        {"rule": Frozen().spec()},
        {"initial": ["cauchy", 0.0, 1.0, 0]},
        {"initial": ["normal", 0.0, 1.0, -1]},
        {"width": 0},
    ],
    ids=str,
)
def test_a_table_whose_rows_could_not_be_made_or_trained_does_not_decode(change):
    assert msgspec.convert(msgspec.to_builtins(TABLE), Table) == TABLE
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.to_builtins(TABLE) | change, Table)


@pytest.mark.parametrize("field", ["paused", "reports"])
def test_a_result_that_lacks_its_shard_is_asked_for_again(field):
    emptied = []

    def empty(server, request):
        if isinstance(poll := request.message, PollCommand) and poll.done and len(emptied) < SHARDS:
            emptied.extend(getattr(poll.done[1], field))
            setattr(poll.done[1], field, [])

    job = start(train, folder="saved")
    job.on_request = empty
    assert_trained(job)
    assert emptied


def changed(request, **fields):
    return request._replace(message=replace(request.message, **fields))


def instead(message):
    return lambda request: Request(message, request.context)


# For each: the kind of a right request, and the wrong one that its sender makes just before.
REFUSED = {
    "a push of another optimizer": (Push, lambda push: changed(push, optimizer=1)),
    "a push that lacks a buffer": (Push, lambda push: push._replace(buffers=push.buffers[1:])),
    "a push of another table": (Push, lambda push: changed(push, rows=[("9.9", 1)])),
    "a push of no epoch": (Push, lambda push: changed(push, epoch=None)),
    "a pull past the end": (Pull, lambda pull: changed(pull, offsets=[Offset(0, 0, 1 << 40)])),
    "a write to no section": (Assign, lambda write: changed(write, offsets=[Offset(9, 0, 0)])),
    "rows with no room": (LookUpRows, lambda read: read._replace(into=[])),
    "a scan with two buffers": (ScanRows, lambda scan: scan._replace(into=scan.into[:2])),
    "a fetch of no array": (Fetch, lambda fetch: changed(fetch, what=Offset(0, 9, 0))),
    "an entry out of turn": (Replicate, lambda entry: changed(entry, index=1 << 40)),
    "a lease of no epoch": (RequestLease, lambda lease: changed(lease, epoch=9)),
    "a task that was not given": (FinishTask, lambda finish: changed(finish, number=99)),
    "a worker's poll for commands": (Arrive, instead(PollCommand(None))),
    "a server's arrival": (PollCommand, instead(Arrive(0, BarrierSignature(), Payload()))),
    "a server's lease": (PollCommand, instead(RequestLease(0, 0, 1))),
    "a server that leaves": (PollCommand, instead(Leave(None))),
    "a server that resigns": (PollCommand, instead(Resign(None, "is tired"))),
    "a server that has exited": (RequestLease, instead(Exited("s-1"))),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_request_is_refused_and_the_job_goes_on(name):
    (kind, spoil), answers = REFUSED[name], []

    def disturb(server, request):
        if type(request.message) is kind and job.coordinator.job.ended is None:
            answers.append(send(job, server, spoil(request)))

    job = start(train, copies=2, folder="saved")
    job.on_request = disturb
    assert_trained(job)
    # One that comes while the shards change is told so before it is looked at.
    assert {type(answer.error()) for (answer,) in answers} - {Moved} == {ProtocolError}
