"""The same script on an evaluator. The oracle is the chief's own validation of the same weights."""

import queue
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import heteps
from tests.keras_fit.conftest import job
from tests.unit.test_engines import tf_config

X = np.random.default_rng(0).normal(3, 2, size=(64, 4)).astype("float32")


def script(strategy, callback):
    with strategy.scope():
        layers = [keras.layers.Normalization(), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        if strategy.is_chief:
            layers[0].adapt(X)
        model = keras.Sequential(layers)
        model.compile("sgd", "mse")
    return model.fit(X, X.sum(axis=1), 16, 2, verbose=0, validation_split=0.25, callbacks=[callback])


def test_an_evaluator_validates_each_epoch_and_exits_at_the_end(monkeypatch, capsys):
    losses, seen = queue.SimpleQueue(), []
    telling = keras.callbacks.Callback()
    telling.on_test_end = lambda logs: losses.put(float(logs["loss"]))
    waiting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(losses.get(timeout=120)))
    with ThreadPoolExecutor() as threads, job([1]) as (strategy, server):
        monkeypatch.setattr("heteps.strategy._client", lambda address: heteps.Client())
        monkeypatch.setenv(*tf_config({"ps": [str(server.address)]}, "evaluator", 0).popitem())
        evaluator = heteps.Strategy()
        following = threads.submit(script, evaluator, telling)
        history = script(strategy, waiting).history
        strategy._connection.close()
        assert following.exception(120).code == 0
    assert seen == pytest.approx(history["val_loss"], rel=1e-5) and seen[1] < 0.9 * seen[0]
    assert f"After epoch 2: val_loss: {seen[1]:.4f}\n" in capsys.readouterr().out
    evaluator._connection.close()
