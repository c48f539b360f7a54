"""The script of test_two_workers.py. Each worker writes what it saw to RANK.json."""

import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, layers, optimizers

import heteps
from tests.workers.keras_backends.models import ON_TORCH, Counter, mlp

EXAMPLES, BATCH, STEPS, RATE = 240, 8, 30, 0.01
NUMBERS = np.arange(EXAMPLES, dtype="float32")[:, None]
X = np.random.RandomState(0).normal(2, 3, size=(EXAMPLES, 12)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("int64")


def meet(name):
    """Wait until both workers have come here, which heteps does not know of."""
    Path(f"{name}-{strategy.rank}").touch()
    while len(list(Path().glob(f"{name}-*"))) < 2:
        time.sleep(0.01)


class Watch(callbacks.Callback):
    """A callback that notes the length of each step, and kills the second worker after its first."""

    def __init__(self):
        super().__init__()
        self.steps, self.is_restarted = [], Path("killed").exists()

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        if epoch == 2:
            meet("returned")

    def on_train_batch_begin(self, batch, logs=None):
        self.before = float(self.model.drift.numpy())

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append([self.epoch * STEPS + batch, float(self.model.drift.numpy()) - self.before])
        if self.epoch != 1 and not (self.epoch == 0 and self.is_restarted):
            meet(f"epoch{self.epoch}")
        if strategy.rank == 1 and not self.is_restarted:
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def a_worker_dies_and_returns():
    with strategy.scope():
        model = Counter(EXAMPLES)
        number = keras.metrics.MeanMetricWrapper(lambda truth, _: truth, name="number")
        model.compile(optimizers.Adam(optimizers.schedules.PolynomialDecay(RATE, 4 * STEPS, 0.0)), metrics=[number])
    data = {"x": NUMBERS, "y": NUMBERS, "batch_size": BATCH}
    if ON_TORCH:
        from torch.utils.data import DataLoader

        data = {"x": DataLoader(list(zip(NUMBERS, NUMBERS, strict=True)), BATCH, shuffle=True)}
    history = model.fit(**data, epochs=3, callbacks=[watch := Watch()], verbose=0).history
    returned = {"number": history["number"], "times": model.distinct(), "iterations": int(model.optimizer.iterations)}
    return {"steps": watch.steps, "returned": returned}


def train():
    def note(batch, logs):
        masks.append(keras.ops.convert_to_numpy(dropout(keras.ops.ones(32), training=True)).tolist())
        meet("stepped")

    keras.utils.set_random_seed(0)
    with strategy.scope():
        middle = [layers.BatchNormalization(momentum=0.8), dropout := layers.Dropout(0.3)]
        model = mlp(optimizers.Adam(0.02), middle, metrics=["accuracy"])
    masks, hook = [], callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: masks or note(batch, logs))
    history = model.fit(X, Y, BATCH, epochs=4, validation_data=(X, Y), callbacks=[hook], verbose=0).history
    if strategy.is_chief:
        model.save("model.keras")
    strategy.barrier()
    weights = [[each.tolist() for each in one.get_weights()] for one in (model, keras.saving.load_model("model.keras"))]
    return {"mask": masks[0], "history": history, "weights": weights, "loss": model.evaluate(X, Y, BATCH, 0)[0]}


strategy = heteps.Strategy()
seen = a_worker_dies_and_returns() | train()
seen["shared"] = [strategy.broadcast(strategy.rank + 5), strategy.gather(strategy.rank)]
Path(f"{strategy.rank}.json").write_text(json.dumps(seen))
