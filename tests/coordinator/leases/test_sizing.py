"""Batch sizes that follow measured speed."""

import itertools
import random

import pytest

from heteps.config.cluster import WorkerGroup
from heteps.coordinator.leases.sizing import BatchSizer
from heteps.errors import HetepsError
from heteps.optimizers.batches import split
from heteps.protocol.messages.training import Mode, ModelSignature
from heteps.workers.exchange import Update
from heteps.workers.trainer import Learner
from tests.support.scripted_jobs import ScriptedJob, cluster

MODES = pytest.mark.parametrize("mode", ["async", "sync"])
seeds = pytest.mark.parametrize("seed", range(5))


class Fleet:
    """Workers that report their steps twice a second. At the reference batch a usual step takes `step` seconds."""

    def __init__(self, mode="async", seed=0, fixed=0.0, jitter=0.1, step=0.03, groups=({}, {}, {}), **signature):
        self.sizing = BatchSizer(ModelSignature([], 192 if mode == "sync" else 64, Mode(mode), **signature))
        self.sizing.admit({str(index): WorkerGroup(**group) for index, group in enumerate(groups)})
        self.fixed, self.jitter, self.step, self.random = fixed, jitter, step, random.Random(seed)
        self.now, self.changes = 0.0, 0

    @property
    def sizes(self):
        return list(self.sizing.sizes.values())

    def run(self, seconds, *slowness):
        """Returns the longest step time over the shortest, at the end."""

        def cost(index):
            return self.step * slowness[index] * (self.fixed + (1 - self.fixed) * self.sizes[index] / 64)

        for _ in range(2 * seconds):
            self.now += 0.5
            for index in range(len(slowness)):
                count = max(1, round(0.5 / cost(index)))
                times = [cost(index) * self.random.lognormvariate(0, self.jitter) for _ in range(count)]
                self.changes += self.sizing.observe(str(index), self.sizes[index], times, self.now)
        return max(map(cost, range(len(slowness)))) / min(map(cost, range(len(slowness))))


@pytest.mark.mostly_long(7)
@MODES
@seeds
@pytest.mark.parametrize("fixed", [0.0, 0.15])
@pytest.mark.parametrize("jitter", [0.0, 0.2])
def test_step_times_meet_and_follow_a_worker_that_slows_down_or_recovers(mode, seed, fixed, jitter):
    fleet = Fleet(mode, seed, fixed, jitter)
    for slowness in [(1, 1, 4), (1, 1, 1), (4, 1, 1)]:
        fleet.changes = 0
        assert fleet.run(25, *slowness) <= 1.25
        assert fleet.changes <= 5
        assert abs(sum(fleet.sizes) - 192) <= (0 if mode == "sync" else 8)


@seeds
@pytest.mark.parametrize(("workers", "step"), [(3, 0.03), (3, 0.3), (12, 0.1)])
def test_equal_noisy_workers_are_left_alone(seed, workers, step):
    fleet = Fleet(seed=seed, jitter=0.2, step=step, groups=[{}] * workers)
    fleet.run(100, *[1] * workers)
    assert fleet.changes == 0


@MODES
@seeds
def test_sizes_come_to_rest_where_step_times_cannot_meet(mode, seed):
    fleet = Fleet(mode, seed, fixed=0.6)
    fleet.run(30, 1, 1, 4)
    changes = fleet.changes
    fleet.run(100, 1, 1, 4)
    assert fleet.changes == changes <= 4
    assert fleet.sizes[2] == 0 if mode == "sync" else 8 <= fleet.sizes[2] <= 12  # a round would wait for it


@MODES
def test_max_batch_size_holds(mode):
    fleet = Fleet(mode, groups=[{"max_batch_size": 70}, {}, {}])
    for _ in range(20):
        spread = fleet.run(1, 1, 1, 4)
        assert fleet.sizes[0] <= 70
    assert fleet.sizes[2] < 30
    assert sum(fleet.sizes) == 192 if mode == "sync" else spread <= 1.25


def test_groups_with_a_batch_size_or_speed_are_untouched():
    fleet = Fleet(jitter=0, groups=[{"batch_size": 40}, {"speed": 3}, {"speed": 1}, {}, {}])
    fleet.run(10, 9, 5, 1, 1, 3)
    assert fleet.sizes == [40, 96, 32, 96, 32]


@pytest.mark.parametrize("batches", ["given", "whole"])
def test_a_datasets_batches_are_not_resized(batches):
    fleet = Fleet(batches=batches)
    fleet.run(10, 1, 1, 4)
    assert fleet.sizes == [64] * 3


@pytest.mark.parametrize("group", [{"batch_size": 32}, {"max_batch_size": 32}])
def test_a_size_for_batches_that_cannot_be_cut_is_refused(group):
    with pytest.raises(HetepsError, match="cannot be cut"):
        Fleet(groups=[{}, group], batches="whole").sizing.check()


def test_what_is_measured_outlives_a_worker():
    fleet = Fleet(jitter=0)
    fleet.run(10, 1, 3, 1)
    fleet.sizing.admit({"0": WorkerGroup(), "1": WorkerGroup()})
    assert fleet.sizes == [96, 32]


@pytest.mark.parametrize("mode", ["async", "bounded", "sync"])
def test_a_job_of_short_epochs_sizes_its_batches(mode):
    class Timed(Learner):
        def __init__(self, worker):
            self.worker = worker

        def step(self, batch, iteration):
            yield batch.size * self.worker.seconds_per_example * job.random.uniform(0.9, 1.1)
            self.worker.batches += [batch.size] * batch.full
            return Update(1.0, batch.size)

    def script(worker):
        reference = 192 if mode == "sync" else 64
        yield from worker.declare(reference=reference, mode=Mode(mode, max_staleness=6), learner=Timed(worker))
        for _ in range(30):
            yield from worker.epoch(700)

    job = ScriptedJob(cluster(w={"replicas": 3})).start_servers()
    job.latency = 0.0005
    for index, seconds in enumerate([0.0005, 0.0005, 0.002]):
        job.worker(f"w-{index}", script, seconds_per_example=seconds)
    status = job.run()
    assert [epoch["examples"] for epoch in status["epochs"]] == [700] * 30
    assert max(epoch["seconds"] for epoch in status["epochs"]) < 1
    assert [worker["batch_size"] for worker in status["workers"]] == [worker.batches[-1] for worker in job.workers]
    times = [worker.batches[-1] * worker.seconds_per_example for worker in job.workers]
    assert max(times) <= 1.25 * min(times)
    assert all(len(list(itertools.groupby(worker.batches))) <= 3 for worker in job.workers)


def test_split_is_exact_proportional_and_capped():
    draw = random.Random(0)
    for _ in range(500):
        total = draw.randrange(200)
        parts = {key: draw.choice([0, 1, draw.uniform(0, 50)]) for key in range(draw.randint(1, 7))}
        sizes, whole = split(total, parts), sum(parts.values())
        assert sum(sizes.values()) == total
        assert not whole or all(abs(sizes[key] - total * parts[key] / whole) < 1 for key in parts)
        caps = {key: draw.randint(1, 60) for key in parts if draw.random() < 0.6}
        sizes = split(total, parts, caps)
        assert list(sizes) == list(parts)
        assert all(0 <= size <= caps.get(key, total) for key, size in sizes.items())
        assert sum(sizes.values()) == min(total, sum(caps.get(key, total) for key in parts))
