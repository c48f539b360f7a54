"""The chief is killed, and then a server, or the whole job before the same command is run again."""

import csv
import json
import math
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.compatibility import EARLIER
from tests.support.counting import assert_counted
from tests.support.keras_jobs import heteps
from tests.workers.keras.interrupted import BATCH, EPOCHS, EXAMPLES

SCRIPT = Path(__file__).with_name("interrupted.py")
RUN = ("run", "--workers=2", "--checkpoint-dir=saved", "--checkpoint-every=0.3", "--report=report.json")


def interrupted_and_resumed(kind):
    first = heteps(*RUN, "--servers=2", SCRIPT, kind, check=False)
    assert first.returncode == -signal.SIGKILL, first.stderr
    assert "worker-1 is now the chief" in first.stderr
    assert "resumes from checkpoint-" in heteps(*RUN, SCRIPT, kind).stderr
    return json.loads(Path("result.json").read_text()), json.loads(Path("report.json").read_text())


@pytest.mark.long
def test_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, report = interrupted_and_resumed("fit")
    assert_counted(result["counts"], EPOCHS, 1e-3)
    assert result["val_loss"] == pytest.approx([-32 * (epoch + 1) for epoch in range(EPOCHS)])
    assert result["iterations"] == EPOCHS * math.ceil(EXAMPLES / BATCH)
    assert EXAMPLES < sum(worker["examples"] for worker in report["workers"]) < 2 * EXAMPLES
    with open("log.csv") as file:
        assert [int(row["epoch"]) for row in csv.DictReader(file)] == list(range(EPOCHS))
    assert_counted(keras.saving.load_model("best.keras", compile=False).get_weights()[0], EPOCHS, 1e-3)


@pytest.mark.long
def test_a_stored_checkpoint_of_format_1_resumes(tmp_path, monkeypatch):
    """Users have such checkpoints. If the calls that `fit` makes have changed, migrate them: keep the stored one."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EARLIER / "fit", "saved")
    for disaster in ("chief killed", "job killed"):
        Path(disaster).touch()
    heteps("run", "--checkpoint-dir=saved", "--report=report.json", SCRIPT, "fit")
    assert_counted(json.loads(Path("result.json").read_text())["counts"], EPOCHS, 1e-3)
    assert EXAMPLES < json.loads(Path("report.json").read_text())["workers"][0]["examples"] < 2 * EXAMPLES


@pytest.mark.long
def test_a_custom_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, report = interrupted_and_resumed("loop")
    counts = np.array(result["counts"]).round()
    assert counts.max() == EPOCHS
    # Each worker had drawn a batch when the checkpoint was taken.
    assert (EPOCHS - counts[:, 0]).sum() <= report["inexact_examples"] <= 3 * BATCH


@pytest.mark.long
@pytest.mark.parametrize("kind, server", [("fit", "server-0"), ("loop", "server-1")])
def test_a_lost_server_takes_the_scripts_back_to_the_start(kind, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chief killed").touch()
    run = heteps(*RUN, "--checkpoint-every=999", "--servers=2", SCRIPT, kind, server)
    assert json.loads(Path("report.json").read_text())["checkpoints"]["rollbacks"] == 1
    assert "Traceback" not in run.stderr
    assert_counted(json.loads(Path("result.json").read_text())["counts"], EPOCHS, 1e-3)
    if kind == "fit":
        with open("log.csv") as file:
            assert [int(row["epoch"]) for row in csv.DictReader(file)] == list(range(EPOCHS))


def test_a_gradient_that_is_not_finite_once_leaves_no_trace(strategy):
    def trained(scope, spoiled):
        factors = iter([1.0, 1.0, math.nan if spoiled else 1.0, *[1.0] * 100])

        def loss(y, out):
            factor = tf.ensure_shape(tf.numpy_function(lambda: np.float32(next(factors)), [], tf.float32), ())
            return factor * keras.losses.mean_squared_error(y, out)

        keras.utils.set_random_seed(0)
        with scope:
            model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
            model.compile("adam", loss, jit_compile=False)
        x = np.random.RandomState(0).normal(size=(40, 4))
        return model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0).history["loss"], model.get_weights()

    before = strategy._connection.session.statistics.not_finite
    (loss, weights), (plain_loss, plain) = trained(strategy.scope(), True), trained(tf.name_scope("plain"), False)
    assert strategy._connection.session.statistics.not_finite == before + 1
    assert loss == pytest.approx(plain_loss, abs=1e-5)
    for found, expected in zip(weights, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
