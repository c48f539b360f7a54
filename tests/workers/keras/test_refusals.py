"""What heteps cannot honour is refused by name, before any step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import heteps
from tests.support.keras_models import data, mlp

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


def stateful():
    model = keras.Sequential([keras.Input((12,), batch_size=7), layers.Reshape((4, 3)), layers.GRU(3, stateful=True)])
    model.compile("sgd", "mse")
    return model


def all_frozen():
    model = mlp()
    model.trainable = False
    return model


MODELS = {
    "Adadelta": lambda: mlp("adadelta"),
    "optimizer Adam": lambda: mlp(Adam()),
    "support the optimizer Adam": lambda: mlp(optimizers.LossScaleOptimizer(Adam())),
    "use_ema together": lambda: mlp(optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)),
    "stateful": stateful,
    "synchronized": lambda: mlp(middle=[layers.BatchNormalization(synchronized=True)]),
    "float64": lambda: mlp(middle=[layers.Dense(4, dtype="float64")]),
    "assigns to the trainable weight": lambda: mlp(middle=[Clamped(4)]),
    "aggregation": lambda: mlp(metrics=[Largest()]),
    "applies 2 optimizer": stepping_twice,
    "applies 0 optimizer": all_frozen,
    "compile": lambda: keras.Sequential([layers.Dense(1)]),
}
ARGUMENTS = {
    "batch_size=5": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), "y": None, "batch_size": 5},
    "not in batches": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)), "y": None},
    "`y`": lambda: {"x": Batches()},
    "use_multiprocessing": lambda: {"x": Batches(workers=2, use_multiprocessing=True), "y": None},
    "str as training data": lambda: {"x": "data.csv"},
    "sparse": lambda: {"x": tf.sparse.from_dense(X)},
    "no examples": lambda: {"x": X[:0], "y": Y[:0]},
    "steps_per_epoch": lambda: {"steps_per_epoch": 0},
    "shuffle": lambda: {"shuffle": "batch"},
    "batch_size": lambda: {"batch_size": 0},
    "validation_freq": lambda: {"validation_freq": 0},
    "BackupAndRestore": lambda: {"callbacks": [callbacks.BackupAndRestore("unused")]},
    "update_freq": lambda: {"callbacks": [callbacks.TensorBoard("unused", update_freq=3)]},
}


NEED_LOCAL_MODE = [
    "Adadelta",
    "optimizer Adam",
    "support the optimizer Adam",
    "use_ema together",
    "assigns to the trainable weight",
    "applies 2 optimizer",
    "applies 0 optimizer",
]


def assert_refused(strategy, server, name, build, arguments):
    with strategy.scope():
        model = build()
    epochs, before = len(server.status().epochs), model.get_weights()
    with pytest.raises(heteps.HetepsError, match=name):
        model.fit(**({"x": X, "y": Y, "verbose": 0} | arguments))
    assert len(server.status().epochs) == epochs
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.filterwarnings("ignore:The model does not have any trainable")
@pytest.mark.parametrize("name", MODELS)
def test_model_in_async_mode(three_servers, in_mode, name):
    assert_refused(in_mode("async"), three_servers[1], name, MODELS[name], {})


@pytest.mark.parametrize("name", [name for name in MODELS if name not in NEED_LOCAL_MODE])
def test_model_in_any_mode(one_server, name):
    assert_refused(*one_server, name, MODELS[name], {})


@pytest.mark.parametrize("name", ARGUMENTS)
def test_fit_argument(one_server, name):
    assert_refused(*one_server, name, mlp, ARGUMENTS[name]())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "asinc"}, "mean 'async'"),
        ({"max_staleness": 2}, 'needs mode="bounded"'),
        ({"correction": "divided"}, "Did you mean 'divide'"),
        ({"mode": "sync", "correction": "none"}, 'mode="sync" has none'),
        ({"mode": "bounded", "max_staleness": -1}, "from 0 up"),
    ],
)
def test_mode(arguments, message):
    with pytest.raises(heteps.HetepsError, match=message):
        heteps.Strategy(**arguments)


@pytest.mark.parametrize("mode", ["sync", "bounded"])
def test_what_needs_async_mode(in_mode, mode):
    strategy = in_mode(mode)
    with strategy.scope():
        accumulating, model = mlp(optimizers.SGD(gradient_accumulation_steps=2)), mlp()
    with pytest.raises(heteps.HetepsError, match="gradient_accumulation_steps in mode"):
        accumulating.fit(X, Y)
    with pytest.raises(heteps.HetepsError, match="distribute_files in mode"):
        model.fit(strategy.distribute_files(["a"], tf.data.TFRecordDataset))
    with pytest.raises(heteps.HetepsError, match="custom training loop in mode"):
        strategy.experimental_distribute_dataset(tf.data.Dataset.range(3))


@pytest.mark.parametrize("message", ["outside `strategy.run`", "jit_compile=True"])
def test_custom_step_in_async_mode(in_mode, message):
    strategy = in_mode("async")
    with strategy.scope():
        weight, optimizer = keras.Variable([1.0]), optimizers.SGD(weight_decay=0.1)
        optimizer.build([weight])

    def step():
        optimizer.apply([tf.ones(1)], [weight])

    with pytest.raises(Exception, match=message):
        tf.function(lambda: strategy.run(step), jit_compile=True)() if "jit" in message else step()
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


@pytest.mark.parametrize(
    "change",
    [lambda model: model.compile("sgd", "mse"), lambda model: model.optimizer.variables[-1].assign_add(tf.ones(3))],
    ids=["recompile", "slots"],
)
def test_callback_that_changes_the_optimizer(strategy, change):
    with strategy.scope():
        model = mlp()
    given = [callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: change(model))]
    with pytest.raises(heteps.HetepsError, match="recompiles the model or changes the optimizer's state"):
        model.fit(X, Y, verbose=0, callbacks=given)


def test_model_that_is_only_compiled_in_the_scope(strategy):
    model = mlp()
    with strategy.scope():
        model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(heteps.HetepsError, match="outside the strategy's scope"):
        model.fit(X, Y, verbose=0)
