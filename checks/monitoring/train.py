"""A Keras job with a bottleneck built in: `train.py input|compute|link`. It trains until the file `stop` exists."""

import sys
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import heteps

KIND = sys.argv[1]
BATCH, WIDTH, STEPS = {"input": (32, 64, 40), "compute": (4096, 512, 16), "link": (32, 512, 8)}[KIND]
SECONDS_TO_READ = 0.1


def read(batch: Any) -> Any:
    time.sleep(SECONDS_TO_READ)
    return batch


x = np.random.default_rng(0).normal(size=(BATCH * STEPS, WIDTH)).astype("float32")
y = x[:, :1]
with heteps.Strategy("async").scope():  # local mode would hide a slow link
    model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH, "relu"), keras.layers.Dense(1)])
    model.compile("adam", "mse")
data: Any = x, y
if KIND == "input":
    batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH)
    data = [batches.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(read, [x], x.dtype), x.shape), y))]
stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", Path("stop").exists()))
model.fit(*data, batch_size=None if KIND == "input" else BATCH, epochs=10_000, callbacks=[stop], shuffle=False)
