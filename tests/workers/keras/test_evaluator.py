"""The same script on an evaluator. The oracle is the chief's own validation of the same weights."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import keras
import numpy as np
import pytest
import tensorflow as tf

import heteps
from tests.schedulers.test_detection import tf_config
from tests.workers.keras.conftest import job

X = np.random.default_rng(0).integers(0, 12, size=(64, 4))
Y = X.sum(axis=1) / 10


@contextmanager
def evaluated_job(monkeypatch):
    """The strategies of a job's only worker, and of its evaluator."""
    with job([2, 1]) as (strategy, server):
        monkeypatch.setattr("heteps.client._client", lambda address: heteps.Client())
        monkeypatch.setenv(*tf_config({"ps": [str(server.address)]}, "evaluator", 0).popitem())
        evaluator = heteps.Strategy()
        with closing(evaluator._connection):
            yield strategy, evaluator


def built(strategy):

    with strategy.scope():
        ids, normalization = keras.Input([4], dtype="int64"), keras.layers.Normalization()
        if strategy.is_chief:
            normalization.adapt(X)
        rows = keras.layers.Flatten()(heteps.Embedding(None, 2)(ids))
        both = keras.layers.Concatenate()([rows, keras.layers.BatchNormalization()(normalization(ids))])
        model = keras.Model(ids, keras.layers.Dense(1)(both))
        model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def fit(model, *callbacks, epochs=2):
    """Some keys of the validation data are never trained, so the seed of the table counts too."""
    validation = np.concatenate([X[:12], X[12:16] + 3]), Y[:16]
    return model.fit(X, Y, 16, epochs, verbose=0, validation_data=validation, callbacks=list(callbacks))


def test_an_evaluator_validates_each_epoch_of_every_fit_and_exits_at_the_end(monkeypatch, capsys):
    losses, seen = queue.SimpleQueue(), []
    telling = keras.callbacks.Callback()
    telling.on_test_end = lambda logs: losses.put(float(logs["loss"]))
    waiting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(losses.get(timeout=120)))
    with ThreadPoolExecutor() as threads, evaluated_job(monkeypatch) as (strategy, evaluator):
        following = threads.submit(fit, built(evaluator), telling)
        model = built(strategy)
        wanted = [loss for epochs in (2, 1) for loss in fit(model, waiting, epochs=epochs).history["val_loss"]]
        strategy._connection.close()
        assert following.exception(120).code == 0
    assert seen == pytest.approx(wanted, rel=1e-5) and seen[1] < 0.9 * seen[0]
    assert f"After epoch 3: val_loss: {seen[2]:.4f}\n" in capsys.readouterr().out


@pytest.mark.parametrize("distributed", [False, True])
def test_an_evaluator_leaves_a_custom_loop_with_code_0(monkeypatch, caplog, distributed):
    with evaluated_job(monkeypatch) as (_, evaluator):
        with evaluator.scope():
            weight, optimizer = keras.Variable(1.0), keras.optimizers.SGD()
        step = tf.function(lambda x: evaluator.run(lambda: optimizer.apply([x], [weight])))
        data = tf.data.Dataset.from_tensor_slices([1.0, 2.0])
        with pytest.raises(SystemExit, match=r"^0$"):
            for x in evaluator.experimental_distribute_dataset(data) if distributed else data:
                step(x)
    assert "a loop of its own" in caplog.text


def test_an_evaluator_gets_the_values_that_the_workers_share(monkeypatch):
    def script(strategy, words):
        return strategy.broadcast(words), strategy.gather(words), strategy.broadcast(len(words))

    with ThreadPoolExecutor() as threads, evaluated_job(monkeypatch) as (strategy, evaluator):
        following = threads.submit(script, evaluator, ["its", "own", "words"])
        assert script(strategy, ["a", "b"]) == following.result(60) == (["a", "b"], [["a", "b"]], 2)
