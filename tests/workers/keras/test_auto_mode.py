"""Auto mode's choice for `fit` and for a custom loop, and the line that gives its reason."""

import keras
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import heteps
from heteps.protocol.messages.local import LinkSpeed
from heteps.workers.local.links import Links
from heteps.workers.tensorflow.step import CompiledStep
from tests.support.keras_models import assert_trains_like_keras, data, mlp
from tests.workers.keras.conftest import job

X, Y = data()
GAIN = 'mode="local" would be about'


@pytest.fixture
def link(monkeypatch):
    """Has every link measured at so many bytes a second."""

    def set_rate(rate):
        def measure(links):
            yield from ()
            return {address: LinkSpeed(rate, 0.0, True) for address in links._client.announced}

        monkeypatch.setattr(Links, "measure", measure)

    return set_rate


@pytest.fixture
def said(three_servers, capsys):
    """Gives the one line that was printed, which must name the job's mode."""
    strategy, server = three_servers
    strategy._connection.worker._announced = ""

    def line():
        (found,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("heteps:")]
        assert found.startswith(f"heteps: Training in {server.status().mode} mode, since ")
        return found

    return line


def fit(strategy, build=lambda: mlp("sgd"), x=X, **arguments):
    with strategy.scope():
        model = build()
    model.fit(x, Y, batch_size=35, verbose=0, **arguments)


def test_shared_memory_needs_no_trial(in_mode, said, monkeypatch):
    monkeypatch.delattr(CompiledStep, "time")
    fit(in_mode(), epochs=2)
    assert said() == "heteps: Training in async mode, since the workers share memory with the servers."


def test_what_the_servers_cannot_run_is_named(in_mode, said):
    fit(in_mode(), lambda: mlp("adadelta"))
    assert said() == "heteps: Training in local mode, since the servers cannot run the optimizer Adadelta."


@pytest.mark.mostly_long(2)
@pytest.mark.parametrize(("rate", "mode", "compiled"), [(1.0, "local", {}), (1e15, "async", {"run_eagerly": True})])
def test_the_link_decides_and_trial_steps_leave_no_trace(three_servers, in_mode, link, said, rate, mode, compiled):
    def build():
        optimizer = optimizers.LossScaleOptimizer(optimizers.Adam(0.01, gradient_accumulation_steps=2))
        middle = [layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(8, kernel_constraint="non_neg")]
        return mlp(optimizer, middle, **compiled)

    link(rate)
    assert_trains_like_keras(in_mode(), build, batch_size=35, epochs=2)
    line = said()
    assert f"{mode} mode, since an exchange of the" in line and "and a step" in line
    assert set(three_servers[1].status().epochs[-2].examples_by_shard) == {len(X)}


class Reads(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.last = self.model.get_weights()


class Sums(layers.Layer):
    def build(self, shape):
        self.total = self.add_weight(shape=(), initializer="zeros", trainable=False, name="total")

    def call(self, x):
        self.total.assign_add(1.0)
        return x


def with_table():
    model = keras.Sequential([keras.Input((), dtype="int32"), heteps.Embedding(5, 3)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


RELIED_ON = {
    "Reads.on_train_batch_end may read the weights": lambda: ({}, {"callbacks": [Reads()]}),
    "use_ema": lambda: ({}, {"build": lambda: mlp(optimizers.SGD(use_ema=True))}),
    'correction="divide"': lambda: ({"correction": "divide"}, {}),
    "Ftrl computes": lambda: ({}, {"build": lambda: mlp("ftrl")}),
    "total, which local mode would average": lambda: ({}, {"build": lambda: mlp("sgd", [Sums()])}),
}


@pytest.mark.mostly_long(3)
@pytest.mark.parametrize("reason", RELIED_ON)
def test_a_script_keeps_what_it_relies_on(in_mode, link, said, reason):
    options, arguments = RELIED_ON[reason]()
    link(1.0)
    fit(in_mode(**options), **arguments)
    line = said()
    assert "async mode" in line and reason in line and GAIN in line


def test_a_table_keeps_the_job_in_async_mode(link, capsys):
    link(1.0)
    with job([1]) as (strategy, _):  # of its own, since it keeps the table
        fit(strategy, with_table, Y)
    assert "heteps: Training in async mode, since the job has a heteps.Embedding.\n" in capsys.readouterr().err


def test_a_hook_that_only_logs_leaves_the_choice_free(in_mode, link, said):
    losses = []
    link(1.0)
    fit(in_mode(), callbacks=[callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(logs))])
    assert "local mode" in said() and len(losses) == 2


def test_a_loop_that_async_mode_accepts_stays_there(in_mode, link, said, monkeypatch):
    link(1.0)
    strategy = in_mode()
    with strategy.scope():
        weight, optimizer = tf.Variable(tf.ones(4096)), optimizers.SGD(0.5)
    strategy.run(lambda: optimizer.apply([tf.ones(4096)], [weight]))
    monkeypatch.setattr(strategy._connection.session.meter, "reading", lambda: {"compute": 1.0, "exchange": 9.0})
    monkeypatch.setattr(strategy._connection.session, "links", lambda: {"server": "tcp"})
    for _ in range(29):
        strategy.run(lambda: optimizer.apply([tf.ones(4096)], [weight]))
    line = said()
    assert "async mode" in line and 'With mode="local" it would make about 10.0 times' in line
    assert weight.numpy().mean() == -14
