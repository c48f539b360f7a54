"""Small models and data for either back end, and the comparison with plain Keras."""

from contextlib import nullcontext

import keras
import numpy as np
from keras import layers, ops

X = np.random.RandomState(0).normal(size=(64, 12)).astype("float32")
Y = X[:, :3].argmax(axis=1)
ON_TORCH = keras.backend.backend() == "torch"


def mlp(optimizer="adam", middle=(), **compiled):
    model = keras.Sequential(
        [keras.Input((12,)), layers.Dense(8, activation="tanh"), *middle, layers.Dense(3, activation="softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", **compiled)
    return model


def fit(model, *data, **arguments):
    sizes = {"batch_size": 16} if len(data) != 1 else {}
    return model.fit(*(data or (X, Y)), **({"epochs": 2, "shuffle": False, "verbose": 0} | sizes | arguments))


def assert_trains_like_keras(strategy, build, train=fit):
    """Returns plain Keras's model and heteps's, built from one seed and trained by `train`."""
    models = []
    for scope in (nullcontext(), strategy.scope()):
        keras.utils.set_random_seed(1)
        with scope:
            models.append(build())
        train(models[-1])
    plain, ours = models
    for expected, found in zip(plain.weights, ours.weights, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=0, err_msg=found.path)
    for expected, found in zip(plain.optimizer.variables, ours.optimizer.variables, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=1e-4, err_msg=found.path)
    assert ours.history.epoch == plain.history.epoch
    assert ours.history.history.keys() == plain.history.history.keys()
    for name, expected in plain.history.history.items():
        np.testing.assert_allclose(ours.history.history[name], expected, atol=1e-5, err_msg=name)
    return plain, ours


class Counter(keras.Model):
    """A model that counts how often it has trained on each example, and whose one weight has the gradient -1.

    So a step of Adam is as long as its rate, if its bias correction is right.
    """

    def __init__(self, examples):
        super().__init__()
        self.drift = self.add_weight(shape=(), initializer="zeros")
        self.times = self.add_weight(shape=(examples,), initializer="zeros", trainable=False, aggregation="sum")
        self.built = True

    def call(self, numbers, training=False):
        if training:
            self.times.assign_add(ops.sum(ops.one_hot(ops.cast(numbers[:, 0], "int32"), self.times.shape[0]), 0))
        return self.drift * ops.ones_like(numbers)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return -ops.mean(y_pred)

    def distinct(self):
        return np.unique(self.times.numpy()).tolist()
