"""What heteps cannot honour is refused by name, before any step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import heteps
from tests.keras_fit.models import data, mlp

X, Y = data()


class Adam(optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, gradient)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X, Y


class Clamped(layers.Dense):
    def call(self, x):
        self.bias.assign(tf.nn.relu(self.bias))
        return super().call(x)


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__()
        self.most = self.add_variable((), "zeros", aggregation="mean")

    def update_state(self, truth, predicted, sample_weight=None):
        self.most.assign(tf.reduce_max(predicted))

    def result(self):
        return self.most


def stepping_twice():
    model = mlp()
    once = model.train_step
    model.train_step = lambda batch: (once(batch), once(batch))[1]
    return model


def all_frozen():
    model = mlp()
    model.trainable = False
    return model


MODELS = {
    "RMSprop": lambda: mlp("rmsprop"),
    "optimizer Adam": lambda: mlp(Adam()),
    "use_ema": lambda: mlp(optimizers.Adam(use_ema=True)),
    "gradient_accumulation_steps": lambda: mlp(optimizers.SGD(gradient_accumulation_steps=2)),
    "LossScaleOptimizer": lambda: mlp(optimizers.LossScaleOptimizer(optimizers.SGD())),
    "run_eagerly": lambda: mlp(run_eagerly=True),
    "steps_per_execution": lambda: mlp(steps_per_execution=4),
    "constraint": lambda: mlp(middle=[layers.Dense(4, kernel_constraint="max_norm")]),
    "synchronized": lambda: mlp(middle=[layers.BatchNormalization(synchronized=True)]),
    "float64": lambda: mlp(middle=[layers.Dense(4, dtype="float64")]),
    "assigns to the trainable weight": lambda: mlp(middle=[Clamped(4)]),
    "aggregation": lambda: mlp(metrics=[Largest()]),
    "applies 2 optimizer": stepping_twice,
    "applies 0 optimizer": all_frozen,
    "compile": lambda: keras.Sequential([layers.Dense(1)]),
}
ARGUMENTS = {
    "tf.data.Dataset": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), "y": None},
    "PyDataset": lambda: {"x": Batches(), "y": None},
    "generator": lambda: {"x": ((X, Y) for _ in range(2)), "y": None},
    "sparse": lambda: {"x": tf.sparse.from_dense(X)},
    "no examples": lambda: {"x": X[:0], "y": Y[:0]},
    "steps_per_epoch": lambda: {"steps_per_epoch": 2},
    "shuffle": lambda: {"shuffle": "batch"},
    "batch_size": lambda: {"batch_size": 0},
    "validation_freq": lambda: {"validation_freq": 0},
    "BackupAndRestore": lambda: {"callbacks": [callbacks.BackupAndRestore("unused")]},
    "save_freq": lambda: {"callbacks": [callbacks.ModelCheckpoint("unused.keras", save_freq=3)]},
}


def assert_refused(job, name, build, arguments):
    strategy, server = job
    with strategy.scope():
        model = build()
    epochs, before = len(server.status()["epochs"]), model.get_weights()
    with pytest.raises(heteps.HetepsError, match=name):
        model.fit(**({"x": X, "y": Y, "verbose": 0} | arguments))
    assert len(server.status()["epochs"]) == epochs
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
@pytest.mark.parametrize("name", MODELS)
def test_model(one_server, name):
    assert_refused(one_server, name, MODELS[name], {})


@pytest.mark.parametrize("name", ARGUMENTS)
def test_fit_argument(one_server, name):
    assert_refused(one_server, name, mlp, ARGUMENTS[name]())


@pytest.mark.parametrize(("mode", "message"), [("sync", "sync"), ("bounded", "bounded"), ("asinc", "mean 'async'")])
def test_mode(mode, message):
    with pytest.raises(heteps.HetepsError, match=message):
        heteps.Strategy(mode=mode)


@pytest.mark.parametrize("in_replica", [True, False])
def test_custom_loop(strategy, in_replica):
    with strategy.scope():
        weight, optimizer = keras.Variable([1.0]), optimizers.SGD(weight_decay=0.1)
        optimizer.build([weight])

    def step():
        optimizer.apply([tf.ones(1)], [weight])

    with pytest.raises(heteps.HetepsError, match="custom training loop"):
        strategy.run(step) if in_replica else step()
    assert weight.numpy() == 1


def test_model_made_outside_the_scope(strategy):
    model = mlp()
    with strategy.scope(), pytest.raises(heteps.HetepsError, match="outside the strategy's scope"):
        model.fit(X, Y, verbose=0)


def test_callback_that_changes_weights_in_mid_epoch(strategy):
    with strategy.scope():
        model = mlp()
    shrink = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: model.weights[0].assign(model.weights[0] / 2)
    )
    with pytest.raises(heteps.HetepsError, match=r"changes .*kernel in on_train_batch_end"):
        model.fit(X, Y, verbose=0, callbacks=[shrink])
