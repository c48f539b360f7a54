"""Small models and data, and the comparison with plain Keras."""

from contextlib import nullcontext

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def data(examples=70, features=12):
    random = np.random.RandomState(0)
    x = random.normal(size=(examples, features)).astype("float32")
    return x, x[:, :3].argmax(axis=1)


def mlp(optimizer="adam", middle=(), **compiled):
    model = keras.Sequential(
        [keras.Input((12,)), layers.Dense(32, activation="tanh"), *middle, layers.Dense(3, activation="softmax")]
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", **({"metrics": ["accuracy"]} | compiled))
    return model


def both(strategy, build, train):
    """Plain Keras's model and heteps's, built from one seed and trained by `train`."""
    models = []
    for scope in (nullcontext(), strategy.scope()):
        keras.utils.set_random_seed(1)
        with scope:
            models.append(build())
        train(models[-1])
    return models


def assert_same(plain, ours):
    for expected, found in zip(plain.weights, ours.weights, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=0, err_msg=found.path)
    for expected, found in zip(plain.optimizer.variables, ours.optimizer.variables, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, rtol=1e-4, err_msg=found.path)
    assert ours.history.epoch == plain.history.epoch
    assert ours.history.history.keys() == plain.history.history.keys()
    for name, expected in plain.history.history.items():
        np.testing.assert_allclose(ours.history.history[name], expected, atol=1e-5, err_msg=name)


def assert_trains_like_keras(strategy, build, *arrays, callbacks=list, **arguments):
    arguments = {"batch_size": 16, "epochs": 3, "shuffle": False, "verbose": 0} | arguments
    plain, ours = both(strategy, build, lambda m: m.fit(*(arrays or data()), callbacks=callbacks(), **arguments))
    assert_same(plain, ours)
    return plain, ours


class Gan(keras.Model):
    """A model whose step applies one optimizer to its critic so many `times`, and then another to its generator."""

    def __init__(self, for_critic, for_generator, times=1, **compiled):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((4,)), layers.Dense(12)])
        self.critic = keras.Sequential([keras.Input((12,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
        self.for_critic, self.for_generator, self.times = for_critic, for_generator, times
        self.mean = keras.metrics.Mean(name="loss")
        self.compile(**compiled)

    def train_step(self, batch):
        real = batch[0]

        def train(optimizer, part, loss):
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(loss(self.critic(real), self.critic(self.generator(real[:, :4]))))
            optimizer.apply(tape.gradient(value, part.trainable_weights), part.trainable_weights)
            return value

        for _ in range(self.times):
            train(self.for_critic, self.critic, lambda true, fake: tf.nn.softplus(-true) + tf.nn.softplus(fake))
        self.mean.update_state(train(self.for_generator, self.generator, lambda true, fake: tf.nn.softplus(-fake)))
        return {"loss": self.mean.result()}
