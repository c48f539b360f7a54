"""Which differences between two workers stop a job, which draw a warning, and which are harmless.

Each case makes the arguments of `fit` from a generator of random numbers, of which each worker has its own.
"""

import threading
from types import SimpleNamespace

import keras
import msgspec
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.fingerprint import sampling
from heteps.workers.keras.fingerprint.comparison import Fingerprint, differences
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.tensorflow.backend import Files, TensorFlowBackend

N = 640
X = np.random.RandomState(0).normal(size=(N, 12)).astype("float32")
Y = np.random.RandomState(1).randint(0, 10, N)
WORDS = np.array([f"word{number}" for number in range(N)])


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(sampling, "SECONDS", 300)


def fingerprint(arguments, held=(), workers=2):
    session = SimpleNamespace(position=SimpleNamespace(rank=0, world_size=workers))
    worker = SimpleNamespace(session=session, place=0)
    pipeline = InputPipeline(TensorFlowBackend(None), SimpleNamespace(worker=worker), arguments)
    model = keras.Layer()
    model.held = list(held)
    return (encoded := pipeline.fingerprint(model)) and msgspec.msgpack.decode(encoded, type=Fingerprint)


def verdict(make, make_layers=lambda own: ()):
    owns = map(np.random.default_rng, (1, 2))
    found = differences(*(fingerprint(FitArguments(**make(own)), make_layers(own)) for own in owns))
    return [f"{'stop' if each.wrong else 'warn'}: {each.what}" for each in found]


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, change=lambda x, y: (x, y)):
        super().__init__()
        self.x, self.y, self.change = x, y, change

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, index):
        return self.change(self.x[32 * index :][:32], self.y[32 * index :][:32])


def dataset(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(32)


def generator(x, y, change=lambda x, y: (x, y)):
    yield from Batches(x, y, change)


FORMS = {"arrays": lambda x, y: (x, y), "PyDataset": Batches, "Dataset": dataset, "generator": generator}


def given(form, training, validation=None):
    data = FORMS[form](*training)
    arguments = dict(zip("xy", data, strict=True)) if form == "arrays" else {"x": data}
    return arguments | {"validation_data": validation and FORMS[form](*validation)}


def rows(chosen):
    return X[chosen], Y[chosen]


def split(own):
    order = own.permutation(N)
    return rows(order[:512]), rows(order[512:])


def rounded(own):
    return np.nextafter(X, X * own.choice([0, 2], X.shape).astype("float32")), Y


def changed_at_the_end(own):
    return np.concatenate([X[:-40], own.normal(size=(40, 12))]), Y


VALIDATION = "stop: the validation data differ in their inputs, labels"
TRAINING = "warn: the training examples differ in their inputs, labels"
LABELS = "stop: the labels of the same {} inputs differ"
CASES = {
    "the same data": (lambda own: ((X, Y), (X, Y)), []),
    "an unseeded split": (split, [VALIDATION, TRAINING]),
    "labels numbered from a set": (
        lambda own: ((X, own.permutation(10)[Y]), (X, own.permutation(10)[Y])),
        [LABELS.format("training"), LABELS.format("validation")],
    ),
    "sampled examples": (lambda own: (rows(own.integers(0, N, N)), (X, Y)), [TRAINING]),
    "training in another order": (
        lambda own: (rows(own.permutation(N)), (X, Y)),
        ["warn: the training examples differ in their order"],
    ),
    "validation in another order": (lambda own: ((X, Y), rows(own.permutation(N))), []),
    "floats that differ in the last bit": (lambda own: (rounded(own), rounded(own)), []),
    "other examples at the end": (
        lambda own: (changed_at_the_end(own), None),
        ["warn: the training examples differ in their inputs"],
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_data_in_every_form(name, form):
    make, expected = CASES[name]
    if name == "other examples at the end" and form in ("Dataset", "generator"):
        expected = []  # one pass cannot tell them from augmentation, since their labels agree
    assert verdict(lambda own: given(form, *make(own))) == expected


def noisy(own):
    return lambda x, y: (x + own.normal(size=x.shape), y)


def with_noise(x, y):
    return x + tf.random.stateless_normal(tf.shape(x), tf.numpy_function(np.random.randint, [0, 999, 2], tf.int64)), y


AUGMENTED = {
    "PyDataset": lambda own: Batches(X, Y, noisy(own)),
    "PyDataset with no labels": lambda own: Batches(X, Y, lambda x, y: (x + own.normal(size=x.shape), x)),
    "PyDataset with noisy labels": lambda own: Batches(X, Y, lambda x, y: (x, y + own.normal(size=y.shape))),
    "generator": lambda own: generator(X, Y, noisy(own)),
    "Dataset": lambda own: dataset(X, Y).map(with_noise),
}


@pytest.mark.parametrize("name", AUGMENTED)
def test_augmentation_alone_is_no_difference(name):
    assert verdict(lambda own: {"x": AUGMENTED[name](own), "validation_data": AUGMENTED[name](own)}) == []


@pytest.mark.parametrize("make", [Batches, generator])
def test_renumbered_labels_are_found_behind_augmentation(make):
    assert verdict(lambda own: {"x": make(X, own.permutation(10)[Y], noisy(own))}) == [LABELS.format("training")]


def test_batches_that_are_drawn_at_random_stop_nothing():
    def drawn(own):
        return Batches(X, Y, lambda x, y: rows(own.integers(0, N, 32)))

    assert [each[:4] for each in verdict(lambda own: {"x": drawn(own), "validation_data": drawn(own)})] == ["warn"] * 2


def test_the_array_that_differs_is_named():
    def make(own):
        return {"x": X, "y": Y, "validation_data": ({"age": X, "word": own.choice(WORDS, N)}, Y)}

    assert verdict(make) == ["stop: the validation data differ in their inputs['word']"]


def test_one_label_among_many_is_found():
    def make(own):
        labels = np.zeros(50_000, int)
        labels[own.integers(len(labels))] = own.integers(1, 1000)
        return {"x": np.arange(len(labels)), "y": labels}

    assert verdict(make) == [LABELS.format("training")]


def test_a_split_of_data_too_large_to_read_whole():
    def make(own):
        order = own.permutation(4_400_000)
        return {"x": order[::2], "y": order[::2] % 10, "validation_data": (order[1::2], order[1::2] % 10)}

    assert verdict(make) == [VALIDATION, TRAINING]


def test_a_large_file_is_compared_with_the_same_data_in_memory(tmp_path):
    wide = np.lib.format.open_memmap(tmp_path / "wide.npy", "w+", "float32", (200, 100_000))
    wide[:, ::50] = np.arange(200)[:, None]

    def training(x):
        return fingerprint(FitArguments(x, Y[:200]))

    assert differences(training(wide), training(np.array(wide))) == []
    (found,) = differences(training(wide), training(np.array(wide[::-1])))
    assert found.what == "the training examples differ in their inputs"


def test_files_are_compared_by_name():
    def files(names):
        return lambda own: {"x": Files(names(own), lambda path: dataset(X, Y).unbatch())}

    assert verdict(files(lambda own: [f"/disk{own.integers(99)}/{name}" for name in "ab"])) == []
    assert verdict(files(lambda own: ["a", str(own.integers(99))])) == [
        "warn: the training examples differ in their files"
    ]


def adapted(layer, data):
    layer.adapt(data)
    return layer


TABLES = {
    "StringLookup": lambda own: layers.StringLookup(vocabulary=own.permutation(WORDS), name="it"),
    "inverted": lambda own: layers.StringLookup(vocabulary=own.permutation(WORDS), invert=True, name="it"),
    "IntegerLookup": lambda own: layers.IntegerLookup(vocabulary=own.permutation(N), name="it"),
    "TextVectorization": lambda own: adapted(layers.TextVectorization(name="it"), own.choice(WORDS, 99)),
    "Discretization": lambda own: adapted(layers.Discretization(num_bins=4, name="it"), own.normal(size=99)),
    "idf weights": lambda own: layers.StringLookup(
        vocabulary=WORDS, idf_weights=own.random(N), output_mode="tf_idf", name="it"
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_lookup_tables(name):
    def arrays(own):
        return {"x": X, "y": Y}

    assert verdict(arrays, lambda own: [TABLES[name](np.random.default_rng(0)), layers.StringLookup()]) == []
    (found,) = verdict(arrays, lambda own: [TABLES[name](own)])
    assert found.startswith("stop: the layer 'it' differs in its ")


def test_a_generator_loses_no_batch():
    arguments = FitArguments(X, Y, validation_data=generator(X, Y))
    assert fingerprint(arguments).validation.whole
    np.testing.assert_array_equal(np.concatenate([y for _, y in arguments.validation_data]), Y)


def test_it_does_not_wait_for_slow_data(monkeypatch):
    def blocked(x, y):
        assert loaded.acquire(timeout=300)
        return x, y

    monkeypatch.setattr(sampling, "SECONDS", 0.05)
    loaded = threading.Semaphore(1)  # `fit` needs one batch to trace its step on
    found = fingerprint(FitArguments(Batches(X, Y, blocked), validation_data=Batches(X, Y, blocked)))
    loaded.release(2)
    assert (found.training, found.validation) == (None, None)


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("HETEPS_CHECK_DATA", "0")
    assert fingerprint(FitArguments(X, Y)) == b""


def test_a_lone_worker_loads_nothing_for_it():
    loads = []
    data = Batches(X, Y, lambda x, y: loads.append(1) or (x, y))
    fingerprint(FitArguments(data, validation_data=data), workers=1)
    assert len(loads) == 1
