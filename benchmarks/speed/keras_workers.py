"""A worker in heteps's `fit`, and the same worker with nothing to exchange."""

import itertools
import os
import time
from collections.abc import Mapping, Sequence
from multiprocessing.synchronize import Barrier
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

import heteps
from benchmarks.speed import timing
from benchmarks.speed.memory import peak_memory
from benchmarks.speed.models import build_data, build_model
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import LEARNING_RATE, Workload
from heteps.workers.tensorflow import private
from tests.support import forks

_MOST_EPOCHS = 10_000


def train(work: Workload, seconds: float, paces: Mapping[str, float]) -> Timing | None:
    """A warm-up epoch, then whole epochs until `seconds` have passed. `paces` are examples a second, by group."""
    strategy = heteps.Strategy("async")
    with strategy.scope():
        model = build_model(work, keras, cast(Any, heteps.Embedding) if work.table else None)
        if paces:
            model = _paced(model, paces[os.environ["HETEPS_NAME"].rpartition("-")[0]])
        _compile(model, work)
    return _timed(strategy, model, work, seconds)


def train_full_table(work: Workload, seconds: float, servers: Sequence[int]) -> tuple[Timing | None, list[int]]:
    """Train on every id once, so that all rows exist, and then as `train` does, if `seconds` is not 0.

    Also returns the peak memory of this worker and of `servers`.
    """
    assert work.table
    strategy = heteps.Strategy("async")
    with strategy.scope():
        model = build_model(work, keras, cast(Any, heteps.Embedding))
        _compile(model, work)
    ids = np.arange(work.table[0], dtype=np.int32).reshape(-1, work.widths[0])
    model.fit(ids, ids[:, 0] % work.widths[-1], batch_size=work.batch_size, verbose=0)
    timed = _timed(strategy, model, work, seconds) if seconds else None
    return timed, [peak_memory(pid) for pid in (os.getpid(), *servers)]


def _timed(strategy: Any, model: Any, work: Workload, seconds: float) -> Timing | None:
    """The clock runs from one epoch's end to another's, so the pauses between epochs count too."""
    features, labels = build_data(work)
    ends: list[float] = []

    def on_epoch_end(epoch: int, logs: Any) -> None:
        ends.append(time.perf_counter())
        if strategy.is_chief and ends[-1] - ends[0] >= seconds:
            model.stop_training = True

    clock = keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)
    model.fit(features, labels, batch_size=work.batch_size, epochs=_MOST_EPOCHS, callbacks=[clock], verbose=0)
    return Timing((len(ends) - 1) * work.epoch_steps, ends[-1] - ends[0]) if strategy.is_chief else None


def compute(work: Workload, seconds: float, start: Barrier) -> Timing:
    """The model's `train_step` on shuffled batches, up to its gradients, called as cheaply as heteps calls it."""
    data, model = build_data(work), build_model(work, keras)
    _compile(model, work)
    gradients: list[Any] = []
    model.optimizer.apply_gradients = lambda pairs: gradients.extend(gradient for gradient, _ in pairs)

    def function(*batch: Any) -> list[Any]:
        gradients.clear()
        return list(tf.nest.flatten([model.train_step(batch), gradients], expand_composites=True))

    specs = [tf.TensorSpec((work.batch_size, *array.shape[1:]), array.dtype) for array in data]
    call = private.flat_caller(tf.function(function, autograph=False).get_concrete_function(*specs))
    batches = itertools.cycle(
        np.random.default_rng(os.getpid()).permutation(work.examples).reshape(-1, work.batch_size)
    )

    def step() -> None:
        rows = next(batches)
        call([private.tensor(array[rows]) for array in data])

    timing.warm_up(step)
    start.wait(forks.limit(seconds))
    return timing.repeat(step, seconds)


def _compile(model: Any, work: Workload) -> None:
    optimizer = getattr(keras.optimizers, work.optimizer)(LEARNING_RATE)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def _paced(model: Any, examples_per_second: float) -> Any:
    """The model, after a sleep for each example, so that workers do not compete for the cores."""

    def pace(x: Any) -> Any:
        tf.numpy_function(lambda examples: time.sleep(examples / examples_per_second), [tf.shape(x)[0]], [])
        return x

    shape = model.input_shape[1:]
    return keras.Sequential([keras.Input(shape), keras.layers.Lambda(pace, output_shape=shape), model])
