"""Data, modes, settings and custom loops, in real jobs of three unequal workers."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.keras_jobs import common, run

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
CLUSTER = """
servers: {a: {share: 2}, b: {share: 1}}
workers: {x: {batch_size: 40}, y: {batch_size: 36}, z: {batch_size: 20}}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "cluster.yaml").write_text(CLUSTER)
    for number, rows in enumerate(np.split(np.arange(1000), [64, 64, 200, 330, 500, 640, 801])):
        (folder / f"part{number}.txt").write_text("".join(f"{row}\n" for row in rows))
    return run(folder, HERE / "unequal_workers.py", folder, cluster=folder / "cluster.yaml")


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    return run(folder, HERE / "custom_loops.py", folder)


def assert_each_example_twice(job, name):
    """Over two epochs. Only the batch that a worker had in hand when its lease was taken over may be computed again."""
    computed, taken_over = (
        np.bincount([row for worker in job.workers for batch in worker[name][key] for row in batch], minlength=1000)
        for key in ("batches", "taken over")
    )
    assert (computed >= 2).all() and (computed - taken_over <= 2).all()


@pytest.mark.parametrize("name", ["PyDataset", "Dataset", "unknown length", "endless", "files"])
def test_each_example_once_an_epoch_at_each_workers_batch_size(job, name):
    assert_each_example_twice(job, name)
    for worker, size in zip(job.workers, (40, 36, 20), strict=True):
        assert max(map(len, worker[name]["batches"]), default=size) <= size
    (iterations,) = {worker[name]["iterations"] for worker in job.workers}
    assert iterations == {"endless": 40, "files": 2 * (1 + 3 + 3 + 3 + 3 + 3 + 4)}.get(name, 32)


def test_a_file_is_opened_by_one_worker_an_epoch(job):
    # Each worker first asks for the shape of the first file's examples, which reads nothing.
    opened = Counter(name for worker in job.workers for name in worker["opened"][1:])
    expected = Counter(2 * [f"part{number}.txt" for number in range(8)])
    takeovers = sum(len(worker["files"]["taken over"]) for worker in job.workers)
    # After a takeover, a batch that reached only one shard and the rest of its file may go to different workers.
    assert opened >= expected and opened.total() <= expected.total() + 2 * takeovers


def test_different_orders_draw_one_warning(job):
    (warning,) = [warning for worker in job.workers for warning in worker["warned"]]
    assert "seed" in warning


@pytest.mark.parametrize("name", ["arrays", "dataset"])
def test_sync_equals_one_machine(job, name):
    for worker in job.workers:
        assert worker["sync"][name]["distance"] < 1e-5
        np.testing.assert_allclose(*worker["sync"][name]["losses"], atol=1e-5)


def test_a_worker_that_copies_as_on_a_gpu_mixes_with_those_that_do_not(job):
    assert [worker["copying"]["aliased"] for worker in job.workers] == [[True] * 4, [False] * 4, [True] * 4]
    assert max(worker["copying"]["distance"] for worker in job.workers) < 1e-5


def test_sync_splits_the_batch(job):
    assert [worker["sync sizes"] for worker in job.workers] == [[40] * 10 + [1], [36] * 10, [20] * 10]


def test_bounded(job):
    assert_each_example_twice(job, "bounded")
    assert 0 < max(worker["bounded"]["staleness"] for worker in job.workers) <= 1.5
    assert len(job.workers[2]["bounded"]["batches"]) >= 8


def test_settings_train_and_leave_one_state_on_every_worker(job):
    settings = common(job, "settings")
    assert len(settings) == 12
    for name, result in settings.items():
        assert result["accuracy"] > 0.9, name
        assert result["iterations"] == (64 if name == "accumulation" else 128), name
    assert settings["constraint"]["least"] >= 0


def test_writers_write_once_a_job(job):
    # Whichever worker is chief then: on a busy machine the first may have been replaced as slow.
    saves = sorted(save for worker in job.workers for save in worker["saves"])
    assert saves == [[0, None, True], [1, None, True], [2, None, True]]
    assert len(list((job.folder / "board/train").iterdir())) == 1


def test_a_scheduled_rate_reaches_the_servers(job):
    first, at_rate_zero, last = common(job, "by_epoch")
    assert first == at_rate_zero != last


def test_a_second_fit_continues_from_the_chiefs_new_weights(job):
    assert common(job, "second fit") == [[0, 0, 0, 0], 4 * 32]


@pytest.mark.parametrize(
    ("name", "steps"), [("graph", 3 * 32), ("eager", 3 * 10), ("from function", 3 * (7 + 4 + 3)), ("break", 3 * 20)]
)
def test_custom_loop_with_two_optimizers(loops, name, steps):
    assert set(np.bincount([row for worker in loops.workers for row in worker[name].pop("rows")])) == {3}
    result = common(loops, name)
    assert result["iterations"] == [steps, steps]
    assert min(result["moving_mean"]) > 0.1
    assert min(result["bias"]) > 0  # the generator has moved towards the data, which lies at 3


def test_a_custom_loops_metrics_and_predictions_cover_all_the_data(loops):
    assert common(loops, "evaluation") == [499.5, 1000]


def test_barrier_ends_a_loop_of_counted_steps(loops):
    assert common(loops, "counted")[0] == 10 + 20 + 30


def test_mistakes_in_custom_loops_are_named(loops):
    assert [len(worker["warned"]) for worker in loops.workers] == [1, 0, 0]
    for worker in loops.workers:
        assert "side by side" in worker["zip"]
        assert "the start of distributed dataset" in worker["place"]


def test_the_chiefs_rate_and_statistics_hold_for_all(job):
    trained, validated, evaluated = common(job, "chief decides")
    assert trained == pytest.approx(validated, rel=1e-4) and evaluated == pytest.approx(validated, rel=1e-4)
    assert common(job, "tested") == {"loss": validated}


def test_mistakes_in_fit_are_named(job):
    assert "'largest'" in common(job, "metric")
    assert [len(worker["outside"]) for worker in job.workers] == [1, 1, 1]
