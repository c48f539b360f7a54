"""The script of a job whose workers run KerasTuner's searches, with nothing seeded. Each writes what it saw."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import heteps

strategy = heteps.Strategy()
assert "keras_tuner" not in sys.modules

import keras_tuner as kt  # noqa: E402

random.seed()
X = np.random.default_rng(0).normal(size=(128, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
OWN = f"disk-{strategy.rank}"
trained = []


def build(hp):
    hidden = keras.layers.Dense(hp.Int("units", 2, 40), activation="tanh")
    model = keras.Sequential([keras.Input((4,)), hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1)), "mse")
    return model


class Note(keras.callbacks.Callback):
    """It holds the strategy, which the tuner copies with it. One worker dies once, in its second trial."""

    def __init__(self, dies):
        super().__init__()
        self.strategy, self.dies = strategy, dies

    def on_train_begin(self, logs=None):
        trained.append([self.model.layers[0].units, float(self.model.optimizer.learning_rate)])
        if self.dies and len(trained) == 2 and self.strategy.rank == 0 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def search(kind, directory, *, dies=False, **settings):
    trained.clear()
    tuner = kind(build, "val_loss", distribution_strategy=strategy, directory=directory, **settings)
    tuner.search(X, Y, epochs=2, validation_data=(X, Y), callbacks=[Note(dies)], verbose=0)
    seen = {"trained": list(trained), "best": tuner.get_best_hyperparameters()[0].values}
    seen["scores"] = [trial.score for trial in tuner.oracle.get_best_trials(99)]
    seen["loss"] = float(np.mean((tuner.get_best_models()[0](X) - Y) ** 2))
    return seen


def wait_for_restart():
    while len(strategy.gather(None)) < 2:
        time.sleep(0.5)


small = kt.HyperParameters()
small.Choice("units", [3, 9])
small.Fixed("rate", 0.05)
results = {
    "grid": search(kt.GridSearch, "shared", project_name="grid", hyperparameters=small),
    "bayesian": search(kt.BayesianOptimization, OWN, project_name="bayesian", max_trials=3, num_initial_points=2),
    "hyperband": search(kt.Hyperband, OWN, project_name="hyperband", max_epochs=2, factor=2),
}
# Only the chief's disk has the search that goes on.
folder = OWN if strategy.is_chief else f"{OWN}-new"
results["reloaded"] = search(kt.BayesianOptimization, folder, project_name="bayesian", max_trials=3)
results["restarted"] = search(kt.RandomSearch, "shared", project_name="old", max_trials=3, overwrite=True, dies=True)
Path(f"{strategy.rank}.json").write_text(json.dumps(results))
wait_for_restart()
