"""A workload's model and data, identical in every process of every side."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.speed.workloads import Workload

Data = tuple[NDArray[Any], NDArray[np.int32]]

_MOST_FLOATS = 4_000_000  # of distinct features: TensorFlow sends them to its workers inside a graph
_ZIPF = 1.1


def build_model(work: Workload, keras: ModuleType, embedding: Callable[[int, int], Any] | None = None) -> Any:
    """Build the model, which returns logits, with Keras 3 or with tf-keras."""
    if work.table is None:
        return build_head(work, keras)
    table = (embedding or keras.layers.Embedding)(*work.table)
    return keras.Sequential([keras.Input(work.widths[:1], dtype="int32"), table, *_layers(work, keras)])


def build_head(work: Workload, keras: ModuleType) -> Any:
    """All but the table."""
    shape = work.widths[:1] + (work.table[1:] if work.table else ())
    return keras.Sequential([keras.Input(shape), *_layers(work, keras)])


def distinct_data(work: Workload) -> tuple[Data, int]:
    """Features and labels, and how many times an epoch must repeat them."""
    random, count = np.random.default_rng(0), min(work.examples, _MOST_FLOATS // work.widths[0])
    shape = (count, work.widths[0])
    ids = work.table and (random.zipf(_ZIPF, shape) % work.table[0]).astype(np.int32)
    features = random.standard_normal(shape, np.float32) if ids is None else ids
    return (features, random.integers(work.widths[-1], size=count, dtype=np.int32)), math.ceil(work.examples / count)


def build_data(work: Workload) -> Data:
    """An epoch."""
    (features, labels), times = distinct_data(work)
    return np.tile(features, (times, 1))[: work.examples], np.tile(labels, times)[: work.examples]


def _layers(work: Workload, keras: ModuleType) -> list[Any]:
    _, *hidden, classes = work.widths
    dense = [*(keras.layers.Dense(units, activation="relu") for units in hidden), keras.layers.Dense(classes)]
    return [keras.layers.Flatten(), *dense] if work.table else dense
