"""A script whose weights count how often each example was applied, and which kills members at set moments.

`interrupted.py fit|loop [SERVER]`, in a folder of its own. It kills the chief, and later that server or else the whole
job. Each disaster happens once, whichever process meets it first.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import heteps

EXAMPLES, BATCH, EPOCHS = 256, 8, 5
X, Y = np.eye(EXAMPLES, dtype="float32"), np.zeros(EXAMPLES, "float32")


def once(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def checkpoints():
    return max(Path("saved").glob("checkpoint-*"), default=Path()).name


def kill_the_server(name):
    status = [Path(sys.executable).with_name("heteps"), "status", "--json", os.environ["HETEPS_ADDRESS"].split(",")[0]]
    servers = json.loads(subprocess.check_output(status, timeout=60))["servers"]
    os.kill(next(server["pid"] for server in servers if server["name"] == name), signal.SIGKILL)


def kill_the_job():
    """In mid-epoch, once a checkpoint has all that came before."""
    if sys.argv[2:]:
        return kill_the_server(sys.argv[2])
    before, deadline = checkpoints(), time.monotonic() + 10  # the last one may have it all already
    while checkpoints() == before and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(1)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(999)


class Disasters(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_test_batch_begin(self, batch, logs=None):
        if self.epoch == 1 and once("chief killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_batch_begin(self, batch, logs=None):
        if self.epoch == 3 and batch > 8 and once("job killed"):
            kill_the_job()


def fit():
    with strategy.scope():
        model.compile(keras.optimizers.SGD(float(BATCH)), loss=lambda _, out: -keras.ops.sum(out, axis=-1))
    writers = [keras.callbacks.CSVLogger("log.csv"), keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)]
    arguments = {"batch_size": BATCH, "epochs": EPOCHS, "validation_data": (X, Y), "verbose": 0}
    history = model.fit(X, Y, callbacks=[Disasters(), *writers], **arguments).history
    return {"val_loss": history["val_loss"], "iterations": int(model.optimizer.iterations)}


def loop():
    with strategy.scope():
        optimizer = keras.optimizers.SGD(1.0)

    def step(x):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    train = tf.function(lambda x: strategy.run(step, (x,)))
    data = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(X).batch(BATCH))
    for epoch in range(EPOCHS):
        for number, x in enumerate(data):
            train(x)
            if epoch == 1 and number == 2 and strategy.is_chief and once("chief killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if epoch == 3 and number == 2 and once("job killed"):
                kill_the_job()
    return {}


if __name__ == "__main__":
    strategy = heteps.Strategy(correction="none")
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((EXAMPLES,)), keras.layers.Dense(32, use_bias=False, kernel_initializer="zeros")]
        )
    seen = {"fit": fit, "loop": loop}[sys.argv[1]]()
    if strategy.is_chief:
        with open("result.json", "x") as file:
            json.dump(seen | {"counts": model.get_weights()[0].tolist()}, file)
