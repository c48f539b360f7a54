"""The values that a script shares come back as they were, or are refused."""

import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heteps import HetepsError
from heteps.protocol.values import MOST_VALUE_BYTES, decode, encode

HASHABLE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
PLAIN = st.recursive(
    HASHABLE,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(HASHABLE | st.tuples(HASHABLE), inner),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PLAIN)
def test_plain_data_keeps_its_types_and_order(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [{1, "a"}, frozenset([(1, 2)]), ["list", "dict"], "caf\udce9.png", -(1 << 200), np.float32(0.1), np.str_("é")],
    ids=lambda value: type(value).__name__,  # a set is printed in another order in each process
)
def test_a_less_usual_value_is_equal_and_of_its_type(value):
    found = decode(encode(value))
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12).reshape(3, 4).T,
        np.arange(4, dtype=">f2"),
        np.zeros((0, 3), bool),
        np.array(2.5),
        np.array(["a", "größer"]),
        np.array([[b"a", None], ["b", 3]], object),
        np.array(["2020-01-02"], "datetime64[D]"),
    ],
    ids=lambda array: str(array.dtype),
)
def test_an_array_keeps_its_shape_and_dtype_and_is_writable(array):
    found = decode(encode({"x": [array]}))["x"][0]
    np.testing.assert_array_equal(found, array, strict=True)
    assert found.flags.writeable


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [pathlib.PurePosixPath("x")]}, "A PurePosixPath cannot be shared"),
        (np.array([print], object), "cannot be shared, since heteps pickles nothing"),
        (np.zeros(2, "i4,f4"), "cannot be shared"),
        (np.ma.masked_equal([1, 2], 2), "cannot be shared"),
        (looped(), "contains itself"),
        (np.broadcast_to(0.0, 1 << 40), "at most 64"),
        (bytes(MOST_VALUE_BYTES), "at most 64"),
    ],
    ids=range(7),
)
def test_anything_else_is_refused(value, message):
    with pytest.raises(HetepsError, match=message):
        encode(value)
