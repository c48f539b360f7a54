"""One real job of three workers in local mode, of which one is killed and returns."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.support.keras_jobs import common, run
from tests.workers.keras.local_workers import BATCH, EXAMPLES, RATE, STEPS, X, Y, digest

pytestmark = pytest.mark.long

CLUSTER = """
servers: {a: {share: 2}, b: {share: 1}}
workers: {each: {replicas: 3}}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "cluster.yaml").write_text(CLUSTER)
    for number, rows in enumerate(np.split(np.arange(EXAMPLES), [64, 100, 200, 330, 400])):
        (folder / f"part{number}.txt").write_text("".join(f"{row}\n" for row in rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
        return run(folder, Path(__file__).with_name("local_workers.py"), folder, cluster=folder / "cluster.yaml")


def test_a_killed_workers_examples_are_trained_by_the_others(job):
    assert (job.folder / "killed").exists()
    returned = common(job, "returned")
    assert returned["number"] == pytest.approx([(EXAMPLES - 1) / 2] * 3)
    assert (returned["times"], returned["iterations"]) == ([3], 3 * STEPS)  # it died before its first push


def test_the_schedule_follows_the_job_and_the_bias_correction_each_worker(job):
    assert job.workers[2]["steps"][0][0] > 0  # it has joined late
    for worker in job.workers:
        numbers, lengths = np.transpose(worker["steps"])
        np.testing.assert_allclose(lengths, RATE * (1 - numbers / (4 * STEPS)), rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "steps"),
    [("arrays", STEPS), ("unknown length", 69), ("files", 62), ("loop", STEPS), ("loop under XLA", STEPS)],
)
def test_each_example_once_an_epoch(job, name, steps):
    assert common(job, "counts")[name] == [[2], 2 * steps]


def test_metrics_are_the_whole_jobs(job):
    merged = {name: value for name, (value,) in common(job, "merged").items()}
    assert merged == pytest.approx(common(job, "evaluated"), abs=1e-5)


def test_terminate_on_nan_stops_everyone_with_finite_weights(job):
    terminated = common(job, "terminated")
    assert terminated["epochs"] == [0] and np.isfinite(terminated["weights"]).all()


def test_each_optimizer_of_a_gan_counts_the_jobs_updates(job):
    assert common(job, "gan")["iterations"] == [2 * STEPS, STEPS]


def test_an_optimizer_that_would_undo_the_others_work_is_refused(job):
    assert "Ftrl in local mode" in common(job, "ftrl")


def test_all_hold_the_weights_that_were_validated(job):
    trained = common(job, "trained")
    assert trained["history"]["val_loss"] == pytest.approx([loss for _, loss in trained["by_epoch"]], abs=1e-5)
    assert trained["history"]["val_accuracy"][-1] > 0.8


def test_callbacks_lower_the_rate_stop_and_restore(job):
    trained = common(job, "trained")
    assert trained["history"]["learning_rate"] == pytest.approx([RATE, RATE, RATE / 2])
    assert trained["final"] == trained["by_epoch"][0][0] != trained["by_epoch"][-1][0]


def test_batch_statistics_are_the_datas(job):
    means, variances = common(job, "statistics")
    assert np.mean(means) == pytest.approx(2, abs=0.4)
    assert np.mean(variances) == pytest.approx(9 * (1 - 1 / BATCH), rel=0.25)


def test_a_checkpoint_in_mid_epoch_loads(job):
    model = keras.saving.load_model(job.folder / "latest.keras")
    assert 0 < int(model.optimizer.iterations) <= 3 * STEPS
    assert digest(model.weights) not in [weights for weights, _ in common(job, "trained")["by_epoch"][:2]]


def test_the_saved_model_goes_on_training_in_plain_keras(job):
    model = keras.saving.load_model(job.folder / "3.keras")
    assert digest(model.weights) == common(job, "trained")["by_epoch"][-1][0]
    assert int(model.optimizer.iterations) == 3 * STEPS
    assert all(variable.numpy().any() for variable in model.optimizer.variables)
    assert model.fit(X, Y, batch_size=BATCH, verbose=0).history["accuracy"][0] > 0.7
