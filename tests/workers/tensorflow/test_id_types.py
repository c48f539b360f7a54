"""Ids that a float would round, or a narrow integer would wrap, are refused. All others get their own rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import heteps
from heteps.errors import HetepsError
from heteps.workers.tensorflow.embedding.lookups import own_errors

LARGE = 20_000_000
BIG_IDS = 19_000_000 + np.arange(8)
FLOATS = ["bfloat16", "float16", "float32", "float64"]


@pytest.fixture
def strategy(in_mode):
    return in_mode()


def largest_exact(dtype):
    """The last whole number before the first that the type rounds."""
    return next(2**n for n in range(60) if int(tf.cast(tf.cast(np.int64(2**n + 1), dtype), tf.int64)) != 2**n + 1)


def model_of(size, dtype="float32", before=lambda ids: ids, shape=()):
    ids = keras.Input(shape, dtype=dtype)
    return keras.Model(ids, heteps.Embedding(size, 2, name="items")(before(ids)))


def as_integers(ids):
    """A cast that a Functional model does not show: the layer declares float32."""
    return layers.Lambda(lambda x: tf.cast(x, tf.int64), dtype="float32")(ids)


def in_graph(model, x):
    with own_errors():
        return tf.function(model, autograph=False)(tf.constant(x)).numpy()


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_is_taken_for_just_those_tables_whose_ids_it_holds(dtype):
    last = largest_exact(dtype)
    ids = np.arange(last - 7, last + 1)
    model = model_of(last + 1, dtype)
    np.testing.assert_array_equal(in_graph(model, ids), model.get_layer("items")(ids))
    message = rf"table 'items' has ids up to {last + 1:,}, but gets them through {dtype}.*dtype=\"int64\""
    with pytest.raises(HetepsError, match=message):
        model_of(last + 2, dtype)
    with pytest.raises(HetepsError, match=message):
        heteps.Embedding(last + 2, 2, name="items")(tf.zeros(1, dtype))


def test_a_cast_back_to_integers_is_refused_as_the_model_is_built():
    with pytest.raises(HetepsError, match="through float32"):
        model_of(LARGE, before=lambda x: layers.Flatten()(ops.cast(x[:, :1], "int64")), shape=(3,))


def test_autocast_is_refused_unless_the_ids_are_integers():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.table = heteps.Embedding(1000, 2, name="items")

        def call(self, ids):
            return self.table(ids)

    model, ids = Subclassed(), np.arange(990, 1000)
    np.testing.assert_array_equal(model(ids), model.table(ids))
    with pytest.raises(HetepsError, match=r"'items'.*through bfloat16.*mixed precision"):
        model(ids.astype("float32"))
    with pytest.raises(HetepsError, match="through float16"):
        model_of(3000, before=layers.Flatten(dtype="mixed_float16"), shape=(1,))(ids[:, None])


def test_a_table_behind_a_float_input_works_under_mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = keras.Sequential([keras.Input(()), table := heteps.Embedding(5000, 2)])
    finally:
        keras.config.set_dtype_policy("float32")
    ids = np.arange(4990, 5000)
    np.testing.assert_array_equal(in_graph(model, ids), table(ids))
    np.testing.assert_array_equal(in_graph(model, ids.astype("float32")), table(ids))


# The type that harms the ids, a model, ids that it harms, and ids that it does not.
SMALL, HUGE = np.arange(8), 2**32 + np.arange(8)
PATHS = {
    "a hidden cast": ("float32", lambda: model_of(LARGE, before=as_integers), BIG_IDS, SMALL),
    "no input_dim": ("float32", lambda: model_of(None, before=lambda x: ops.cast(x, "int64")), -BIG_IDS, SMALL),
    "float data": ("float32", lambda: model_of(LARGE, "int64"), BIG_IDS.astype("float32"), BIG_IDS),
    "a wider float": ("float32", lambda: model_of(LARGE, "float64"), BIG_IDS.astype("float32"), BIG_IDS),
    "float64 data": ("float64", lambda: model_of(None, "int64"), 2.0**60 + SMALL, 2.0**50 + SMALL),
    "float16 data": ("float16", lambda: model_of(5000), np.float16(4000 + SMALL), np.float16(2000 + SMALL)),
    "an offset": ("float32", lambda: model_of(None, before=lambda x: as_integers(x) + 2**30), BIG_IDS, SMALL),
    "a remainder": ("float32", lambda: model_of(100, before=lambda x: x % 100), BIG_IDS, SMALL),
    "hashing": ("float32", lambda: model_of(10**6, before=layers.Hashing(10**6)), BIG_IDS, SMALL),
    "a vocabulary": (
        "float32",
        lambda: model_of(17, before=layers.IntegerLookup(vocabulary=[*SMALL, *BIG_IDS])),
        BIG_IDS,
        SMALL,
    ),
    "int32": ("int32", lambda: model_of(None, "int32"), HUGE, 2**31 - 1 - SMALL),
    "int32 and input_dim": ("int32", lambda: model_of(2**33, "int32"), HUGE, SMALL),
    "uint8": ("uint8", lambda: model_of(300, "uint8"), 250 + SMALL, 248 + SMALL),
    "int16 from floats": ("int16", lambda: model_of(None, "int16"), np.float32(2**15 + SMALL), np.float32(SMALL)),
}


@pytest.mark.parametrize("path", PATHS)
def test_values_are_checked_along_their_path(path):
    dtype, build, harmed, safe = PATHS[path]
    model = build()
    assert len(np.unique(in_graph(model, safe), axis=0)) == len(safe)
    with pytest.raises(HetepsError, match=rf"table 'items' pass through {dtype},.*dtype=\"int64\""):
        in_graph(model, harmed)


@pytest.mark.parametrize(
    ("dtype", "before", "expected"),
    [
        ("float32", lambda x: as_integers(x)[:, 0], 3),
        ("float32", lambda x: as_integers(x)[:, 1] // 2**30 % 24, 4),
        ("float32", lambda x: as_integers(x[:, 1] * 2.0**-30), 4),
        ("float32", lambda x: ops.minimum(as_integers(x)[:, 1], 9), 9),
        ("float32", lambda x: layers.Discretization([0.0, 1e9])(x[:, 1]), 2),
        ("int64", lambda x: ops.cast(x[:, 1] + 5, "int32") % 7, 5),
    ],
    ids=["another column", "hour of a timestamp", "scaled", "clipped", "binned", "a hash that wraps"],
)
def test_large_values_that_are_no_ids_are_left_alone(dtype, before, expected):
    model = model_of(None, dtype, before, shape=(2,))
    np.testing.assert_array_equal(in_graph(model, [[3, 2**32]]), model.get_layer("items")(np.array([expected])))


@pytest.mark.long
def test_every_way_to_run_a_model_refuses_float64_data(strategy):
    """Keras casts it to float32 before the model sees it. The table that comes first has nothing to check."""
    with strategy.scope():
        ids = keras.Input((), dtype="int64")
        table = heteps.Embedding(LARGE, 1, "zeros", name="items")
        model = keras.Model(ids, heteps.Embedding(1, 1, "zeros", trainable=False)(ids // LARGE) + table(ids))
        model.compile(keras.optimizers.SGD(8.0), lambda y, p: -p[:, 0])
    floats, y = BIG_IDS.astype("float64"), np.zeros(8)
    for run in (model.fit, model.evaluate, lambda x, y, **given: model.predict(x, **given)):
        with pytest.raises(HetepsError, match="'items' pass through float32"):
            run(floats, y, verbose=0)
    step = tf.function(lambda x: strategy.run(model, (x,)))
    with pytest.raises(tf.errors.OpError, match="'items' pass through float32"):
        step(tf.constant(floats, tf.float32))
    model.fit(BIG_IDS, y, verbose=0)
    assert table(BIG_IDS).numpy().ravel().tolist() == [1.0] * 8


def test_a_saved_model_with_float_ids_opens_but_does_not_run():
    model = model_of(LARGE, "int64")
    config = model.get_config()
    config["layers"][0]["config"]["dtype"] = "float32"
    loaded = keras.Model.from_config(config)
    assert loaded.get_layer("items")(BIG_IDS).shape == (8, 2)
    with pytest.raises(HetepsError, match="through float32"):
        loaded(BIG_IDS)
