"""Keras models on the simulated cluster."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from typer.testing import CliRunner

from heteps import HetepsError
from heteps.cli.app import app
from heteps.testing import Fault, SimulatedCluster
from tests.support.keras_models import data, mlp


def seeded(*middle):
    keras.utils.set_random_seed(1)
    return mlp(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 15)), [make() for make in middle])


@pytest.mark.mostly_long(2)
@pytest.mark.parametrize(("workers", "mode", "middle"), [(1, "async", [layers.BatchNormalization]), (3, "sync", [])])
def test_one_worker_or_sync_mode_equals_plain_keras(workers, mode, middle):
    (x, y), arguments = data(), {"batch_size": 16, "epochs": 3, "shuffle": False}
    plain, ours, losses = seeded(*middle), seeded(*middle), []
    history = plain.fit(x, y, verbose=0, **arguments).history
    drop = Fault("drop", chance=0.1)

    def observe(weights, examples, seconds):
        losses.append(ours.evaluate(x, y, verbose=0)[0])

    cluster = SimulatedCluster(
        {"servers": {"s": {"replicas": 2, "share": 1}}, "workers": {"w": {"replicas": workers}}}, faults=[drop]
    )
    result = cluster.fit(ours, x, y, mode=mode, observe=observe, every=32, **arguments)
    assert result.fired[drop]
    for expected, held, returned in zip(plain.get_weights(), ours.get_weights(), result.weights, strict=True):
        np.testing.assert_allclose(held, expected, atol=1e-5)
        np.testing.assert_array_equal(held, returned)
    for name, expected in history.items():
        np.testing.assert_allclose([epoch["logs"][name] for epoch in result.report["epochs"]], expected, atol=1e-5)
    assert len(losses) > 3
    assert losses[-1] == pytest.approx(plain.evaluate(x, y, verbose=0)[0], abs=1e-5)


def test_in_local_mode_moving_statistics_are_renewed_about_as_soon_as_on_one_machine():
    x, y = data(16 * 160)
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse")
    SimulatedCluster(workers=6).fit(model, x / 1000, y, batch_size=16, mode="local")
    left = np.log(model.layers[0].moving_variance.numpy()) / np.log(0.99)  # the steps that have decayed the first 1
    assert 0.75 * 160 < left.min() <= left.max() < 1.25 * 160


def test_stale_workers_train_a_model_that_is_ordinary_afterwards():
    (x, y), model = data(640), mlp(keras.optimizers.Adam(0.01), [layers.BatchNormalization(momentum=0.9)])
    cluster = SimulatedCluster(workers=4, jitter=0.2)
    result = cluster.fit(model, x, y, batch_size=16, epochs=3)
    assert min(worker["staleness_mean"] for worker in result.report["workers"]) > 2
    assert model.evaluate(x, y, verbose=0)[1] > 0.85
    model.fit(x, y, verbose=0)
    assert int(model.optimizer.iterations) == 20
    with pytest.raises(HetepsError, match="an optimizer that has made steps"):
        cluster.fit(model, x, y)
    with pytest.raises(HetepsError, match="use_ema in the simulator"):
        cluster.fit(mlp(keras.optimizers.Adam(use_ema=True)), x, y)


@pytest.mark.long
def test_a_forecast_pushes_what_a_saved_model_trains(tmp_path):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(32, trainable=False), layers.Dense(16)])
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    result = CliRunner().invoke(app, ["simulate", "--json", str(tmp_path / "model.keras")], catch_exceptions=False)
    assert json.loads(result.stdout)["push_bytes"] == 4 * (32 * 16 + 16)
