"""Small models and data for either back end, and the comparison with plain Keras."""

import keras
import numpy as np
from keras import layers, ops

from tests.support.plain_keras import assert_same, both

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
    plain, ours = both(strategy, build, train)
    assert_same(plain, ours)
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
