"""Plain custom loops, which run in local mode: one worker gives the result of a script with no strategy."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import heteps
from heteps.optimizers.outer import Average
from heteps.workers.local import pacing
from tests.support.keras_models import Gan
from tests.workers.keras.conftest import job
from tests.workers.tensorflow.test_custom_loops import DATASET, assert_like_default

FORMS = {"eager": lambda step: step, "graph": tf.function, "XLA": tf.function(jit_compile=True)}


@pytest.fixture(scope="module")
def three_servers():
    """A job of its own, in which no other test has left a table."""
    with job([4, 2, 1]) as running:
        yield running


@pytest.fixture(autouse=True)
def exchanging_at_every_step(monkeypatch):
    monkeypatch.setattr(pacing.Pacing, "due", lambda self, seconds, fleet, fragments: fragments)


@pytest.mark.mostly_long(3)
@pytest.mark.parametrize(
    ("form", "in_scope"),
    [
        ("graph", "model optimizer"),
        ("eager", "model optimizer loop"),
        ("XLA", "model optimizer"),
        ("eager", "model"),
        ("graph", "model loop"),
    ],
)
def test_loop(three_servers, in_mode, form, in_scope):
    def script(strategy):
        def scope(what):
            return strategy.scope() if what in in_scope and isinstance(strategy, heteps.Strategy) else nullcontext()

        with scope("model"):
            limited = layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.8))
            model = keras.Sequential([keras.Input((12,)), layers.BatchNormalization(), limited])
        with scope("optimizer"):
            optimizer = optimizers.AdamW(optimizers.schedules.CosineDecay(0.05, 9) if "loop" in in_scope else 0.05)

        @FORMS[form]
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        batches = strategy.experimental_distribute_dataset(DATASET.take(4))
        with scope("loop"):
            for _ in range(2):
                for batch in batches:
                    step(*batch)
                losses = [tf.reduce_sum(model(x)) for x, _ in batches]
                model.set_weights([weight / 2 for weight in model.get_weights()])
        return [losses, *model.weights, *optimizer.variables]

    assert_like_default(in_mode(), script)
    assert three_servers[1].status().mode == "local"


def test_the_servers_learn_the_momentum_of_moving_statistics(in_mode):
    strategy = in_mode()
    with strategy.scope():
        norm, optimizer = layers.BatchNormalization(momentum=0.75), optimizers.SGD()
        norm.build((None, 2000))
    optimizer.apply([tf.ones(2000)] * 2, norm.trainable_weights)
    rules = [each.rule for each in strategy._connection.worker.exchange.buffers.layout.variables]
    assert rules[-2:] == [Average(0.25)] * 2


@pytest.mark.long
@pytest.mark.parametrize("form", ["graph", "eager"])
def test_gan_in_run(in_mode, form):
    def script(strategy):
        with strategy.scope():
            gan = Gan(optimizers.Adam(optimizers.schedules.CosineDecay(0.01, 20)), optimizers.SGD(0.1), times=2)
        step = FORMS[form](lambda batch: strategy.run(gan.train_step, (batch,)))
        for _ in range(2):
            for batch in strategy.experimental_distribute_dataset(DATASET.take(3)):
                step(batch)
        return [*gan.weights, *gan.for_critic.variables, *gan.for_generator.variables]

    assert_like_default(in_mode("local"), script)


def test_a_step_that_is_not_finite_does_not_reach_the_servers(in_mode):
    strategy = in_mode()
    with strategy.scope():
        weight, optimizer = tf.Variable(tf.zeros(1000)), optimizers.SGD(1.0, momentum=0.5)
    for gradient in (np.nan, 1.0):
        optimizer.apply([tf.fill([1000], gradient)], [weight])
        strategy.barrier()
    assert set(weight.numpy()) == {-1}


def test_xla_with_no_distributed_dataset_is_refused(in_mode):
    strategy = in_mode()
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), optimizers.SGD()
    with pytest.raises(heteps.HetepsError, match="reads no distributed dataset"):
        tf.function(lambda: optimizer.apply([tf.ones(())], [weight]), autograph=False, jit_compile=True)()
