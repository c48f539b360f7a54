"""Faults at awkward moments of a script. Each of these once went wrong."""

import struct

import msgspec
import numpy as np
import pytest

from heteps.errors import ProtocolError
from heteps.protocol.codec import MAGIC, VERSION, encode
from heteps.protocol.messages.training import BarrierSignature, Payload
from heteps.servers.dispatch import HANDLERS
from heteps.workers.exchange import Update
from heteps.workers.worker import _Task
from tests.support.scripted_jobs import WIDTH, ScriptedJob, cluster

SAVED = {"folder": "memory", "every": 0.2}
PAIR = ("w-0", "w-1")


def two_epochs(worker):
    yield from worker.declare()
    for _ in range(2):
        yield from worker.epoch(WIDTH)
    return (yield from worker.counts())


@pytest.mark.parametrize("seed", range(4))
def test_the_first_server_restarts_while_the_chief_validates(seed):
    def validate(broadcast):
        if job.servers["s-0"] is first:
            first.kill()
            job.server("s-0", delay=1 + 0.03 * seed)
        yield 0.5
        return Payload(logs={"loss": 1.0})

    def script(worker):
        yield from worker.declare()
        yield from worker.epoch(64)
        yield 0.5
        return (yield from worker.protocol._collective(BarrierSignature(), Payload(), _Task("logs", validate)))[1]

    job = ScriptedJob(cluster(w={"replicas": 2}), seed, **SAVED).start_servers()
    first, workers = job.servers["s-0"], [job.worker(name, script) for name in PAIR]
    assert job.run()["state"] == "finished"
    assert [worker.result for worker in workers] == [Payload(logs={"loss": 1.0})] * 2


def test_a_replacement_with_another_script_does_not_end_the_job():
    job = ScriptedJob(cluster(w={})).start_servers()
    job.worker("w-0", two_epochs, cut_push=(3, (0,)))
    job.on_death = job.died
    wrong = job.worker("w-0", lambda worker: worker.declare(width=64), delay=1)
    right = job.worker("w-0", two_epochs, delay=2)
    assert job.run()["state"] == "finished"
    assert "differ" in str(wrong.error)
    np.testing.assert_array_equal(right.result, 2)


def test_a_chief_that_is_lost_after_the_last_collective_is_waited_for():
    def script(worker):
        yield from two_epochs(worker)
        if worker.protocol.is_chief:
            if worker is job.workers[0]:
                worker.process.terminate()
            yield 2.0
            saved.append(worker)
        yield 1.0

    job, saved = ScriptedJob(cluster(w={"replicas": 2})).start_servers(), []
    for name in PAIR:
        job.worker(name, script)
    again = job.worker("w-0", script, delay=5)
    assert job.run()["state"] == "finished"
    assert saved == [again]


@pytest.mark.parametrize("seconds", [0.0, 3.0])
def test_a_shard_is_never_restored_from_before_the_script_set_the_weights(seconds):
    def script(worker):
        yield from worker.declare()
        yield 1.0
        worker.buffers.weights[0][:] = 7
        job.latency = 0.002 if seconds else 0.05
        yield from worker.protocol.synchronize(changed=True)
        yield seconds
        if job.servers["s-1"] is first:
            first.kill()
            job.server("s-1", delay=0.5)
        return (yield from worker.counts())

    job = ScriptedJob(cluster(w={}), folder="memory", every=30).start_servers()
    first, worker = job.servers["s-1"], job.worker("w-0", script)
    assert job.run()["checkpoints"]["rollbacks"] == 1
    np.testing.assert_array_equal(worker.result, 7)


def test_an_epoch_that_all_workers_leave_is_open_in_the_last_checkpoint():
    def leave(worker):
        yield from worker.declare()
        yield from worker.epoch(WIDTH, break_after=3)

    first = ScriptedJob(cluster(w={}), **SAVED).start_servers()
    first.worker("w-0", leave)
    assert first.run()["epochs"][0]["examples"] == 24
    second = ScriptedJob(cluster(w={}), **SAVED)
    second.members._disk = first.members._disk
    worker = second.start_servers().worker("w-0", two_epochs)
    assert second.run()["workers"][0]["examples"] == 2 * WIDTH - 24
    np.testing.assert_array_equal(worker.result, 2)


@pytest.mark.parametrize("victim", ["s-0", "s-2"])
@pytest.mark.parametrize("how", ["kill", "drain"])
def test_pushes_outside_an_epoch_count_once_through_the_loss_of_a_server(victim, how):
    def script(worker):
        yield from worker.declare()
        worker.buffers.gradients[0][:] = 1
        for _ in range(200):
            yield from worker.exchange.apply(Update(1.0, 8))
        return (yield from worker.counts())

    job = ScriptedJob(cluster(w={"replicas": 2}), duplicates=0.1, copies=2).start_servers()
    workers = [job.worker(name, script) for name in PAIR]
    job.at(0.4, lambda: job.servers[victim].kill() if how == "kill" else job.servers[victim].process.terminate())
    assert any(victim in event["text"] for event in job.run()["events"])
    np.testing.assert_array_equal(workers[0].result, 400)


def test_no_malformed_copy_of_a_request_harms_the_job():
    """Each field of each kind of request to the coordinator is left out, or given a value of the wrong type."""
    job, kinds = ScriptedJob(cluster(w={"replicas": 2}), **SAVED, copies=2).start_servers(), set()
    workers = [job.worker(name, two_epochs) for name in PAIR]

    def deliver(context, message):
        header = encode((context, None, message))
        return job.deliver_bytes("s-0", struct.pack("<4sHI", MAGIC, VERSION, len(header)) + header)

    def on_request(server, request):
        context, message = (msgspec.msgpack.decode(encode(part)) for part in (request.context, request.message))
        info, signature = getattr(request.message, "info", None), getattr(request.message, "signature", None)
        kind = message[0], info and info.role, type(signature)
        if server != "s-0" or HANDLERS[type(request.message)].component != "election" or kind in kinds:
            return
        kinds.add(kind)
        for at in range(len(context)):
            deliver([*context[:at], *context[at + 1 :]], message)
            assert deliver([*context[:at], [[-1.5]], *context[at + 1 :]], message).is_a(ProtocolError)
        for at in range(1, len(message)):
            deliver(context, [*message[:at], *message[at + 1 :]])
            assert deliver(context, [*message[:at], [[-1.5]], *message[at + 1 :]]).is_a(ProtocolError)

    job.on_request = on_request
    assert job.run()["state"] == "finished"
    assert {"Join", "Arrive", "FinishTask", "RequestLease", "Follow", "PollCommand", "Leave"} <= {
        kind[0] for kind in kinds
    }
    np.testing.assert_array_equal(workers[0].result, 2)


@pytest.mark.parametrize(("leased", "examples"), [(True, 0), (False, 8)])
def test_the_report_counts_the_batch_of_a_worker_that_is_lost_with_no_lease(leased, examples):
    def script(worker):
        yield from worker.declare()
        if leased:
            yield from worker.epoch(WIDTH)
        for _ in range(0 if leased else 5):
            yield from worker.exchange.apply(Update(1.0, 8))
        yield 2.0

    job = ScriptedJob(cluster(w={"replicas": 2})).start_servers()
    _, victim = (job.worker(name, script) for name in PAIR)
    job.at(1.5, lambda: (victim.kill(), job.died(victim)))
    assert job.run()["inexact_examples"] == examples
