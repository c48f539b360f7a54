"""The one training loop: what it asks of a learner, what it pushes, and the tickets of its pushes."""

import threading

import numpy as np
import pytest

from heteps import Client
from heteps.errors import NotFinite
from heteps.protocol.messages.members import GetStatus
from heteps.protocol.messages.shards import Push
from heteps.servers.shard_set import ShardSet
from heteps.testing import SimulatedCluster
from heteps.testing.network import Fate
from heteps.workers.exchange import Update
from heteps.workers.trainer import Loaded, Trainer
from tests.support import threaded_jobs
from tests.support.commands import DEADLINE
from tests.support.scripted_jobs import (
    FILE,
    SHARDS,
    WIDTH,
    CountingLearner,
    FileLearner,
    ScriptedJob,
    StreamLearner,
    assert_exactly_once,
    cluster,
    epochs_of,
    start,
)

STEP = ["load_batch", "begin_step", "load_weights", "step", "end_step"]
AGAIN = ["undo_step", "load_weights", "step"]


class Recording(CountingLearner):
    """A counting learner that notes each call. The steps whose numbers are `spoiled` have a gradient of NaN."""

    def __init__(self, worker, spoiled=(), *, undoes=True, stops=False):
        super().__init__(worker)
        self.calls, self.steps, self.ends = [], [], []
        self._spoiled, self._undoes, self._stops = spoiled, undoes, stops

    def load_batch(self, batch):
        self.calls.append("load_batch")
        return super().load_batch(batch)

    def begin_step(self, batch):
        self.calls.append("begin_step")

    def load_weights(self):
        self.calls.append("load_weights")

    def gradient(self, batch):
        return super().gradient(batch) * (np.nan if len(self.steps) - 1 in self._spoiled else 1)

    def step(self, batch, iteration):
        self.calls.append("step")
        self.steps.append((batch.start, iteration, self._applied()))
        return super().step(batch, iteration)

    def undo_step(self):
        self.calls.append("undo_step")
        return self._undoes

    def end_step(self, batch, *, failed):
        self.calls.append("end_step")
        self.ends.append((failed, self._applied()))
        return failed and self._stops

    def _applied(self):
        """The examples that the worker's weights hold."""
        return int(self.worker.buffers.weights[0][0].sum())


def alone(script):
    """A job with one worker, whose batches have 8 positions."""
    job = ScriptedJob(cluster(w={})).start_servers()
    return job, job.worker("w-0", script)


def positions(worker):
    return [(batch.start, batch.stop) for batch in worker.batches]


def test_the_order_of_a_learners_calls():
    job, worker = alone(epochs_of(Recording, 20, epochs=2))
    assert_exactly_once(job, worker, 20)
    assert worker.learner.calls == STEP * 6
    assert worker.learner.steps == [(0, 0, 0), (8, 1, 8), (16, 2, 16), (0, 3, 20), (8, 4, 28), (16, 5, 36)]
    assert worker.learner.ends == [(False, applied) for applied in (8, 16, 20, 28, 36, 40)]
    assert worker.trainer.iterations == 6


@pytest.mark.parametrize(
    ("examples", "batches"),
    [(20, [(0, 8), (8, 16), (16, 20)]), (16, [(0, 8), (8, 16)]), (1, [(0, 1)])],
    ids=["inside a batch", "before a batch", "inside the first"],
)
def test_data_that_ends(examples, batches):
    job, worker = alone(epochs_of(lambda worker: StreamLearner(worker, examples), None, epochs=2))
    assert_exactly_once(job, worker, examples)
    assert positions(worker) == batches * 2
    assert [(result.counted, result.ran_out) for result, _ in worker.result] == [(examples, True)] * 2


def test_files_that_end_inside_a_batch_before_one_and_at_once():
    files, loaded = [11, 8, 0, 3], []

    class Files(FileLearner):
        def load_batch(self, batch):
            loaded.append(divmod(batch.start, FILE))
            return super().load_batch(batch)

    job, worker = alone(epochs_of(lambda worker: Files(worker, files), 4 * FILE, unit=FILE))
    assert_exactly_once(job, worker, 22)
    assert positions(worker) == [(0, 8), (8, 11), (FILE, FILE + 8), (3 * FILE, 3 * FILE + 3)]
    assert loaded == [(0, 0), (0, 8), (0, 11), (1, 0), (1, 8), (2, 0), (3, 0), (3, 3)]  # never past a file's end
    result, _ = worker.result[0]
    assert (result.counted, result.ran_out, worker.trainer.iterations) == (22, False, 3)


@pytest.mark.parametrize("seed", range(4))
def test_positions_with_no_example_are_pushed_without_a_step(seed):
    present = [*range(3, 20), 47, *range(80, 90)]  # of 120 positions

    class Sparse(Recording):
        def indices(self, batch):
            return [index for index, position in enumerate(present) if batch.start <= position < batch.stop]

        def load_batch(self, batch):
            self.calls.append("load_batch")
            return Loaded(batch.size, len(self.indices(batch)))

    job = start(epochs_of(Sparse, 120, nominal=True), seed, duplicates=0.3)
    assert_exactly_once(job, job.workers[0], len(present))
    assert job.workers[0].result[0][0].counted == 120
    assert all(worker.learner.indices(batch) for worker in job.workers for batch in worker.batches)
    calls = [call for worker in job.workers for call in worker.learner.calls]
    assert calls.count("load_batch") > calls.count("begin_step") == calls.count("end_step") == calls.count("step")


def test_a_gradient_that_is_not_finite_is_computed_again_twice_for_each_batch():
    job, worker = alone(epochs_of(lambda worker: Recording(worker, {1, 2, 4, 5}), 24))
    status = assert_exactly_once(job, worker, 24)
    assert worker.learner.calls == STEP + [*STEP[:-1], *AGAIN, *AGAIN, "end_step"] * 2
    assert worker.learner.steps == [(0, 0, 0), *[(8, 1, 8)] * 3, *[(16, 2, 16)] * 3]
    assert status["refused"]["not_finite"] == 4


def test_it_is_computed_again_on_the_newest_weights():
    def other(worker):
        yield from worker.declare()
        yield 0.5
        yield from worker.epoch(16)
        yield from worker.counts()

    job = ScriptedJob(cluster(w={"replicas": 2, "batch_size": 8})).start_servers()
    worker = job.worker("w-0", epochs_of(lambda worker: Recording(worker, {0}), 16), seconds_per_example=0.1)
    job.worker("w-1", other)
    assert_exactly_once(job, worker, 16)
    assert [applied for _, _, applied in worker.learner.steps] == [0, 8]


@pytest.mark.parametrize(("undoes", "tries"), [(True, 3), (False, 1)], ids=["the third time", "at once with no undo"])
def test_a_gradient_that_stays_not_finite_fails_the_job(undoes, tries):
    job, worker = alone(epochs_of(lambda worker: Recording(worker, range(1, 99), undoes=undoes), 24))
    status = job.run()
    assert isinstance(worker.error, NotFinite) and status["error"] == str(worker.error)
    assert "counts on w-0 holds NaN" in status["error"] and ("3 times in a row" in status["error"]) == undoes
    assert worker.learner.calls == [*STEP, *STEP[:-1], *AGAIN * (tries - 1), "undo_step", "end_step"]
    assert worker.learner.ends == [(False, 8), (True, 8)]
    assert status["refused"]["not_finite"] == tries


@pytest.mark.parametrize("undoes", [True, False])
def test_a_learner_may_stop_the_epoch_in_place_of_failing(undoes):
    job, worker = alone(epochs_of(lambda worker: Recording(worker, range(1, 99), undoes=undoes, stops=True), 80))
    assert job.run()["state"] == "finished"
    [(result, counts)] = worker.result
    assert (result.stopped, result.examples_by_shard, result.counted) == (True, [8] * SHARDS, 8)
    expected = np.zeros(WIDTH)
    expected[worker.learner.indices(worker.batches[0])] = 1
    np.testing.assert_array_equal(counts, np.tile(expected, (SHARDS, 1)))
    assert worker.learner.ends == [(False, 8), (True, 8)]


@pytest.mark.parametrize("work", [0.0, 0.1, 0.5])
def test_work_between_push_and_wait_overlaps_the_exchange(work):
    def script(worker):
        yield from worker.declare()
        worker.buffers.gradients[0][:] = 1
        started = job.now
        ticket = yield from worker.exchange.push(Update(1.0, 8))
        yield work
        yield from worker.exchange.wait(ticket)
        return job.now - started, worker.buffers.weights[0].copy()

    job, worker = alone(script)
    job.fate = lambda sender, receiver, message, *, reply: Fate(late=0.1 * isinstance(message, Push))  # each way
    job.run()
    seconds, weights = worker.result
    assert seconds == pytest.approx(max(0.2, work), abs=1e-3)
    np.testing.assert_array_equal(weights, 1)


@pytest.mark.parametrize("leased", [True, False], ids=["leased", "with no lease"])
@pytest.mark.parametrize(
    ("mishap", "moves"),
    [("reply lost", False), ("reply lost", True), ("request lost", False), ("all late", True), ("none", True)],
)
def test_a_ticket_is_applied_once(mishap, moves, leased):
    def fate(sender, receiver, message, *, reply):
        if isinstance(message, Push) and not waiting:
            if mishap == "all late":  # so that the shards have moved when it arrives
                return Fate(late=0.0 if reply else 1.5)
            if mishap == ("reply lost" if reply else "request lost") and "s-1" in (sender, receiver):
                return Fate(lost=True)
        sent.extend([message.sequence] if isinstance(message, Push) and not reply else [])
        return None

    def script(worker):
        yield from worker.declare()
        epoch = (yield from worker.open_epoch(8)) if leased else None
        batch = (yield from worker.trainer.next_batch(epoch)) if leased else None
        worker.buffers.gradients[0][:] = 1
        ticket = yield from worker.exchange.push(Update(1.0, 8), batch)
        yield 0.1
        if moves:
            job.servers["s-1"].process.terminate()
        yield 2.0
        assert job.servers["s-1"].process.alive != moves
        waiting.append(len(sent))
        yield from worker.exchange.wait(ticket)
        reply = worker.buffers.weights[0].copy()
        assert not (leased and (yield from worker.trainer.next_batch(epoch)))
        return reply, (yield from worker.counts())

    (job, worker), waiting, sent = alone(script), [], []
    job.fate = fate
    status = job.run()
    assert status["state"] == "finished", status["error"]
    np.testing.assert_array_equal(worker.result, 1)
    assert (status["workers"][0]["examples"], status["workers"][0]["pushes"]) == (8, 1)
    assert len(sent[waiting[0] :]) == (0 if mishap == "none" else 2 if moves else 1)  # the shards that got it again


@pytest.mark.parametrize("link", ["shm", "socket", "grpc"])
def test_a_real_push_is_in_flight_while_the_coordinator_is_asked(monkeypatch, link):
    arrived, released, serve = threading.Event(), threading.Event(), ShardSet.serve

    def held(self, method, request, respond):
        if isinstance(request.message, Push):
            arrived.set()
            assert released.wait(DEADLINE)
        serve(self, method, request, respond)

    def script(client):
        connection, exchange = client._connection, client._connection.worker.exchange
        client.declare({"w": np.zeros(100)})
        exchange.stage((0,), [np.ones(100, np.float32)])
        ticket = connection.run(exchange.push(Update(0.5, 32)))
        assert arrived.wait(DEADLINE)
        status = connection.run(connection.session.ask(GetStatus())).status
        before = exchange.buffers.weights[0].copy()
        released.set()
        connection.run(exchange.wait(ticket))
        return status.state, before, exchange.buffers.weights[0].copy(), client.pull()["w"]

    monkeypatch.setenv("HETEPS_LINK", link)
    monkeypatch.setattr(ShardSet, "serve", held)
    with threaded_jobs.job([2, 1]) as running:
        [(state, before, reply, true)] = running.run(script)
        assert running.report()["workers"][0]["pushes"] == 1
    assert state == "running"
    np.testing.assert_array_equal(before, 0)
    np.testing.assert_array_equal([reply, true], -0.5)


def by_fit():
    import keras

    from tests.workers.keras.conftest import job

    with job([1]) as (strategy, _):
        with strategy.scope():
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.fit(np.ones((20, 2)), np.ones(20), batch_size=8, verbose=0)


def by_client():
    with Client() as client:
        weights = client.declare({"w": np.zeros(2)}, batch_size=8)
        for _ in client.batches(20):
            client.push(weights)


def by_simulator():
    SimulatedCluster(workers=1).train(lambda weights, indices: weights, {"w": np.zeros(2)}, 20, batch_size=8)


@pytest.mark.parametrize("train", [by_simulator, by_client, by_fit])
def test_every_way_to_train_goes_through_the_trainer(monkeypatch, train):
    trained, usual = [], Trainer.train

    def noted(self, batch):
        trained.append((batch.start, batch.stop))
        return usual(self, batch)

    monkeypatch.setattr(Trainer, "train", noted)
    train()
    assert trained == [(0, 8), (8, 16), (16, 20)]
