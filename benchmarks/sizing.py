"""A benchmark of automatic batch sizes, with one of three workers four times as slow.

heteps run --workers 3 benchmarks/sizing.py

A sleep in proportion to the batch paces each worker, so that they do not compete for cores. Half-way through,
the slow worker recovers and another slows down. Each worker prints how each half ended.
"""

import time
from statistics import median
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import heteps

SECONDS_AN_EXAMPLE = 0.0005
EPOCHS_A_HALF = 4

strategy = heteps.Strategy("async")
steps: list[tuple[float, int]] = []  # when each began, and its batch
slow_rank = 2


def pace(size: int) -> None:
    steps.append((time.monotonic(), int(size)))
    time.sleep(size * SECONDS_AN_EXAMPLE * (4 if strategy.rank == slow_rank else 1))


def paced(x: Any) -> Any:
    tf.numpy_function(pace, [tf.shape(x)[0]], [])
    return x


def on_epoch_end(epoch: int, logs: Any) -> None:
    global slow_rank
    if (epoch + 1) % EPOCHS_A_HALF == 0:
        began, sizes = zip(*steps[-41:-1], strict=True)
        milliseconds = 1000 * np.median(np.diff(began))
        print(f"slow rank {slow_rank}: rank {strategy.rank} batch {median(sizes):g} step {milliseconds:.1f} ms")
        slow_rank = 0


with strategy.scope():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Lambda(paced, output_shape=(8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
x = np.random.default_rng(0).normal(size=(16_000, 8))
notes = keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)
model.fit(x, x[:, :1], batch_size=64, epochs=2 * EPOCHS_A_HALF, callbacks=[notes], verbose=0)
