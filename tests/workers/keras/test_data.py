"""Datasets of every kind: one worker gives plain Keras's result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support.keras_models import assert_same, both, data, mlp

pytestmark = [pytest.mark.filterwarnings("ignore:Your input ran out", "ignore:.*shuffle"), pytest.mark.mostly_long(5)]
X, Y = data()


class Batches(keras.utils.PyDataset):
    """Reverses its rows after each epoch."""

    def __init__(self, endless=False, **settings):
        super().__init__(**settings)
        self.endless, self.rows = endless, np.arange(70)

    @property
    def num_batches(self):
        return None if self.endless else 5

    def __getitem__(self, index):
        rows = self.rows[16 * (index % 5) :][:16]
        return X[rows].astype("float64"), Y[rows]

    def on_epoch_end(self):
        self.rows = self.rows if self.endless else self.rows[::-1]


def dataset(*more):
    return tf.data.Dataset.from_tensor_slices((X, Y, *more))


def generator():
    while True:
        for start in range(0, 70, 16):
            yield X[start : start + 16], Y[start : start + 16]


class Shuffling(Batches):
    def on_epoch_end(self):
        self.rows = np.random.permutation(self.rows)


def drawing():
    while True:
        yield X[rows := np.random.randint(70, size=16)], Y[rows]


def permuted():
    for row in np.random.permutation(70):
        yield X[row], Y[row]


SPECS = tf.TensorSpec([12]), tf.TensorSpec([], tf.int64)
CASES = {
    "Dataset": (lambda: dataset().batch(16), {}),
    "unknown length": (lambda: dataset().filter(lambda x, y: x[0] > -1).batch(16), {}),
    "endless": (lambda: dataset().repeat().batch(16).prefetch(2), {"steps_per_epoch": 3}),
    "steps_per_epoch that runs out": (lambda: dataset().batch(16), {"steps_per_epoch": 2, "epochs": 4}),
    "sample weights": (lambda: dataset(np.linspace(0, 2, 70, dtype="float32")).batch(16), {}),
    "class_weight": (lambda: dataset().batch(16), {"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}),
    "uneven batches": (lambda: dataset().batch(35).rebatch([10, 25, 3]), {}),
    "PyDataset": (Batches, {}),
    "PyDataset with threads": (lambda: Batches(workers=3), {"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}}),
    "endless PyDataset": (lambda: Batches(endless=True), {"steps_per_epoch": 4}),
    "generator": (generator, {"steps_per_epoch": 4}),
    "PyDataset that shuffles itself": (Shuffling, {}),
    "generator that draws": (drawing, {"steps_per_epoch": 4}),
    "Dataset from a generator that draws": (
        lambda: tf.data.Dataset.from_generator(permuted, output_signature=SPECS).batch(16),
        {},
    ),
    "cached shuffle": (lambda: dataset().shuffle(70).batch(16).cache(), {}),
}


@pytest.mark.parametrize(
    ("name", "mode"), [(name, "async") for name in CASES] + [("unknown length", "sync"), ("Dataset", "bounded")]
)
def test_like_keras(in_mode, name, mode):
    make, arguments = CASES[name]
    arguments = {"epochs": 3, "shuffle": False, "verbose": 0} | arguments
    assert_same(*both(in_mode(mode), mlp, lambda model: model.fit(make(), **arguments)))


def test_batches_that_differ_in_shape(strategy):
    def build():
        model = keras.Sequential([layers.Embedding(9, 4), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    sequences = tf.data.Dataset.range(1, 9).map(lambda n: (tf.range(n), tf.cast(n, "float32"))).padded_batch(2)
    assert_same(*both(strategy, build, lambda model: model.fit(sequences, epochs=2, verbose=0)))


def test_files(one_server, tmp_path):
    strategy, server = one_server
    paths = [tmp_path / f"{number}.txt" for number in range(3)]
    for path, rows in zip(paths, (range(40), (), range(40, 70)), strict=True):
        path.write_text("".join(f"{row}\n" for row in rows))

    def read(path):
        rows = tf.data.TextLineDataset(path).map(lambda line: tf.strings.to_number(line, tf.int32))
        return rows.map(lambda row: (tf.gather(X, row), tf.gather(Y, row)))

    def train(model):
        if model.distribute_strategy is strategy:
            model.fit(strategy.distribute_files(paths, read), batch_size=16, epochs=2, shuffle=False, verbose=0)
        else:
            model.fit(read(str(paths[0])).batch(16).concatenate(read(str(paths[2])).batch(16)), epochs=2, verbose=0)

    assert_same(*both(strategy, mlp, train))
    assert [(epoch.examples, epoch.size) for epoch in server.status().epochs[-2:]] == [(70, 70)] * 2
