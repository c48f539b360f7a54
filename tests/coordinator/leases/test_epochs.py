"""Data of unknown length, leases of whole files, and a custom loop's stream of batches."""

import pytest

from heteps.coordinator.leases.stream import BatchStream
from heteps.coordinator.membership.members import Membership
from heteps.protocol.messages.leases import Drawn
from heteps.protocol.messages.training import Mode
from tests.support.scripted_jobs import (
    FILE,
    SHARDS,
    FileLearner,
    ScriptedJob,
    StreamLearner,
    assert_exactly_once,
    cluster,
    start,
)


@pytest.mark.parametrize("mode", [Mode(), Mode("bounded", max_staleness=2)], ids=["async", "bounded"])
@pytest.mark.parametrize("examples", [1, 10, 24, 103])
@pytest.mark.parametrize("seed", range(4))
def test_the_workers_find_the_end_of_the_data(mode, examples, seed):
    def script(worker):
        yield from worker.declare(mode=mode, learner=StreamLearner(worker, examples))
        return [((yield from worker.epoch(None, epochs=1)), (yield from worker.counts()))]

    job = start(script, seed, duplicates=0.3)
    assert_exactly_once(job, job.workers[0], examples)
    assert job.workers[0].result[0][0].ran_out


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_lease_is_one_file(dies, seed):
    files, opened = [30, 0, 1, 45, 20, 7], set()

    class Noting(FileLearner):
        def load_batch(self, batch):
            opened.add((self.worker, batch.start // FILE))
            return super().load_batch(batch)

    def script(worker):
        yield from worker.declare(learner=Noting(worker, files))
        return [((yield from worker.epoch(len(files) * FILE, unit=FILE, epochs=1)), (yield from worker.counts()))]

    job = start(script, seed, duplicates=0.3, names=["a-0", "b-0"])
    job.worker("c-0", script, cut_push=(1, (1,)) if dies else None)
    job.on_death = lambda worker: job.worker("c-0", script)
    assert_exactly_once(job, job.workers[0], sum(files))
    assert job.workers[0].result[0][0].counted == sum(files)
    assert job.workers[0].exchange.clocks == [[sum(files)]] * SHARDS
    assert len(job.workers) == 3 + dies
    if not dies:
        assert sorted(file for _, file in opened) == list(range(len(files)))


def test_a_stream_reserves_a_batch_for_each_worker_and_gives_each_batch_once():
    stream = BatchStream.among(["a", "b"])
    assert stream.draw("late", 0) == Drawn(0, again=True)
    asks = [("a", 0), ("a", 1), ("a", 1), ("late", 1), ("a", 2), ("b", 0), ("b", 0), ("b", 1), ("late", 1)]
    assert [stream.draw(*ask) for ask in asks] == [Drawn(n, again=False) for n in (0, 2, 2, 3, 4, 1, 1, 5, 3)]


def test_a_batch_that_was_drawn_ahead_is_kept_while_the_script_goes_through_other_data():
    drawn = []

    def script(worker):
        yield from worker.declare()
        for stream, sequence in [(1, 0), (1, 1), (5, 0), (5, 1), (1, 1), (1, 2)]:
            drawn.append((yield from worker.protocol.draw(stream, sequence)))

    job = ScriptedJob(cluster(a={})).start_servers()
    job.worker("a-0", script)
    job.run()
    assert drawn == [0, 1, 0, 1, 1, 2]


def test_a_request_for_a_lease_does_not_go_through_the_fleet(monkeypatch):
    def script(worker):
        yield from worker.declare(reference=1)
        yield from worker.epoch(examples)

    ranked, walks = Membership.workers, []
    monkeypatch.setattr(Membership, "workers", lambda self: walks.append(examples) or ranked(self))
    for examples in (8, 128):  # noqa: B007
        job = ScriptedJob(cluster(w={"replicas": 8, "batch_size": 1})).start_servers()
        for index in range(8):
            job.worker(f"w-{index}", script)
        job.run()
    assert walks.count(128) <= walks.count(8) + 20
