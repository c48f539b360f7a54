"""A custom training loop in the manner of tf.distribute, on scikit-learn's digits.

heteps run --cluster examples/lab.yaml examples/custom_loop.py
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import heteps

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((images[:1400], labels[:1400])).shuffle(1400, seed=0).batch(32)

strategy = heteps.Strategy()
with strategy.scope():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1024, activation="relu"), keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam(2e-3)


def step(x: Any, y: Any) -> Any:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))
    return loss


train = tf.function(lambda batch: strategy.reduce("MEAN", strategy.run(step, args=batch), axis=None))
batches = strategy.experimental_distribute_dataset(dataset)
for epoch in range(10):
    losses = [train(batch) for batch in batches]
    if strategy.is_chief:
        print(f"Epoch {epoch + 1}: loss {np.mean(losses):.3f} over the chief's {len(losses)} batches")

if strategy.is_chief:
    print(f"Test accuracy {np.mean(np.argmax(model(images[1400:]), axis=1) == labels[1400:]):.1%}")
