"""Gradient accumulation through the real trainer, judged by exact counts."""

from functools import partial

import numpy as np
import pytest

from heteps.optimizers.sgd import SGD
from heteps.protocol.messages.shards import Push
from heteps.protocol.messages.training import Mode
from heteps.testing import Fault, SimulatedCluster
from heteps.workers.accumulation import Accumulator
from heteps.workers.exchange import Update
from tests.support.accumulating import accumulating
from tests.support.counting import assert_counted
from tests.support.schedules import EPOCHS, Schedule
from tests.support.scripted_jobs import FILE, CountingLearner, FileLearner, ScriptedJob, StreamLearner, cluster
from tests.support.simulated_jobs import NOISE, UNEQUAL, assert_applied_once, count

STEPS, BATCH = 3, 8
ASYNC_SEEDS = [seed for seed in range(48) if Schedule(seed).mode == "async"]


@pytest.mark.mostly_long(4)
@pytest.mark.parametrize("seed", ASYNC_SEEDS)
def test_under_a_random_schedule_of_faults(seed):
    with accumulating(2 + seed % 5) as seen:
        result = Schedule(seed).run()
    assert seen.jobs == 1
    assert_counted(result.weights["counts"], EPOCHS, 1e-3)
    assert [epoch["inexact_examples"] for epoch in result.report["epochs"]] == [0] * EPOCHS


def test_a_sum_takes_one_push_and_outlasts_its_lease():
    """Steps are so long that each is leased by itself."""
    with accumulating(4):
        result = count(SimulatedCluster(UNEQUAL, overhead=0.6, faults=NOISE), examples=960)
    assert_applied_once(result)
    for worker in result.report["workers"]:  # two more in each epoch: its last sum, and the data's short batch
        assert worker["pushes"] <= worker["examples"] / worker["batch_size"] / 4 + 2 * 2


@pytest.mark.parametrize("kind", ["kill", "drain", "pause"])
@pytest.mark.parametrize("at", [0.025, 0.035, 0.045, 0.075])
def test_a_worker_that_goes_at_any_point_of_a_sum(kind, at):
    fault = Fault(kind, "middle", at=at, **({"seconds": 7} if kind == "pause" else {}))
    with accumulating(4):
        result = count(SimulatedCluster(UNEQUAL, faults=[fault]))
    assert result.fired[fault]
    assert_applied_once(result)


class Sum(Accumulator):
    steps = STEPS

    def __init__(self, worker):
        self.worker, self.value = worker, 0

    def flush(self, factor, iteration):
        self.worker.exchange.stage((0,), [np.float32(-factor / STEPS) * self.value])
        self.discard()
        return Update(STEPS * BATCH, 0)

    def discard(self):
        self.value = 0


def summing(base):
    """The learner with plain SGD on sums of mean gradients, which adds 1 for each example of a whole batch."""

    class Summing(base):
        def step(self, batch, iteration):
            worker, examples = self.worker, len(self.indices(batch))
            yield examples * worker.seconds_per_example
            worker.batches.append(batch)
            self.accumulator.value += self.gradient(batch) / examples
            rate = self.accumulator.flush(1, iteration).rate if iteration % STEPS == STEPS - 1 else None
            return Update(rate, examples, metrics=np.float64(examples).tobytes())

    def make(worker, **settings):
        learner = Summing(worker, **settings)
        learner.accumulator = Sum(worker)
        return learner

    return make


def script(worker, learner=None, size=32, epochs=3, after=lambda worker, epoch: (), **signature):
    learner = (learner or summing(CountingLearner))(worker)
    yield from worker.declare(reference=BATCH, mode=Mode(correction="none"), learner=learner, rule=SGD())
    results = []
    for epoch in range(epochs):
        results.append((yield from worker.epoch(size, **signature)))
        yield from after(worker, epoch)
    return results, (yield from worker.counts())


@pytest.mark.parametrize("reached", [(), (1,), (0, 2)])
@pytest.mark.parametrize(
    "data",
    [
        {"size": 100},
        {"size": None, "learner": partial(summing(StreamLearner), examples=100)},
        {"size": 4 * FILE, "unit": FILE, "learner": partial(summing(FileLearner), files=[30, 0, 45, 25])},
    ],
    ids=["arrays", "unknown length", "files"],
)
def test_a_sum_that_reaches_only_some_shards(data, reached):
    job = ScriptedJob(cluster(w={"replicas": 2, "batch_size": BATCH}), duplicates=0.3).start_servers()
    job.on_death = job.died
    witness = job.worker("w-0", partial(script, **data))
    victim = job.worker("w-1", partial(script, **data), cut_push=(STEPS, reached))
    assert job.run()["state"] == "finished" and victim.undelivered
    results, counts = witness.result
    assert_counted(counts[:, :100], 3)
    assert [np.frombuffer(result.metrics).tolist() for result in results] == [[100]] * 3


def alone(**settings):
    job = ScriptedJob(cluster(w={})).start_servers()
    return job, job.worker("w-0", partial(script, **settings))


def outcome(job, worker):
    """The inexact examples of each epoch, and the examples that each shard lacks. Three epochs are four whole sums."""
    status = job.run()
    assert status["state"] == "finished", status["error"]
    lacking = (3 - worker().result[1][:, :32]).sum(axis=1).round(3)
    return [epoch["inexact_examples"] for epoch in status["epochs"]], set(lacking.tolist())


@pytest.mark.parametrize("fenced", [False, True])
def test_a_lone_worker_carries_its_sum_over_the_end_of_an_epoch(fenced):
    job, worker = alone(after=lambda worker, epoch: worker.exchange.rejoin() if fenced else ())
    steps = set()
    job.on_request = lambda _, request: steps.update(
        [request.message.sequence] if isinstance(request.message, Push) and request.message.step_examples else []
    )
    assert outcome(job, lambda: worker) == ([0, 0, 0], {0})
    assert len(steps) == 4


def test_a_carried_sum_that_dies_with_its_worker_is_counted():
    def die(worker, epoch):
        if epoch == 1:  # with the last two of eight batches
            worker.kill()
            job.died(worker, restart=True)
            job.worker("w-0", partial(script, epochs=3))
            yield 0.0

    job, _ = alone(after=die)
    # The new process starts a new sum, whose last batch is left over at the end, as it is in Keras.
    assert outcome(job, lambda: job.workers[1]) == ([0, 0, 2 * BATCH], {3 * BATCH})


def test_a_carried_sum_is_delivered_when_another_worker_has_joined():
    """Batch sizes change with that, so the sum is pushed by itself."""

    def join(worker, epoch):
        if epoch == 0:
            job.worker("v-0", script)
            yield 0.5

    job = ScriptedJob(cluster(w={"speed": 3}, v={"speed": 1, "replicas": 0})).start_servers()
    worker = job.worker("w-0", partial(script, after=join))
    assert outcome(job, lambda: worker) == ([0, 0, 0], {0})
