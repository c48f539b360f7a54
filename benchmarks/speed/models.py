"""A workload's model and data, identical in every process of both sides."""

from types import ModuleType
from typing import Any

import tensorflow as tf

from benchmarks.speed.workloads import Workload

LEARNING_RATE = 1e-3


def build_model(work: Workload, keras: ModuleType) -> Any:
    """Build the model, which returns logits, with Keras 3 or with tf-keras."""
    features, *hidden, classes = work.widths
    layers = [keras.layers.Dense(units, activation="relu") for units in hidden]
    return keras.Sequential([keras.Input((features,)), *layers, keras.layers.Dense(classes)])


def build_data(work: Workload) -> tuple[Any, Any]:
    """Return an epoch of features and labels, made by operations that a remote worker can run for itself."""
    features = tf.random.stateless_normal((work.examples, work.widths[0]), seed=(0, 0))
    labels = tf.random.stateless_uniform((work.examples,), (0, 1), 0, work.widths[-1], dtype=tf.int32)
    return features, labels
