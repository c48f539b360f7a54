"""Sync mode against one machine, and bounded mode against its bound."""

import random

import numpy as np
import pytest

from heteps.optimizers.adam import Adam
from heteps.optimizers.sgd import SGD
from heteps.protocol.messages.training import Mode
from heteps.workers.exchange import Update
from heteps.workers.trainer import Loaded
from tests.support.scripted_jobs import (
    EXAMPLES,
    NAMES,
    SHARDS,
    UNEQUAL,
    ScriptedJob,
    StreamLearner,
    assert_exactly_once,
    cluster,
)

RATE = 0.01
DATA = np.random.RandomState(0)
X, Y, INITIAL = DATA.randn(400, 12), DATA.randn(400, 8), (DATA.randn(12, 8) / 4).astype("float32")
THREE = cluster(a={"batch_size": 40}, b={"batch_size": 36}, c={"batch_size": 20})
MOMENTUM = SGD(momentum=0.9)
SYNC = Mode("sync")


def gradient(weights, start, stop):
    out = np.tanh(X[start:stop] @ weights)
    return X[start:stop].T @ ((out - Y[start:stop]) * (1 - out**2)) / (stop - start)


def one_machine(rule, examples, epochs=2):
    w, m, v = INITIAL.astype(float), 0, 0
    for t, start in enumerate([*range(0, examples, 96)] * epochs, 1):
        g = gradient(w, start, min(start + 96, examples))
        if rule == MOMENTUM:
            m = 0.9 * m - RATE * g
            w = w + m
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            w = w - RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)
    return w


class Regression(StreamLearner):
    """The learner of the model that `one_machine` trains. In sync mode the data ends at a round's start."""

    def load_batch(self, batch):
        if batch.round[0] >= self.examples:
            return None
        return super().load_batch(batch) or Loaded(batch.size, 0)

    def step(self, batch, iteration):
        worker = self.worker
        yield batch.size * worker.seconds_per_example
        worker.exchange.stage((0,), [gradient(worker.buffers.weights[0], batch.start, batch.stop).astype("float32")])
        worker.batches.append(batch.size)
        return Update(RATE, batch.size)


def fit(rule, examples, epochs=2, known=True, stop_after=None):
    def script(worker):
        learner, (rows, width) = Regression(worker, examples), INITIAL.shape
        learner.stop_after = stop_after
        yield from worker.declare(INITIAL, width, 96, SYNC, learner=learner, rule=rule, rows=rows)
        assert len(worker.exchange.routes.shards) == SHARDS
        for _ in range(epochs):
            yield from worker.epoch(examples if known else None)
        yield from worker.exchange.pull()
        return worker.buffers.weights[0].copy()

    return script


def run(shape, script, seed=0, duplicates=0.0):
    job = ScriptedJob(shape, seed, duplicates).start_servers()
    for name in shape.worker_members:
        job.worker(name, script)
    job.run()
    return job


def assert_all_have(job, weights):
    for worker in job.workers:
        assert worker.error is None
        np.testing.assert_allclose(worker.result, weights, atol=1e-5, rtol=0)


@pytest.mark.mostly_long(5)
@pytest.mark.parametrize("rule", [MOMENTUM, Adam()], ids=["sgd", "adam"])
@pytest.mark.parametrize("examples", [384, 300, 97, 2, 1])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("duplicates", [0.0, 0.7])
def test_unequal_workers_give_the_update_of_one_batch(rule, examples, known, duplicates):
    job = run(THREE, fit(rule, examples, known=known), examples, duplicates)
    assert_all_have(job, one_machine(rule, examples))
    assert [epoch["examples_by_shard"] for epoch in job.status()["epochs"]] == [[examples] * SHARDS] * 2
    if examples == 384:
        assert [worker.batches for worker in job.workers] == [[40] * 8, [36] * 8, [20] * 8]


def test_what_passes_max_batch_size_goes_to_the_others():
    job = run(cluster(a={"max_batch_size": 10}, b={"replicas": 2}), fit(MOMENTUM, 192))
    assert_all_have(job, one_machine(MOMENTUM, 192))
    assert [set(worker.batches) for worker in job.workers] == [{10}, {43}, {43}]


def test_limits_that_cannot_add_up_to_a_round_are_refused():
    job = run(cluster(w={"replicas": 3, "max_batch_size": 31}), fit(MOMENTUM, 192))
    assert "adds up to 93" in job.status()["error"]
    assert not any(worker.batches for worker in job.workers)


def test_max_batch_size_and_the_update_hold_when_too_few_workers_are_left():
    job = ScriptedJob(cluster(w={"replicas": 3, "max_batch_size": 32})).start_servers()
    stay = [job.worker(name, fit(MOMENTUM, 192)) for name in ("w-0", "w-1")]
    job.worker("w-2", fit(MOMENTUM, 192, epochs=1))
    assert job.run()["state"] == "finished"
    assert [worker.batches for worker in stay] == [[32, 32, 32, 16, 32, 16]] * 2
    np.testing.assert_allclose(stay[0].result, one_machine(MOMENTUM, 192), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_stopping_ends_on_a_whole_round(seed):
    job = ScriptedJob(THREE, seed, 0.3).start_servers()
    for index, name in enumerate(THREE.worker_members):
        job.worker(name, fit(Adam(), 384, epochs=1, stop_after=2 if index == seed % 3 else None))
    (epoch,) = job.run()["epochs"]
    assert epoch["examples_by_shard"] == [192] * SHARDS
    assert_all_have(job, one_machine(Adam(), 192, epochs=1))


def count(model, epochs=2, leave_after=None, pause=0.0):
    """In sync mode a round is a mean, so the weights are no counts: the shards' own tallies are checked."""

    def script(worker):
        yield from worker.declare(**model)
        yield pause
        history = []
        for _ in range(epochs):
            result = yield from worker.epoch(EXAMPLES, break_after=leave_after)
            if result is None:
                break
            history.append((result, (yield from worker.counts())))
        return history

    return script


@pytest.mark.mostly_long(5)
@pytest.mark.parametrize("fate", ["leaves", "dies", "is-replaced-alive", "is-joined"])
@pytest.mark.parametrize("bound", [None, 0, 1.5], ids=["sync", "bound-0", "bound-1.5"])
@pytest.mark.parametrize("seed", range(6))
def test_a_change_of_workers_in_mid_step_neither_hangs_nor_breaks_the_bound(fate, bound, seed):
    model = {"mode": SYNC, "reference": 24} if bound is None else {"mode": Mode("bounded", max_staleness=bound)}
    job, script = ScriptedJob(UNEQUAL, seed, 0.2).start_servers(), count(model)
    witness = job.worker("a-0", script)
    job.worker("b-0", script)
    if fate == "leaves":
        job.worker("c-0", count(model, leave_after=1 + seed % 3))
    elif fate == "dies":
        job.worker("c-0", script, cut_push=(2, [(), (1,), (0, 2)][seed % 3]))

        def on_death(worker):
            job.worker("c-0", script)
            job.at(0.03 * seed, job.deliver, *worker.undelivered[0])

        job.on_death = on_death
    elif fate == "is-replaced-alive":
        job.worker("c-0", script, seconds_per_example=0.05)
        job.worker("c-0", script, delay=0.1 + 0.03 * seed)
    else:
        job.worker("c-0", script)
        job.worker(None, count(model, pause=0.1), delay=0.05 + 0.03 * seed)
    if bound is None:
        status = job.run()
        assert [epoch["examples_by_shard"] for epoch in status["epochs"]] == [[EXAMPLES] * SHARDS] * 2
        assert (witness.result[-1][1][:, :EXAMPLES] > 0).all()
    else:
        assert_exactly_once(job, witness)
    assert job.stalest <= (bound or 0)


@pytest.mark.mostly_long(5)
@pytest.mark.parametrize("bound", [0, 0.5, 1, 1.25, 2, 3, 6])
@pytest.mark.parametrize("seed", range(8))
def test_no_push_is_staler_than_the_bound_and_workers_take_turns(bound, seed):
    job, speeds = ScriptedJob(UNEQUAL, seed, 0.3 * (seed % 2)).start_servers(), random.Random(seed)
    for name in NAMES:
        script = count({"mode": Mode("bounded", max_staleness=bound)})
        job.worker(name, script, seconds_per_example=speeds.choice([0.0001, 0.002, 0.02]))
    assert_exactly_once(job, job.workers[0])
    assert job.stalest <= bound
    # While one worker's step lasts, the others push at most the bound, and then a step each as it waits its turn.
    # Only one that is ten times slower than the rest is left out.
    fastest = min(worker.seconds_per_example for worker in job.workers)
    served = [worker for worker in job.workers if worker.seconds_per_example < 0.02 or fastest == 0.02]
    assert min(worker.pushes for worker in served) >= 2 * (EXAMPLES // (8 * bound + 24) - 1)


@pytest.mark.parametrize("bound", [0, 1, 2, 5])
def test_the_bound_is_reached(bound):
    job = ScriptedJob(cluster(w={"replicas": 3, "batch_size": 4})).start_servers()
    for index, seconds in enumerate([0.001, 0.001, 0.1]):
        script = count({"mode": Mode("bounded", max_staleness=bound), "reference": 4}, epochs=1)
        job.worker(f"w-{index}", script, seconds_per_example=seconds)
    assert_exactly_once(job, job.workers[0])
    assert job.stalest == bound
