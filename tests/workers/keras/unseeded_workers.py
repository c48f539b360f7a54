"""The script of test_agreement.py's job, which seeds nothing until its end. Each worker writes RANK.json."""

import json
import logging
import random
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers

import heteps

EXAMPLES, EPOCHS = 96, 2
ROWS = np.arange(EXAMPLES)
strategy, sync = heteps.Strategy(correction="none"), heteps.Strategy(mode="sync")
seen = {"log": []}


class Log(logging.Handler):
    def emit(self, record):
        seen["log"].append(record.getMessage())


def draws():
    return [random.random(), np.random.rand(), float(tf.random.uniform([])), float(keras.random.uniform([]))]


def note(name, value):
    seen.setdefault(name, []).append(np.asarray(value).tolist())


class Noise(layers.Layer):
    def call(self, x):
        drawn = tf.stack([tf.random.uniform([]), keras.random.uniform([])])
        tf.numpy_function(lambda drawn: note(self.name, drawn), [drawn], [])
        return x


def counter(name="noise", within=strategy):
    """A model in which each row of a table counts the steps that have used it."""
    with within.scope():
        model = keras.Sequential(
            [keras.Input((), dtype="int64"), layers.Embedding(EXAMPLES, 1, "zeros"), Noise(name=name)]
        )
        model.compile(keras.optimizers.SGD(8.0), lambda _, out: -out[:, 0])
    return model


class Shuffling(keras.utils.PyDataset):
    rows = ROWS

    def __len__(self):
        return EXAMPLES // 8

    def __getitem__(self, index):
        return self.rows[8 * index :][:8], np.zeros(8) * np.random.rand()

    def on_epoch_end(self):
        self.rows = np.random.permutation(self.rows)


def shuffling():
    while True:
        for rows in np.random.permutation(ROWS).reshape(-1, 8):
            yield rows, rows


def streams(name):
    """In sync mode, so that every worker takes steps."""
    seen[f"{name} before"] = draws()
    hook = callbacks.LambdaCallback(on_train_batch_begin=lambda *_: note(f"{name} in hooks", draws()))
    counter(name, sync).fit(ROWS, ROWS, batch_size=48, epochs=EPOCHS, callbacks=[hook], verbose=0)
    seen[f"{name} after"] = draws()


def counts():
    examples = tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).shuffle(EXAMPLES)
    kinds = {
        "PyDataset": {"x": Shuffling(), "validation_data": Shuffling()},
        "generator": {"x": shuffling(), "steps_per_epoch": EXAMPLES // 8},
        "Dataset": {"x": examples.batch(8), "validation_data": examples.batch(32)},  # the chief alone reshuffles that
    }
    for name, arguments in kinds.items():
        model = counter()
        model.fit(epochs=EPOCHS, verbose=0, **arguments)
        seen[name] = model.get_weights()[0].ravel().tolist()


def augmentation():
    augmented = tf.data.Dataset.range(3).map(lambda _: tf.random.uniform([]))
    seen["augmented"] = [list(map(float, augmented)) for _ in range(2)]


def sampled_examples():
    seen["log before sampling"] = list(seen["log"])
    counter().fit(np.random.default_rng(strategy.rank).integers(0, EXAMPLES, EXAMPLES), ROWS, batch_size=8, verbose=0)
    seen["log of sampling"] = list(seen["log"])


def own_parts():
    def part(context):
        return (
            tf.data.Dataset.range(10_000).shuffle(10_000).batch(2).map(lambda rows: rows[0] * 10_000 + rows[1]).take(3)
        )

    seen["own part"] = [np.ravel(batch).tolist() for batch in strategy.distribute_datasets_from_function(part)]


def custom_loop():
    with strategy.scope():
        weight, optimizer = tf.Variable(tf.zeros(EXAMPLES)), keras.optimizers.SGD(1.0)

    def step(rows):
        optimizer.apply([-tf.reduce_sum(tf.one_hot(rows, EXAMPLES), 0)], [weight])

    examples = tf.data.Dataset.from_tensor_slices(ROWS).shuffle(EXAMPLES).batch(8)
    if strategy.is_chief:
        next(iter(examples))
    batches, train = strategy.experimental_distribute_dataset(examples), tf.function(lambda x: strategy.run(step, (x,)))
    for _ in range(EPOCHS):
        for rows in batches:
            train(rows)
            note("loop in steps", draws())
    seen["loop"] = weight.numpy().tolist()


def vocabulary_of_a_custom_loop():
    lookup = layers.StringLookup(vocabulary=["a", "b"][:: 1 - 2 * strategy.rank], name="words")
    with strategy.scope():
        weight = tf.Variable(tf.zeros(3))
    try:
        strategy.barrier()
    except heteps.HetepsError as error:
        seen["vocabulary"] = str(error)
    return lookup, weight


logging.getLogger("heteps").addHandler(Log())
streams("unseeded")
counts()
augmentation()
sampled_examples()
own_parts()
custom_loop()
keras.utils.set_random_seed(0)
streams("seeded")
vocabulary_of_a_custom_loop()
Path(f"{strategy.rank}.json").write_text(json.dumps(seen))
