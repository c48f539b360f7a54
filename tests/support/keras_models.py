"""Small models and data, and the comparison with plain Keras."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.support.plain_keras import assert_same as assert_same
from tests.support.plain_keras import both as both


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
