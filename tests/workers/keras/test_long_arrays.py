"""Long arrays are converted batch by batch, to what Keras converts them to all at once."""

import tracemalloc

import keras
import numpy as np
import pytest

from heteps.workers.order import MOST_LISTED
from tests.support.plain_keras import assert_same, both

LONG, BILLION = MOST_LISTED + 5, 10**9
CLASS_WEIGHT = {0: 0.25, 1: 3.0}


def linear(loss="sparse_categorical_crossentropy"):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", loss)
    return model


@pytest.mark.parametrize("labels", ["integers", "a column of floats", "one-hot"])
def test_float64_and_class_weights_train_as_in_plain_keras(strategy, labels):
    x, y = np.random.default_rng(0).standard_normal((LONG, 2)), np.arange(LONG) % 3
    y = {"integers": y, "a column of floats": y[:, None] / 1.0, "one-hot": np.eye(3)[y]}[labels]

    def train(model):
        model.fit(x, y, batch_size=1 << 19, class_weight=CLASS_WEIGHT, shuffle=False, verbose=0)

    assert_same(*both(strategy, lambda: linear("mse") if labels == "one-hot" else linear(), train))


def test_a_billion_examples_take_no_memory(strategy):
    def fit(examples):
        x, y = np.broadcast_to(1.0, (examples, 2)), np.broadcast_to(1, examples)
        model.fit(x, y, batch_size=32, class_weight=CLASS_WEIGHT, steps_per_epoch=2, verbose=0)

    with strategy.scope():
        model = linear()
    fit(64)
    tracemalloc.start()
    try:
        fit(BILLION)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 << 20 and model.optimizer.iterations == 4
