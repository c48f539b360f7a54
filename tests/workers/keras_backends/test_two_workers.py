"""One real job of two workers on each back end, with no TensorFlow. One worker is killed and returns."""

import json

import numpy as np
import pytest

from tests.support.commands import temporary_commands
from tests.workers.keras_backends.processes import BACKENDS, HERE, without_tensorflow

pytestmark = pytest.mark.long

EXAMPLES, STEPS, RATE = 240, 30, 0.01  # as in the script


@pytest.fixture(scope="module", params=BACKENDS)
def workers(request):
    with temporary_commands() as commands:
        env = without_tensorflow(commands.folder, request.param)
        commands.heteps("run", "--workers", "2", str(HERE / "two_workers.py"), env=env).succeed(560)
        return [json.loads((commands.folder / f"{rank}.json").read_text()) for rank in range(2)]


def common(workers, key):
    assert workers[0][key] == workers[1][key]
    return workers[0][key]


def test_each_example_is_trained_and_counted_once_an_epoch(workers):
    returned = common(workers, "returned")
    assert returned["number"] == pytest.approx([(EXAMPLES - 1) / 2] * 3)
    assert (returned["times"], returned["iterations"]) == ([3], 3 * STEPS)  # it died before its first push


def test_the_schedule_follows_the_job_and_the_bias_correction_each_worker(workers):
    assert workers[1]["steps"][0][0] > 0  # it has joined late
    for worker in workers:
        numbers, lengths = np.transpose(worker["steps"])
        np.testing.assert_allclose(lengths, RATE * (1 - numbers / (4 * STEPS)), rtol=1e-3)


def test_all_hold_the_weights_that_were_validated_and_saved(workers):
    history, (own, saved) = common(workers, "history"), common(workers, "weights")
    assert own == saved
    assert history["val_loss"][-1] == pytest.approx(common(workers, "loss"), abs=1e-5)
    assert history["val_accuracy"][-1] > 0.75
    assert np.all(np.array(own[4]) != 0) and np.all(np.array(own[5]) != 1)  # the moving statistics


def test_dropout_differs_although_the_script_has_a_seed(workers):
    assert workers[0]["mask"] != workers[1]["mask"]


def test_collectives(workers):
    assert common(workers, "shared") == [5, [0, 1]]
