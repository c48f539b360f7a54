"""The Keras script. Two copies of a model train in turn, an epoch each: one plainly, and one through heteps."""

import time
from typing import Any

import keras
import numpy as np

import heteps
from benchmarks.adapters.cases import WIDTHS, Case, Outcome


def run(case: Case) -> Outcome:
    random, examples = np.random.default_rng(0), case.batches * case.batch
    x, y = random.standard_normal((examples, WIDTHS[0]), np.float32), random.integers(WIDTHS[-1], size=examples)
    plain = _model()
    with heteps.Strategy().scope():
        through = _model()
    outcome = Outcome([], [], 0.0, plain.count_params())
    starts: list[float] = []

    def train_plainly(epoch: int, logs: object) -> None:
        started = time.perf_counter()
        plain.fit(x, y, case.batch, shuffle=False, verbose=0)
        starts.append(time.perf_counter())
        outcome.plain.append((starts[-1] - started) / examples)

    def note_end(epoch: int, logs: object) -> None:
        outcome.heteps.append((time.perf_counter() - starts[-1]) / examples)

    turns = keras.callbacks.LambdaCallback(on_epoch_begin=train_plainly, on_epoch_end=note_end)
    through.fit(x, y, case.batch, case.epochs, shuffle=False, callbacks=[turns], verbose=0)
    pairs = zip(plain.get_weights(), through.get_weights(), strict=True)
    outcome.difference = max(float(np.abs(one - other).max()) for one, other in pairs)
    return outcome


def _model() -> Any:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="tanh") for width in WIDTHS[1:-1]]
    model = keras.Sequential([keras.Input(WIDTHS[:1]), *hidden, keras.layers.Dense(WIDTHS[-1])])
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
