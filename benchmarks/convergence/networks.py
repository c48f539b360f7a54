"""The Keras models of the convergence benchmark. All give logits."""

from typing import Any

import keras
from keras import layers

from benchmarks.convergence.data import ALPHABET, CONTEXT, SIDE
from benchmarks.convergence.workloads import WARM_UP, Workload

WIDTH = 32
BLOCKS = 2


def compiled(workload: Workload, steps: int, seed: int) -> Any:
    """A new model, compiled with the workload's optimizer and a schedule of so many steps."""
    keras.utils.set_random_seed(seed)
    model = {"mlp": mlp, "cnn": cnn, "transformer": transformer}[workload.model]()
    (name, settings), rate, warm_up = workload.optimizer_class, workload.rate, round(WARM_UP * steps)
    if workload.schedule == "cosine":
        rate = keras.optimizers.schedules.CosineDecay(0.0, steps - warm_up, warmup_target=rate, warmup_steps=warm_up)
    optimizer = keras.optimizers.get({"class_name": name, "config": {"learning_rate": rate, **settings}})
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def mlp() -> Any:
    hidden = [layers.Dense(units, activation="relu") for units in (96, 64)]
    return keras.Sequential([keras.Input((SIDE, SIDE, 1)), layers.Flatten(), *hidden, layers.Dense(10)])


def cnn() -> Any:
    x = pixels = keras.Input((SIDE, SIDE, 1))
    for filters, strides in ((16, 2), (24, 1)):
        x = layers.Conv2D(filters, 3, strides, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
    x = layers.Dense(64, activation="relu")(layers.Flatten()(x))
    return keras.Model(pixels, layers.Dense(10)(x))


def transformer() -> Any:
    """A causal one over characters, normalised before each sublayer."""
    characters = keras.Input((CONTEXT,), dtype="int32")
    x = _Positions()(layers.Embedding(ALPHABET, WIDTH)(characters))
    for _ in range(BLOCKS):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, WIDTH // 2)(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(WIDTH)(layers.Dense(2 * WIDTH, activation="relu")(layers.LayerNormalization()(x)))
    return keras.Model(characters, layers.Dense(ALPHABET)(layers.LayerNormalization()(x)))


class _Positions(layers.Layer):  # type: ignore[misc]
    """A layer that adds a learned embedding of each position in a sequence."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table
