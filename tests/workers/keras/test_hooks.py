"""Which batch hooks count as reading the weights, and so keep auto mode in async mode."""

import logging
import time
from functools import partial
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf
from keras import callbacks

from heteps.workers.keras.callbacks import weight_reader

LOG = logging.getLogger(__name__)


class Logs(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        LOG.info("%s at %s", logs, self.model.optimizer.learning_rate)
        time.sleep(0.1)
        self.stop_if(logs["loss"] < 0.1)

    def stop_if(self, condition):
        self.model.stop_training = condition

    def on_epoch_end(self, epoch, logs=None):
        self.model.save("model.keras")


class ReadsInAMethod(Logs):
    def stop_if(self, condition):
        return [weight.numpy() for weight in self.model.weights]


def hooks():
    net, variable, seen = keras.layers.Dense(1), tf.Variable(1.0), []
    helper, traced = SimpleNamespace(net=net), tf.function(lambda: net.kernel)
    return {
        "a layer": lambda *_: net.get_weights(),
        "a list of layers": partial(lambda nets, *_: nets[0].kernel, [net]),
        "a default": lambda batch, logs, net=net: net.kernel,
        "a tf.Variable": lambda *_: variable.numpy(),
        "a helper": lambda *_: helper.net.kernel,
        "a tf.function": lambda *_: traced(),
        None: lambda batch, logs: (seen.append(logs), print(batch)),
    }


@pytest.mark.parametrize("through", hooks())
def test_function(through):
    found = weight_reader([callbacks.LambdaCallback(on_train_batch_begin=hooks()[through])])
    assert found == (through and "LambdaCallback.on_train_batch_begin")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Logs, None),
        (callbacks.TerminateOnNaN, None),
        (lambda: callbacks.ModelCheckpoint("a.keras"), None),
        (lambda: callbacks.ModelCheckpoint("a.keras", save_freq=5), "ModelCheckpoint"),
        (ReadsInAMethod, "ReadsInAMethod.on_train_batch_end"),
    ],
)
def test_callback(make, expected):
    callback = make()
    callback.set_model(keras.Sequential())  # as after an earlier `fit`
    assert weight_reader([callback]) == expected
