"""The log of collectives gives back what a plain list would, and barriers take no room in it."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from heteps.coordinator import saved_job
from heteps.coordinator.collective_log import CollectiveLog, Run
from heteps.coordinator.collectives import Collective
from heteps.protocol.messages.commands import ShardState
from heteps.protocol.messages.training import Arrive, BarrierSignature, Broadcast, EpochSignature, Payload
from heteps.workers.exchange import Update
from tests.support.scripted_jobs import WIDTH, ScriptedJob, cluster

KINDS = {
    "barrier": (BarrierSignature(), Payload(), Payload()),
    "place": (BarrierSignature("here"), Payload(), Payload()),
    "value": (BarrierSignature(), Payload(seed=1), Payload()),
    "logs": (BarrierSignature(), Payload(), Payload(logs={"loss": 1.0})),
    "weights": (BarrierSignature(), Payload(), Payload(changed=True)),
    "epoch": (EpochSignature(1, 0), Payload(), Payload()),
}
# Patterns of kinds, each with how often it is repeated, and for how many collectives of that the job trains.
SCRIPTS = st.lists(
    st.tuples(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=4), st.integers(1, 25), st.integers(0, 40)),
    min_size=1,
    max_size=4,
)


def plain_list(script):
    found, pushes = [], 0
    for pattern, times, training in script:
        for number, (signature, chief, result) in enumerate(map(KINDS.get, pattern * times)):
            pushes += number < training
            found.append(Collective("w", signature, None, Broadcast(chief, pushes=pushes), result))
    return found


def seen(collective):
    return collective.signature, collective.broadcast.chief, collective.result


@given(SCRIPTS, st.data())
def test_it_answers_as_a_list_does(script, data):
    plain, log, recorded = plain_list(script), CollectiveLog(), {}
    for collective in plain:
        log.append(copy.deepcopy(collective))
        recorded |= {index: msgpack.encode(run) for index, run in log.take_unrecorded()}
    log = CollectiveLog([msgpack.decode(recorded[index], type=Run) for index in range(len(log.runs))])
    assert [seen(log[number]) for number in range(len(log))] == list(map(seen, plain))
    assert all(log[number].broadcast.pushes >= each.broadcast.pushes for number, each in enumerate(plain))
    start = data.draw(st.integers(0, len(plain) - 1))
    assert {repr(seen(each)) for _, each in log.stored(start)} == {repr(seen(each)) for each in plain[start:]}
    trained = any(each.opens_epoch or each.broadcast.pushes > plain[start].broadcast.pushes for each in plain[start:])
    assert log.has_trained(start, len(log)) == trained
    log.truncate(start)
    for collective in plain[::-1]:
        log.append(copy.deepcopy(collective))
    assert [seen(log[number]) for number in range(len(log))] == list(map(seen, plain[:start] + plain[::-1]))


def stepping(steps, differs_at=None):
    """A script with a push and a pattern of three barriers at each step."""

    def script(worker):
        yield from worker.declare()
        seeds = []
        for step in range(steps):
            worker.exchange.buffers.gradients[0][:] = 1
            yield from worker.exchange.apply(Update(1.0, 8))
            for place in (None, None, "there" if step == differs_at else "here"):
                passed = yield from worker.protocol.barrier(Payload(seed=bool(place) * 5), BarrierSignature(place))
                seeds.append(passed.chief.seed)
        yield from worker.epoch(WIDTH)
        yield 2.0
        return seeds

    return script


def job_of(steps, **settings):
    job = ScriptedJob(cluster(w={"replicas": 2}), **settings).start_servers()
    job.latency = 1e-4
    return job, [job.worker(f"w-{number}", stepping(steps)) for number in range(2)]


def test_checkpoints_and_the_record_do_not_grow_with_barriers():
    sizes = []
    for steps in (20, 200):
        job, _ = job_of(steps)
        assert job.run()["state"] == "finished"
        entries = job.members.nodes["s-0"].election.state.entries
        record = sum(len(value) for key, value in entries.items() if key.startswith("run"))
        sizes.append((record, len(saved_job.save(job.coordinator.job, ShardState()))))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.25)


@pytest.mark.parametrize("differs_at", [None, 60])
def test_a_late_worker_replays_a_run_with_a_few_requests(differs_at):
    job, (first, _) = job_of(100)
    arrivals, late = [], []

    def on_request(server, request):
        if isinstance(request.message, Arrive) and request.context.name == "w-2":
            arrivals.append(request.message.number)
        if job.coordinator.job.epochs and not late:
            late.append(job.worker("w-2", stepping(100, differs_at)))

    job.on_request = on_request
    assert job.run()["state"] == "finished"
    assert len(arrivals) < 10
    if differs_at:
        assert "there on w-2" in str(late[0].error)
    else:
        assert late[0].result == first.result == [0, 0, 5] * 100
