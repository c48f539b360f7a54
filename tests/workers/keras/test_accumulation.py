"""`gradient_accumulation_steps`: a lone worker against plain Keras, and several against exact counts."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, Adam

import heteps
from heteps.protocol.messages.members import Position
from tests.support import keras_jobs
from tests.support.counting import assert_counted
from tests.support.keras_models import assert_same, assert_trains_like_keras, both, data, mlp
from tests.workers.keras.accumulating_workers import EPOCHS

FIT = {"batch_size": 16, "shuffle": False, "verbose": 0}


def normalized():
    return mlp(Adam(0.01, gradient_accumulation_steps=3), [layers.BatchNormalization(momentum=0.8)])


def watching():
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)]


@pytest.fixture
def among_several(strategy, monkeypatch):
    """The worker takes itself for one of two, and so carries nothing over the end of an epoch."""
    monkeypatch.setattr(strategy._connection.session, "position", Position(0, 0, 0, 2))


@pytest.mark.long
@pytest.mark.parametrize("callbacks", [watching, list])
def test_moving_statistics_are_those_of_keras(strategy, callbacks):
    assert_trains_like_keras(strategy, normalized, callbacks=callbacks, epochs=4)


@pytest.mark.long
def test_a_sum_goes_on_in_the_next_fit(strategy):
    def twice(model):
        model.fit(*data(), epochs=1, **FIT)
        model.fit(*data(), epochs=2, steps_per_epoch=1, **FIT)

    assert_same(*both(strategy, normalized, twice))


@pytest.mark.long
def test_a_sum_whose_lease_is_taken_back_leaves_no_trace(strategy):
    """Joining again is what a refused push leads to. The two batches in the sum are then leased again."""
    connection, steps = strategy._connection, iter(range(100))

    def refused(batch, logs):
        if next(steps) == 4:
            connection.run(connection.worker.exchange.rejoin())

    def train(model):
        ours = model.distribute_strategy is strategy
        model.fit(*data(96), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=refused)] * ours, **FIT)

    assert_same(*both(strategy, normalized, train))
    assert next(steps) == 6 + 2


@pytest.mark.long
def test_a_partial_sum_is_clipped_as_a_whole_one_and_makes_a_smaller_step(strategy, among_several):
    def build():
        steps = {"gradient_accumulation_steps": 4} if next(ours) else {}
        return mlp(SGD(0.4 if steps else 0.2, global_clipnorm=0.05, **steps))

    def train(model):
        model.fit(*data(32), **FIT | {"batch_size": 16 if model.optimizer.gradient_accumulation_steps else 32})

    ours = iter([False, True])
    for expected, found in zip(*(model.get_weights() for model in both(strategy, build, train)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("terminates", [True, False])
def test_a_partial_sum_that_is_not_finite_is_never_applied(strategy, among_several, terminates):
    x, y = data(32)
    x[20] = np.nan
    with strategy.scope():
        model = mlp(SGD(0.1, gradient_accumulation_steps=4))
    before = model.get_weights()
    if terminates:
        model.fit(x, y, epochs=2, callbacks=[keras.callbacks.TerminateOnNaN()], **FIT)
        assert model.history.epoch == [0]
    else:
        with pytest.raises(heteps.HetepsError, match="holds NaN or infinity"):
            model.fit(x, y, **FIT)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.long
def test_each_example_is_applied_once_though_a_worker_dies_with_a_partial_sum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Path(__file__).with_name("accumulating_workers.py")
    done = keras_jobs.heteps("run", "--workers=2", "--servers=2", "--max-restarts=0", "--report=report.json", script)
    assert "has died" in done.stderr
    for counts in json.loads(Path("counts.json").read_text()).values():
        assert_counted(counts, EPOCHS, 1e-3)
    assert [epoch["inexact_examples"] for epoch in json.loads(Path("report.json").read_text())["epochs"]] == [
        0
    ] * EPOCHS
