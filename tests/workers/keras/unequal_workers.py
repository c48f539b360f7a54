"""The script of test_unequal_workers.py. Each worker writes what it saw to FOLDER/RANK.json."""

import json
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, optimizers

import heteps
from heteps.workers.leases import Epoch
from heteps.workers.tensorflow.backend import TensorFlowBinding

EXAMPLES = 1000
folder = Path(sys.argv[1])
strategy = heteps.Strategy()
seen = {}
X = np.random.RandomState(0).normal(size=(EXAMPLES, 20)).astype("float32")
Y = (X[:, 0] > X[:, 1]).astype("float32")
NUMBERS = np.arange(EXAMPLES, dtype="float32")[:, None]


def digest(variables):
    return [float(np.sum(variable.numpy(), dtype=float)) for variable in variables]


def classifier(optimizer, within=strategy, middle=list, **compiled):
    keras.utils.set_random_seed(0)
    with within.scope() if within else nullcontext():
        model = keras.Sequential([layers.Dense(1000, "tanh"), *middle(), layers.Dense(1, "sigmoid")])
        model.compile(optimizer(), "binary_crossentropy", metrics=["accuracy"], **compiled)
    return model


def noting(batches, within=strategy, pause=0.002):
    """A model that notes the example numbers of each batch that this worker trains on."""

    def note(numbers):
        batches.append(numbers[:, 0].astype(int).tolist())
        time.sleep(pause)

    def through(numbers):
        tf.numpy_function(note, [numbers], [])
        return numbers / EXAMPLES

    with within.scope():
        model = keras.Sequential([keras.Input((1,)), layers.Lambda(through, output_shape=(1,)), layers.Dense(1)])
        model.compile("sgd", "mse")
    return model


@contextmanager
def noting_takeovers(batches):
    """A list that gets this worker's last batch each time that it loses a lease, as it may on a busy machine."""

    def forfeit(epoch, incarnation, usual=Epoch.forfeit):
        taken_over.extend(batches[-1:])
        usual(epoch, incarnation)

    taken_over = []
    with mock.patch.object(Epoch, "forfeit", forfeit):
        yield taken_over


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return NUMBERS[64 * index :][:64], Y[64 * index :][:64]


def read(path):
    seen["opened"].append(Path(path).name)
    rows = tf.data.TextLineDataset(path).map(lambda line: tf.strings.to_number(line))
    return rows.map(lambda row: ([row], 0.0))


def data_of_every_kind():
    examples = tf.data.Dataset.from_tensor_slices((NUMBERS, Y))
    kinds = {
        "PyDataset": (Indexed(), {}),
        "Dataset": (examples.shuffle(EXAMPLES, seed=1).batch(64), {}),
        "unknown length": (examples.filter(lambda x, y: True).batch(64), {}),
        "endless": (examples.repeat().batch(50), {"steps_per_epoch": 10, "epochs": 4}),
        "files": (strategy.distribute_files(folder.glob("*.txt"), read), {"batch_size": 64}),
    }
    seen["opened"] = []
    for name, (data, arguments) in kinds.items():
        model = noting(batches := [])
        with warnings.catch_warnings(), noting_takeovers(batches) as taken_over:
            warnings.filterwarnings("error", "heteps")
            model.fit(data, **({"epochs": 2} | arguments))
        seen[name] = {
            "batches": batches,
            "taken over": taken_over,
            "iterations": int(model.optimizer.iterations.numpy()),
        }
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        noting([]).fit(examples.shuffle(EXAMPLES, seed=strategy.rank).batch(64), epochs=2)
    seen["warned"] = [str(each.message) for each in warned if "heteps" in str(each.message)]


def sync():
    sync, seen["sync"] = heteps.Strategy(mode="sync"), {}
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(96)
    for name, data, optimizer in [
        ("arrays", (X, Y, 96), lambda: optimizers.Adam(epsilon=1e-4)),
        ("dataset", (dataset,), lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.05, 22), momentum=0.9)),
    ]:
        ours, plain = classifier(optimizer, sync), classifier(optimizer, None)
        losses = [model.fit(*data, epochs=2, shuffle=False, verbose=0).history["loss"] for model in (ours, plain)]
        distance = max(np.abs(a - b).max() for a, b in zip(ours.get_weights(), plain.get_weights(), strict=True))
        seen["sync"][name] = {"distance": float(distance), "losses": losses}
    noting(batches := [], sync).fit(NUMBERS[:961], Y[:961], batch_size=96)
    seen["sync sizes"] = list(map(len, batches))


def one_worker_copies():
    """Worker 1 takes the path of a worker on a GPU, while the others' variables live in their buffers."""

    def alias(binding, index, usual=TensorFlowBinding._alias):
        aliased.append(strategy.rank != 1 and usual(binding, index))
        return aliased[-1]

    aliased, optimizer = [], lambda: optimizers.SGD(0.05, momentum=0.9)
    ours, plain = classifier(optimizer, heteps.Strategy(mode="sync")), classifier(optimizer, None)
    with mock.patch.object(TensorFlowBinding, "_alias", alias):
        for model in (ours, plain):
            model.fit(X, Y, 96, shuffle=False, verbose=0)
    distance = max(np.abs(a - b).max() for a, b in zip(ours.get_weights(), plain.get_weights(), strict=True))
    seen["copying"] = {"distance": float(distance), "aliased": aliased}


def bounded():
    bounded = heteps.Strategy(mode="bounded", max_staleness=1.5)
    model, staleness = noting(batches := [], bounded, pause=0.03 if strategy.rank == 2 else 0.01), []
    meter = bounded._connection.session.meter
    watch = callbacks.LambdaCallback(on_train_batch_end=lambda *_: staleness.append(meter.reading()["staleness"]))
    with noting_takeovers(batches) as taken_over:
        model.fit(NUMBERS, Y, batch_size=32, epochs=2, callbacks=[watch])
    seen["bounded"] = {"batches": batches, "taken over": taken_over, "staleness": round(np.diff(staleness).max(), 6)}


def settings():
    def limited():
        return [layers.Dense(8, kernel_constraint="non_neg"), layers.Dense(8, trainable=False)]

    cases = {name: (lambda name=name: name, {}) for name in ("rmsprop", "adamax", "nadam", "lion")} | {
        "adagrad": (lambda: optimizers.Adagrad(0.05), {}),
        "ftrl": (lambda: optimizers.Ftrl(0.1), {}),
        "accumulation": (lambda: optimizers.AdamW(gradient_accumulation_steps=2, clipnorm=1.0), {}),
        "ema": (lambda: optimizers.Adam(use_ema=True, ema_momentum=0.5, amsgrad=True), {}),
        "loss scaling": (lambda: optimizers.LossScaleOptimizer(optimizers.Adam()), {}),
        "constraint": (lambda: "adam", {"middle": limited}),
        "jit_compile": (lambda: "adam", {"jit_compile": True, "steps_per_execution": 4}),
        "run_eagerly": (lambda: "adam", {"run_eagerly": True}),
    }
    seen["settings"] = {}
    for name, (optimizer, compiled) in cases.items():
        model = classifier(optimizer, **compiled)
        history = model.fit(X, Y, batch_size=32, epochs=4).history
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        state = [variable for variable in inner.variables if "gradient_accumulator" not in variable.name]
        seen["settings"][name] = {
            "history": history,
            "state": digest([*model.weights, *state]),
            "accuracy": float(np.mean((model(X).numpy()[:, 0] > 0.5) == Y)),
            "iterations": int(model.optimizer.iterations.numpy()),
            "least": float(model.layers[1].kernel.numpy().min()),
        }


def writers():
    class Count(callbacks.ModelCheckpoint):
        def _save_model(self, epoch, batch, logs):
            seen["saves"].append([epoch, batch, strategy.is_chief])
            super()._save_model(epoch, batch, logs)

    seen["saves"] = []
    model = classifier(lambda: "adam")
    given = [
        Count(folder / "{epoch}.keras"),
        callbacks.TensorBoard(folder / "board", write_graph=False),
        callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch == 1 else 0.01),
        callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen["by_epoch"].append(digest(model.weights))),
    ]
    seen["by_epoch"] = []
    model.fit(X, Y, batch_size=32, epochs=3, callbacks=given)
    if strategy.is_chief:
        model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    model.optimizer.learning_rate = 0.0
    model.fit(X, Y, batch_size=32)
    seen["second fit"] = digest(model.weights), int(model.optimizer.iterations.numpy())


def chief_decides():
    """The rate and the statistics of Normalization, where workers differ."""
    with strategy.scope():
        normalization = layers.Normalization()
        normalization.adapt(X + strategy.rank)
        model = keras.Sequential([keras.Input((20,)), normalization, layers.Dense(3000), layers.Dense(1)])
        model.compile("sgd", "mse")
    tested = callbacks.Callback()
    tested.on_test_end = lambda logs: seen.update(tested=logs)
    given = [tested, *([callbacks.LearningRateScheduler(lambda epoch: 0.0)] if strategy.is_chief else [])]
    history = model.fit(X, Y, batch_size=32, validation_data=(X, Y), callbacks=given).history
    seen["chief decides"] = [history["loss"][0], history["val_loss"][0], model.evaluate(X, Y, verbose=0)]


def mistakes():
    class Largest(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.most = self.add_variable((), "zeros")

        def update_state(self, truth, predicted, sample_weight=None):
            self.most.assign(tf.maximum(self.most, tf.reduce_max(truth)))

        def result(self):
            return self.most

    with strategy.scope():
        model = keras.Sequential([layers.Dense(1)])
        model.compile("sgd", "mse", metrics=[Largest()])
    try:
        model.fit(X, Y)
    except heteps.HetepsError as error:
        seen["metric"] = str(error)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        classifier(lambda: "sgd", None).fit(X[:32], Y[:32], verbose=0)
    seen["outside"] = [str(each.message) for each in warned if "outside the strategy's scope" in str(each.message)]


chief_decides()
mistakes()
data_of_every_kind()
sync()
one_worker_copies()
bounded()
settings()
writers()
(folder / f"{strategy.rank}.json").write_text(json.dumps(seen))
