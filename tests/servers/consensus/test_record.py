"""A job as the leader records it, against the job itself."""

from itertools import product

import msgspec
import pytest

from heteps.coordinator import record
from heteps.protocol.messages.training import Mode, Payload
from tests.support.scripted_jobs import EXAMPLES, NAMES, UNEQUAL, ScriptedJob

# The record must have every attribute of a job but those that the next leader rebuilds.
PARTS = {"membership", "epochs", "history"}  # which are compared piece by piece
REBUILT = {
    "sizer",
    "shares",
    "tallies",
    "gauges",
    "changes",
    "dirty",
    "drawn",
    "now",
    "revision",
    "report",
    "delay",
    "_gathering",
    "measuring",
}
MEMBERSHIP_REBUILT = {"_by_id", "_lists", "_unrecorded", "_working", "_found", "resumed"}
LAGGING = {"pushes", "batch_sizes"}  # figures for the report, which go along with the next change


def whole(job):
    values = {name: value for name, value in vars(job).items() if name not in PARTS | REBUILT}
    values |= {name: value for name, value in vars(job.membership).items() if name not in MEMBERSHIP_REBUILT}
    values |= {"epochs": [(type(epoch).__name__, epoch.signature, epoch.record) for epoch in job.epochs]}
    values |= {"events": list(job.events), "expected": list(values["expected"]), "collectives": job.collectives.runs}
    plain = msgspec.to_builtins(values, enc_hook=lambda settings: settings.model_dump())
    return msgspec.msgpack.decode(msgspec.msgpack.encode(plain))  # in which a tuple equals a list


@pytest.mark.parametrize("mode", [Mode(), Mode("bounded", max_staleness=2)], ids=["async", "bounded"])
def test_a_job_survives_its_record_throughout(mode):
    def script(worker):
        yield from worker.declare(mode=mode)
        for epoch in range(12):  # past 10, where the keys of a series no longer sort as numbers
            yield from worker.epoch(EXAMPLES if epoch < 2 else 5)
            yield from worker.protocol.barrier(Payload(logs={"loss": 1 / (1 + epoch)}))
        for number in range(45):  # which are folded
            yield from worker.protocol.barrier(Payload(seed=number % 2 * (number < 25)))
        for stream, sequence in product((7, 8), range(3)):
            yield from worker.protocol.draw(stream, sequence)
        yield 3.0

    def compare(lagging=LAGGING):
        election = job.members.nodes["s-0"].election
        if not election.state.entries:
            return None
        live, restored = whole(election.leader.coordinator.job), whole(record.job_from(election.state.entries))
        for name in live.keys() - lagging:
            assert restored[name] == live[name], name
        return restored

    job = ScriptedJob(UNEQUAL, copies=2, folder="memory", every=0.5).start_servers()
    for name in NAMES:
        job.worker(name, script, cut_push=(2, (1,)) if name == "a-0" else None)
    job.on_death = lambda worker: (job.died(worker, restart=True), job.worker("a-0", script, delay=0.2))
    job.on_request = lambda server, request: server == "s-0" and job.random.random() < 0.2 and compare()
    assert job.run()["state"] == "finished"
    last = compare(lagging=())
    assert len(last["epochs"]) == 12 and last["streams"] and last["events"] and last["pushes"]
    history = job.coordinator.job.history.summary(job.now)
    restored = record.job_from(job.members.nodes["s-0"].election.state.entries).history.summary(job.now)
    assert restored.workers == history.workers and sum(sum(each.examples) for each in history.workers) > EXAMPLES
