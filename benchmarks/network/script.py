"""The Keras script of every worker, and of plain Keras: `python -m benchmarks.network.script TRAINING`.

Its argument is a `Training`, and the last line that it prints an `Outcome`, both as JSON.
"""

import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import keras
import msgspec
import numpy as np

import heteps
from benchmarks.convergence import networks
from benchmarks.convergence.data import Folders, Part
from benchmarks.convergence.workloads import MODELS, WORKLOADS
from benchmarks.network.pace import pace
from benchmarks.network.training import BATCH, Outcome, Training
from benchmarks.speed.memory import peak_memory


def main(training: Training) -> Outcome:
    held_out = None
    with _scope(training.mode):
        if isinstance(training.model, str):
            model, batch, train, held_out = _workload(training)
        else:
            model, batch, train = _mlp(training.model), BATCH, _made_up(training.model, training.batches * BATCH)
    if training.step_seconds:
        pace(model, training.step_seconds / batch)

    times: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: times.append(time.perf_counter()),
        on_train_end=lambda _: times.append(time.perf_counter()),
    )
    steps = training.batches if held_out else None
    model.fit(*train, batch, training.epochs, steps_per_epoch=steps, shuffle=False, callbacks=[clock], verbose=0)
    peak = peak_memory(os.getpid())

    if training.weights_file:
        np.save(training.weights_file, np.concatenate([weight.ravel() for weight in model.get_weights()]))
    loss = float(model.loss(held_out.y, model(held_out.x))) if held_out else None
    return Outcome(np.diff(times).tolist(), batch, 4 * model.count_params(), peak, loss)


def _scope(mode: str | None) -> AbstractContextManager[object]:
    return nullcontext() if mode == "plain" else (heteps.Strategy(mode) if mode else heteps.Strategy()).scope()


def _mlp(widths: tuple[int, ...]) -> Any:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="tanh") for width in widths[1:-1]]
    model = keras.Sequential([keras.Input(widths[:1]), *hidden, keras.layers.Dense(widths[-1])])
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _made_up(widths: tuple[int, ...], examples: int) -> Part:
    """Random points, each with the class that a random linear map gives it."""
    random = np.random.default_rng(0)
    x = random.standard_normal((examples, widths[0]), np.float32)
    return Part(x, (x @ random.standard_normal((widths[0], widths[-1]), np.float32)).argmax(1))


def _workload(training: Training) -> tuple[Any, int, Part, Part]:
    """The model, its batch, the examples of the whole run, and the held-out ones.

    Each pass over the data has an order of its own. Epochs take their turns of that, so they can have any length.
    """
    workload = next(each for each in WORKLOADS if each.title == training.model)
    kind, steps = MODELS[workload.model], training.epochs * training.batches
    train, held_out = kind.load(Folders(Path(training.images) if training.images else None))
    random, examples = np.random.RandomState(training.seed), steps * kind.batch
    order = np.concatenate([random.permutation(len(train.x)) for _ in range(0, examples, len(train.x))])[:examples]
    return networks.compiled(workload, steps, training.seed), kind.batch, Part(train.x[order], train.y[order]), held_out


if __name__ == "__main__":
    print(msgspec.json.encode(main(msgspec.json.decode(sys.argv[1], type=Training))).decode())
