"""A script whose weights and table rows count examples, under accumulation and loss scaling. One worker is killed.

`accumulating_workers.py`, in a folder of its own.
"""

import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np

import heteps

EXAMPLES, BATCH, EPOCHS, STEPS = 203, 8, 3, 4


class Kill(keras.callbacks.Callback):
    """The first worker to have two batches in its second sum dies with them."""

    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        time.sleep(0.02)
        if self.steps == STEPS + 2 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    strategy = heteps.Strategy(correction="none")
    with strategy.scope():
        one_hot, ids = keras.Input((EXAMPLES,)), keras.Input((), dtype="int64")
        dense = keras.layers.Dense(32, use_bias=False, kernel_initializer="zeros")
        table = heteps.Embedding(EXAMPLES, 32, embeddings_initializer="zeros")
        model = keras.Model([one_hot, ids], dense(one_hot) + table(ids))
        inner = keras.optimizers.SGD(float(STEPS * BATCH), gradient_accumulation_steps=STEPS)
        optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=64.0, dynamic_growth_steps=7)
        model.compile(optimizer, loss=lambda _, out: -keras.ops.sum(out, axis=-1))
    x = [np.eye(EXAMPLES, dtype="float32"), np.arange(EXAMPLES)]
    model.fit(x, np.zeros(EXAMPLES), batch_size=BATCH, epochs=EPOCHS, callbacks=[Kill()], verbose=0)
    if strategy.is_chief:
        counts = {"dense": dense.get_weights()[0].tolist(), "rows": np.asarray(table(x[1])).tolist()}
        Path("counts.json").write_text(json.dumps(counts))
