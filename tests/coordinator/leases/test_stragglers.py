"""A slow worker does not slow a job. The oracle is the same job without it, in virtual time, and exact counts."""

import re
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from msgspec import convert

from heteps.monitoring.text import status_lines
from heteps.protocol.messages.leases import Reach
from heteps.protocol.status import Status
from heteps.testing import Fault, SimulatedCluster
from heteps.testing.script import Script
from heteps.workers.trainer import Loaded
from tests.support.counting import assert_counted
from tests.support.scripted_jobs import (
    FILE,
    CountingLearner,
    FileLearner,
    ScriptedJob,
    StreamLearner,
    assert_exactly_once,
    cluster,
    epochs_of,
)
from tests.support.simulated_jobs import BATCH, COPIES, count, regression

STEP = 0.1  # seconds of a usual worker
SPEED = BATCH / STEP
WITHIN = 1.05
PATIENCE = 1.0 + 0.2 + STEP  # a step that is overdue is found at the next check, and computed again


def simulated(ratio=None, *, slow=1, chief=False, link=None, group=(), **settings):
    """Three usual workers, and `slow` ones whose steps take `ratio` times as long, to compute or over their `link`."""
    usual, others = {"usual": {"replicas": 3, **dict(group)}}, {"slow": {"replicas": slow, **dict(group)}}
    workers = usual if ratio is None else others | usual if chief else usual | others
    speed = {"*": SPEED} | ({"slow": SPEED / ratio} if ratio and not link else {})
    bandwidth = {"slow": f"{2 * 8 * link / (STEP * ratio) / 1e6:.6f}Mbit"} if link else None
    shape = {"servers": {"s": {"replicas": 2, "share": 1}}, "workers": workers}
    return SimulatedCluster(shape, speed=speed, bandwidth=bandwidth, timeout=900, **settings)


def report(cluster, mode="async", examples=1600, epochs=3):
    """Of a job in which each example was applied once at each shard."""
    rounds = {"batch_size": 3 * BATCH, "learning_rate": 3 * BATCH} if mode == "sync" else {}
    result = count(cluster, mode, examples=examples, epochs=epochs, **rounds)
    assert_counted(result.weights["counts"], epochs, 1e-3)
    assert [epoch["examples_by_shard"] for epoch in result.report["epochs"]] == [[examples] * 2] * epochs
    return result.report


@cache
def without(mode="async", examples=1600, epochs=3):
    return report(simulated(), mode, examples, epochs)


def seconds(report):
    """Of each epoch, from the end of the one before: so the barriers between them count."""
    ends = [epoch["started"] + epoch["seconds"] for epoch in report["epochs"]]
    return np.diff([report["epochs"][0]["started"], *ends])


def assert_no_fault(report):
    assert [event["text"] for event in report["events"] if "is now the chief" not in event["text"]] == []
    assert report["refused"]["stale"] == 0
    assert all(worker["state"] == "left" for worker in report["workers"])


def slowed(monkeypatch, name, factor):
    """Multiply a worker's step times by a function of the job's time."""
    compute = Script.compute

    def scaled(self, worker, examples):
        return compute(self, worker, examples) * (factor(self._members.network.loop.now) if worker == name else 1)

    monkeypatch.setattr(Script, "compute", scaled)


FLEETS = {
    "one": {},
    "several": {"slow": 5},
    "the chief": {"chief": True},
    "a set batch size": {"group": {"batch_size": BATCH}},
    "its link": {"link": 4 * COPIES * 1600},
}


@pytest.mark.mostly_long(4)
@pytest.mark.parametrize("ratio", [100, 3, 10, 30, 1000])
@pytest.mark.parametrize("fleet", FLEETS)
def test_every_epoch_is_as_short_as_without_slow_workers(fleet, ratio):
    found = report(simulated(ratio, **FLEETS[fleet]))
    assert (seconds(found) <= WITHIN * seconds(without())).all()
    assert_no_fault(found)
    assert ratio < 30 or all(w["batch_size"] == BATCH for w in found["workers"] if w["name"].startswith("usual"))


@pytest.mark.long
def test_in_long_epochs_it_is_sized_from_its_first_step_and_then_helps():
    found = report(simulated(100), examples=6400, epochs=2)
    assert (seconds(found) < 1.005 * seconds(without(examples=6400, epochs=2))).all()
    slow = found["workers"][-1]
    assert (slow["batch_size"], slow["refused"]["stale"]) == (BATCH // 8, 1) and slow["pushes"] >= 10


@pytest.mark.parametrize("ratio", [5, 100])
def test_short_epochs_wait_once(ratio):
    found, usual = seconds(report(simulated(ratio), examples=320, epochs=8)), seconds(without(examples=320, epochs=8))
    assert found[0] <= PATIENCE
    assert (found[1:] <= WITHIN * usual[1:]).all()


@pytest.mark.mostly_long(3)
@pytest.mark.parametrize("ratio", [100, 3, 10, 1000])
@pytest.mark.parametrize("mode", ["bounded", "sync"])
def test_bounded_and_sync_mode_wait_once(mode, ratio):
    found = report(simulated(ratio), mode, 960)
    extra = seconds(found) - WITHIN * seconds(without(mode, 960))
    assert extra[0] <= PATIENCE and (extra[1:] <= 0).all()
    assert max(worker["staleness_max"] for worker in found["workers"]) <= (4 if mode == "bounded" else 0)
    assert_no_fault(found)


@pytest.mark.parametrize("stalls", [False, True], ids=["from the start", "in mid-job"])
def test_a_round_that_is_taken_over_is_still_the_step_of_one_machine(monkeypatch, stalls):
    def trained(cluster):
        return cluster.train(*regression(), 200, "adam", learning_rate=0.05, batch_size=48, epochs=8, mode="sync")

    alone = trained(SimulatedCluster(workers=1))
    if stalls:
        slowed(monkeypatch, "slow-0", lambda now: 40 if 1.0 < now < 1.2 else 1)
    result = trained(simulated(1 if stalls else 40))
    assert seconds(result.report).max() < 5 * STEP + PATIENCE  # the step itself takes 3 s
    for name, weights in alone.weights.items():
        np.testing.assert_allclose(result.weights[name], weights, atol=1e-5)


def test_a_worker_that_turns_slow_and_recovers(monkeypatch):
    slowed(monkeypatch, "slow-0", lambda now: 100 if 3 < now < 30 else 1)
    found = report(simulated(1), epochs=14)
    assert seconds(found).max() <= WITHIN * seconds(without()).max()
    assert seconds(found)[-1] < 0.8 * seconds(without())[-1]
    assert found["workers"][-1]["slowdown"] is None
    assert_no_fault(found)


@pytest.mark.parametrize("at", [0.5, 2.3])
def test_a_stall_costs_at_most_the_patience_and_leaves_no_trace(at):
    pause = Fault("pause", "slow-0", at=at, seconds=4)
    found = report(simulated(1, faults=[pause]), epochs=4)
    assert seconds(found)[0] <= max(at + 2 * PATIENCE, seconds(without())[0] * WITHIN)
    assert [(worker["batch_size"], worker["slowdown"]) for worker in found["workers"]] == [(BATCH, None)] * 4
    assert_no_fault(found)


@pytest.mark.parametrize("mode", ["async", "bounded", "sync"])
def test_nothing_is_taken_over_while_a_server_stands_still(monkeypatch, mode):
    steps = []
    slowed(monkeypatch, "usual-0", lambda now: steps.append(now) or 1)
    found = report(simulated(faults=[Fault("pause", "s-1", at=0.35, seconds=2.5)]), mode, 192, 1)
    assert len(steps) == found["workers"][0]["pushes"]
    assert_no_fault(found)


def test_first_steps_that_all_take_long_make_nobody_slow(monkeypatch):
    """As when each worker compiles its step, and one takes half as long again."""
    compute, compiled = Script.compute, set()

    def compiling(self, worker, examples):
        extra = 0 if worker in compiled else 15 if worker == "slow-0" else 10
        compiled.add(worker)
        return compute(self, worker, examples) + extra

    monkeypatch.setattr(Script, "compute", compiling)
    found = report(simulated(1), examples=320)
    assert [(worker["batch_size"], worker["slowdown"]) for worker in found["workers"]] == [(BATCH, None)] * 4
    assert found["workers"][-1]["examples"] == pytest.approx(2 * 80 + BATCH, abs=BATCH)


@pytest.mark.mostly_long(3)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mode", ["async", "bounded", "sync"])
@pytest.mark.parametrize(("ratio", "jitter"), [(1, 0.5), (2, 0.2)])
def test_noise_makes_nobody_slow(ratio, jitter, mode, seed):
    found = report(simulated(ratio, jitter=jitter, seed=seed), mode, 960, 4)
    assert [worker["slowdown"] for worker in found["workers"]] == [None] * 4
    assert found["workers"][-1]["examples"] > 0.7 * 4 * 960 / (3 * ratio + 1)


def test_the_status_names_it():
    status = convert(report(simulated(100), epochs=5), Status)
    assert [worker.slowdown for worker in status.workers] == [None, None, None, pytest.approx(100, rel=0.05)]
    assert "slow-0 is 100 times slower" in status.bottleneck.text and "usual" not in status.bottleneck.text
    assert [line.split()[0] for line in status_lines(status) if ", slow" in line] == ["slow-0"]


def scripted(learner, size, ratio, epochs=3, seconds=0.02, **signature):
    """The seconds of each epoch, with two usual workers and, given a `ratio`, a slow one."""
    script = epochs_of(learner, size, epochs, reference=2, **signature)
    job = ScriptedJob(cluster(w={"replicas": 2 + bool(ratio), "batch_size": 2})).start_servers()
    job.latency = 0.0002
    for index, factor in enumerate([1, 1, ratio] if ratio else [1, 1]):
        job.worker(f"w-{index}", script, seconds_per_example=seconds * factor)
    status = assert_exactly_once(job, job.workers[0], 120)
    assert status["events"] == [] and status["refused"]["stale"] == 0
    return np.array([epoch["seconds"] for epoch in status["epochs"]]), job


@pytest.mark.parametrize("ratio", [3, 10, 100])
@pytest.mark.parametrize(
    ("learner", "size", "signature"),
    [
        (lambda worker: FileLearner(worker, [20] * 6), 6 * FILE, {"unit": FILE}),
        (lambda worker: StreamLearner(worker, 120), None, {}),
    ],
    ids=["files", "data of unknown length"],
)
def test_leases_whose_examples_are_not_known(learner, size, signature, ratio):
    usual, found = (scripted(learner, size, each, **signature)[0] for each in (None, ratio))
    assert found[0] <= max(WITHIN * usual[0], PATIENCE + 0.4)  # the time of one file
    assert (found[1:] <= WITHIN * usual[1:]).all()


@pytest.mark.parametrize(("reopens", "longest"), [(True, 1.6), (False, 4.1)])
def test_a_lease_is_taken_over_only_by_a_worker_whose_data_can_go_back_to_it(reopens, longest):
    class Sequential(CountingLearner):
        def reach(self):
            return Reach(self.worker.batches[-1].start if self.worker.batches else 0, reopens)

    found, job = scripted(Sequential, 120, 100, epochs=1)
    went_back = [a.start > b.start for worker in job.workers for a, b in pairwise(worker.batches)]
    assert (sum(went_back), found[0] < longest) == (reopens, True)


class SmallBatches(CountingLearner):
    """A counting learner whose batches of 8 positions hold so many examples each, as those of a data loader may."""

    def __init__(self, worker, sizes):
        super().__init__(worker)
        self.sizes = sizes

    def indices(self, batch):
        first = sum(self.sizes[: batch.start // 8])
        return range(first, first + self.sizes[batch.start // 8])

    def load_batch(self, batch):
        return Loaded(batch.size, len(self.indices(batch)))


def slowdowns(sizes, ratio):
    """Of two workers with steps so long that each lease is one batch, after two epochs."""
    script = epochs_of(lambda worker: SmallBatches(worker, sizes), 8 * len(sizes), 2, nominal=True)
    job = ScriptedJob(cluster(w={"replicas": 2, "batch_size": 8})).start_servers()
    for index, factor in enumerate([1, ratio]):
        job.worker(f"w-{index}", script, seconds_per_example=factor * 0.6 / sizes[0])
    return [worker["slowdown"] for worker in assert_exactly_once(job, job.workers[0], sum(sizes))["workers"]]


@pytest.mark.parametrize("full", [9, 10])
def test_a_short_last_batch_makes_nobody_slow(full):
    assert slowdowns([8] * full + [1], 1) == [None, None]


def test_a_slow_worker_is_found_where_every_batch_is_short():
    assert slowdowns([4] * 20, 4) == [None, pytest.approx(4, rel=0.05)]


def test_an_example_that_is_slow_on_every_worker_is_taken_over_once():
    class Stuck(CountingLearner):
        def step(self, batch, iteration):
            self.worker.seconds_per_example = 2.0 if batch.start == 118 else 0.02
            return super().step(batch, iteration)

    _, job = scripted(Stuck, 120, None, epochs=1)
    assert sum(batch.start == 118 for worker in job.workers for batch in worker.batches) == 2


def test_nothing_is_taken_over_while_a_drain_holds_pushes(monkeypatch):
    steps, compute = [], Script.compute
    monkeypatch.setattr(Script, "compute", lambda *arguments: steps.append(arguments) or compute(*arguments))
    faults = [Fault("drain", "s-1", at=0.35), Fault("delay", op="fetch", by=1.4)]
    found = count(simulated(1.5, faults=faults), "bounded", examples=192, epochs=1, max_staleness=0).report
    assert float(re.search(r"held for (\S+) s", " ".join(event["text"] for event in found["events"]))[1]) > 1.5
    assert len(steps) == 192 // BATCH
