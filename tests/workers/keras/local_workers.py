"""The script of test_local_workers.py. Each worker writes what it saw to FOLDER/RANK.json."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, optimizers

import heteps
from tests.support.keras_models import Gan

EXAMPLES, BATCH, STEPS, RATE = 480, 8, 60, 0.01
NUMBERS = np.arange(EXAMPLES, dtype="float32")[:, None]
X = np.random.RandomState(0).normal(2, 3, size=(EXAMPLES, 12)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("float32")
FIT = {"batch_size": BATCH, "verbose": 0}
seen = {}


def digest(variables):
    return [float(np.sum(variable.numpy(), dtype=float)) for variable in variables]


def meet(name):
    """Wait until all three workers have come here, which heteps does not know of."""
    (folder / f"{name}-{local.rank}").touch()
    while len(list(folder.glob(f"{name}-*"))) < 3:
        time.sleep(0.01)


def everyone_steps(name):
    """A callback by which no worker can train a whole first epoch alone."""
    return callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: meet(name))


class Counter(keras.Model):
    """A model whose weights, under SGD at rate 1, count how often each example was trained."""

    def __init__(self):
        super().__init__()
        self.counts = self.add_weight(shape=(EXAMPLES, 16), initializer="zeros")
        self.built = True

    def call(self, numbers):
        return tf.one_hot(tf.cast(numbers[:, 0], tf.int32), EXAMPLES) @ self.counts

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return -tf.reduce_sum(y_pred)

    def distinct(self):
        return np.unique(self.counts.numpy()).tolist()


def a_worker_dies_and_returns():
    """The gradient is constant, so a step of Adam is as long as its rate, if its bias correction is right."""

    class Drift(Counter):
        def __init__(self):
            super().__init__()
            self.drift = self.add_weight(shape=(), initializer="zeros")
            self.counts.trainable = False
            self.times = self.add_weight(shape=(EXAMPLES,), initializer="zeros", trainable=False, aggregation="sum")

        def call(self, numbers):
            self.times.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(numbers[:, 0], tf.int32), EXAMPLES), 0))
            return self.drift * tf.ones_like(numbers)

    class Watch(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch
            if epoch == 2:
                meet("returned")

        def on_train_batch_begin(self, batch, logs=None):
            self.before = float(model.drift)

        def on_train_batch_end(self, batch, logs=None):
            steps.append([self.epoch * STEPS + batch, float(model.drift) - self.before])
            if self.epoch != 1 and not (self.epoch == 0 and is_restarted):
                meet(f"epoch{self.epoch}")
            if local.rank == 2 and not is_restarted:
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    steps, is_restarted = [], (folder / "killed").exists()
    with local.scope():
        model = Drift()
        number = keras.metrics.MeanMetricWrapper(lambda truth, _: truth, name="number")
        model.compile(optimizers.Adam(optimizers.schedules.PolynomialDecay(RATE, 4 * STEPS, 0.0)), metrics=[number])
    history = model.fit(NUMBERS, NUMBERS, epochs=3, callbacks=[Watch()], **FIT).history
    seen["steps"] = steps
    seen["returned"] = {
        "number": history["number"],
        "times": np.unique(model.times.numpy()).tolist(),
        "iterations": int(model.optimizer.iterations),
    }


def count_examples():
    def read(path):
        return tf.data.TextLineDataset(path).map(lambda line: ([tf.strings.to_number(line)], 0.0))

    seen["counts"] = {}
    for name, data, arguments in [
        ("arrays", (NUMBERS, Y), FIT),
        ("unknown length", (tf.data.Dataset.from_tensor_slices((NUMBERS, Y)).filter(lambda *_: True).batch(7),), {}),
        ("files", (whole.distribute_files(folder.glob("*.txt"), read),), FIT),
    ]:
        with whole.scope():
            model = Counter()
            model.compile(optimizers.SGD(1.0))
        model.fit(*data, epochs=2, callbacks=[everyone_steps(name)], **arguments)
        seen["counts"][name] = [model.distinct(), int(model.optimizer.iterations)]


def count_in_a_loop(name, wrap):
    strategy = heteps.Strategy(mode="local", correction="none")
    with strategy.scope():
        model = Counter()
    optimizer = optimizers.SGD(1.0)

    @wrap
    def step(numbers):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(y_pred=model(numbers))
        optimizer.apply(tape.gradient(loss, [model.counts]), [model.counts])

    batches = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(NUMBERS).batch(BATCH))
    for _ in range(2):
        for numbers in batches:
            step(numbers)
            meet(name)
        for numbers in batches:
            model(numbers)
    seen["counts"][name] = [model.distinct(), int(optimizer.iterations)]


def classifier(optimizer, *middle):
    keras.utils.set_random_seed(local.rank)  # so that only the chief's initial weights can be common
    with local.scope():
        hidden = [make() for make in middle]
        model = keras.Sequential([keras.Input((12,)), *hidden, layers.Dense(1, "sigmoid")])
        model.compile(optimizer, "binary_crossentropy", metrics=["accuracy", "auc"])
    return model


def merge_metrics_and_terminate():
    """At rate 0 the weights stand still, so the job's metrics must be those of one evaluation."""
    model = classifier(optimizers.SGD(0.0))
    seen["merged"] = model.fit(X, Y, callbacks=[everyone_steps("merged")], **FIT).history
    seen["evaluated"] = model.evaluate(X, Y, batch_size=EXAMPLES, verbose=0, return_dict=True)
    spoiled = np.where(NUMBERS == 300, np.nan, X)
    history = model.fit(spoiled, Y, epochs=3, callbacks=[callbacks.TerminateOnNaN()], **FIT)
    seen["terminated"] = {"epochs": history.epoch, "weights": digest(model.weights)}


def gan():
    auto = heteps.Strategy()
    made = optimizers.SGD(0.01), optimizers.SGD(0.01)
    with auto.scope():
        model = Gan(*made, times=2)
    model.fit(X, Y, callbacks=[everyone_steps("gan")], **FIT)
    seen["gan"] = {"iterations": [int(each.iterations) for each in made], "weights": digest(model.weights)}


def refuse_ftrl():
    try:
        classifier("ftrl").fit(X, Y, **FIT)
    except heteps.HetepsError as error:
        seen["ftrl"] = str(error)


def train_with_callbacks():
    """No epoch counts as better than the first, which is restored."""
    model = classifier(
        optimizers.Adam(RATE), lambda: layers.BatchNormalization(momentum=0.8), lambda: layers.Dense(200, "relu")
    )

    def note(epoch, logs):
        by_epoch.append([digest(model.weights), model.evaluate(X, Y, batch_size=EXAMPLES, verbose=0)[0]])
        seen["statistics"] = [each.numpy().tolist() for each in model.layers[0].non_trainable_weights]

    by_epoch = []
    given = [
        everyone_steps("callbacks"),
        callbacks.LambdaCallback(on_epoch_end=note),
        callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
        callbacks.ModelCheckpoint(folder / "latest.keras", save_freq=5),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100),
        callbacks.EarlyStopping(patience=2, min_delta=100, restore_best_weights=True),
    ]
    history = model.fit(X, Y, epochs=9, validation_data=(X, Y), validation_batch_size=EXAMPLES, callbacks=given, **FIT)
    seen["trained"] = {"history": history.history, "by_epoch": by_epoch, "final": digest(model.weights)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    local, whole = heteps.Strategy(mode="local"), heteps.Strategy(mode="local", correction="none")
    a_worker_dies_and_returns()
    count_examples()
    count_in_a_loop("loop", tf.function)
    count_in_a_loop("loop under XLA", tf.function(jit_compile=True))
    merge_metrics_and_terminate()
    gan()
    refuse_ftrl()
    train_with_callbacks()
    (folder / f"{local.rank}.json").write_text(json.dumps(seen))
