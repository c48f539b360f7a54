"""A worker's script with two models, in a folder that it shares with nobody: `two_models.py RATE EPOCHS [kill]`.

The first model counts: a step moves its bias by the learning rate. The second gets worse after its second epoch.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import heteps

rate, epochs, here = float(sys.argv[1]), int(sys.argv[2]), Path.cwd()
strategy = heteps.Strategy(mode="sync")
(own := here / f"disk of process {os.getpid()}").mkdir()
x, seen = np.zeros((64, 1), "float32"), {}


def build(rate):
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(rate), lambda y, predicted: -predicted[:, 0])
    return model


def bias(model):
    return round(float(model.layers[0].bias[0]), 3)


class Score(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["score"] = abs(epoch - 1.0)

    def on_epoch_begin(self, epoch, logs=None):
        if "kill" in sys.argv and epoch == 2 and strategy.is_chief and not (here / "killed").exists():
            (here / "killed").touch()
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)


seen["words"] = strategy.broadcast({"by": os.getpid(), "ids": np.arange(3)})["by"]
seen["ranks"] = strategy.gather(keras.ops.convert_to_tensor(strategy.rank))
first, second = build(1.0), build(rate)
first.fit(x, x, batch_size=16, epochs=2, verbose=0)
keep = keras.callbacks.ModelCheckpoint(own / "best-{epoch}.keras", "score", mode="min", save_best_only=True)
second.fit(x, x, batch_size=16, epochs=epochs, verbose=0, callbacks=[Score(), keep])
best = keras.models.load_model(own / "best-2.keras", compile=False)
seen |= {"first": bias(first), "second": bias(second), "best": bias(best), "ranks": [int(n) for n in seen["ranks"]]}
(here / f"{strategy.rank}.json").write_text(json.dumps(seen))
