"""A user's script with a long epoch, of which checkpoints are stored: `long_job.py KIND`. Its calls must stay.

Each example adds 1 to the weight of its index's remainder. Every batch gets a line in `batches.txt`, with a checksum
of its indices, and the weights go to `counts.npy`. A file `hold` may have two numbers: the batches after which
the worker waits for good, and the seconds that each takes until then.
"""

import itertools
import os
import random
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import heteps

BATCH, STEPS, WEIGHTS = 1 << 16, 18, 251
EXAMPLES = BATCH * STEPS  # more than 2^20
PASSES = 3  # through the examples
_given = itertools.count(1)


def counts_of(indices):
    return np.bincount(np.ravel(indices).astype(np.int64) % WEIGHTS, minlength=WEIGHTS).astype("float32")


def note(indices):
    if Path("hold").exists():
        batches, seconds = map(float, Path("hold").read_text().split())
        time.sleep(seconds)
        if next(_given) > batches:
            Path("held").touch()
            time.sleep(3600)
    with open("batches.txt", "a") as file:
        file.write(f"{zlib.crc32(np.asarray(indices, '<i8').tobytes()):08x}\n")


class Indices:
    """A dataset for a DataLoader, which it gives a whole batch at once."""

    def __len__(self):
        return EXAMPLES

    def __getitems__(self, indices):
        return np.array(indices, "int32")


def client():
    with heteps.Client() as worker:
        worker.declare({"counts": np.zeros(WEIGHTS, "float32")}, learning_rate=1, batch_size=BATCH)
        for _ in range(PASSES):
            for indices in worker.batches(EXAMPLES):
                note(indices)
                worker.push({"counts": -counts_of(indices)})
        return worker.pull()["counts"].copy()


def _keras_fit(mode, data, **arguments):
    import keras

    class Counter(keras.Model):
        def build(self, shape):
            self.counts = self.add_weight(shape=(WEIGHTS,), initializer="zeros")

        def call(self, x):
            return x

        def compute_loss(self, x=None, *others, **named):
            latest[:] = [keras.ops.convert_to_numpy(x)]
            return -keras.ops.sum(self.counts * keras.ops.convert_to_tensor(counts_of(latest[0])))

    latest = []
    with heteps.Strategy(mode).scope():
        model = Counter()
        model.build(None)
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: note(latest[0]))
    model.fit(data, callbacks=[noting], verbose=0, **arguments)
    return model.get_weights()[0]


def fit():
    """Three epochs make up one pass, and so have one order."""
    arguments = {"batch_size": BATCH, "steps_per_epoch": STEPS // 3, "epochs": 3 * PASSES}
    return _keras_fit("async", np.arange(EXAMPLES, dtype="int32"), **arguments)


def _loader():
    import torch

    return torch.utils.data.DataLoader(Indices(), BATCH, shuffle=True, collate_fn=torch.as_tensor)


def loader():
    return _keras_fit("local", _loader(), epochs=PASSES)


def torch():
    import torch

    import heteps.torch

    strategy, model = heteps.torch.Strategy(correction="none"), torch.nn.ParameterDict({"counts": torch.zeros(WEIGHTS)})
    model, optimizer, batches = strategy.prepare(model, torch.optim.SGD(model.parameters(), 1.0), _loader())
    for _ in range(PASSES):
        for indices in batches:
            note(indices.numpy())
            model["counts"].grad = -torch.from_numpy(counts_of(indices.numpy()))
            optimizer.step()
    return model["counts"].detach().numpy()


def jax():
    import heteps.jax

    def step(weights, state, indices):
        note(indices)
        return {"counts": weights["counts"] + counts_of(indices)}, state

    strategy, weights = heteps.jax.Strategy(correction="none"), {"counts": np.zeros(WEIGHTS, "float32")}
    for _ in range(PASSES):
        weights, _ = strategy.epoch(step, weights, (), np.arange(EXAMPLES), batch_size=BATCH)
    return weights["counts"]


if __name__ == "__main__":
    if seed := os.environ.get("HETEPS_SEED"):  # which commit 7501b2c does not read
        random.seed(seed)
    np.save("counts.npy", {each.__name__: each for each in (client, fit, loader, torch, jax)}[sys.argv[1]]())
