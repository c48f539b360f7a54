"""The time from a script's call until its first step: `python -m benchmarks.scale.first_step KIND EXAMPLES`.

The data are sparse files or repeated rows, so they take no memory. Each run is a lone worker in a fresh process.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import heteps

_BATCH = 32


def _client(examples: int) -> float:
    client = heteps.Client()
    client.declare({"w": np.zeros(4)}, batch_size=_BATCH)
    started = time.perf_counter()
    next(client.batches(examples))
    return time.perf_counter() - started


def _keras(examples: int) -> float:
    """Until the first step has ended, with its tracing."""
    import keras

    with heteps.Strategy().scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: ends.append(time.perf_counter()))
    data, started = _mapped(examples), time.perf_counter()
    model.fit(*data, batch_size=_BATCH, steps_per_epoch=1, callbacks=[clock], verbose=0)
    return ends[0] - started


def _torch(examples: int) -> float:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    import heteps.torch

    strategy, model = heteps.torch.Strategy(), torch.nn.Linear(2, 3)
    strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    data = TensorDataset(torch.ones(1, 2).expand(examples, 2), torch.ones(1, dtype=torch.long).expand(examples))
    started = time.perf_counter()
    next(iter(strategy.prepare(DataLoader(data, _BATCH, shuffle=True))))
    return time.perf_counter() - started


def _jax(examples: int) -> float:
    import heteps.jax

    def step(*arguments: object) -> Any:
        raise InterruptedError

    strategy, data, started = heteps.jax.Strategy(), _mapped(examples), time.perf_counter()
    with suppress(InterruptedError):
        strategy.epoch(step, {"w": np.zeros(3, np.float32)}, (), *data, batch_size=_BATCH)
    return time.perf_counter() - started


def _mapped(examples: int) -> list[Any]:
    """Features and labels."""
    with tempfile.TemporaryFile() as features, tempfile.TemporaryFile() as labels:
        return [np.memmap(features, np.float32, shape=(examples, 2)), np.memmap(labels, np.int8, shape=examples)]


KINDS: dict[str, Callable[[int], float]] = {"Client": _client, "Keras": _keras, "PyTorch": _torch, "JAX": _jax}

if __name__ == "__main__":
    print(KINDS[sys.argv[1]](int(sys.argv[2])))
