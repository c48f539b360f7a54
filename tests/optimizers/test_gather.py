"""`Gather`, which reads arrays through their C fields, against NumPy's own assignment."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from heteps.optimizers.kernels.gather import Gather


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(array.shape)
    moved[...] = array
    return moved


FORMS = [
    lambda array: array,
    lambda array: array.T.copy().T,
    lambda array: np.stack([array, -array], -1)[..., 0],
    lambda array: np.broadcast_to(array, array.shape),
    lambda array: pickle.loads(pickle.dumps(array)),  # whose dtype is another object
    lambda array: array[()],  # a scalar, if it has no dimensions
    np.ma.masked_array,
    unaligned,
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(array_shapes(min_dims=0, min_side=0), st.sampled_from(FORMS)), max_size=5), st.randoms())
def test_any_form_of_array_lands_in_its_place_and_nowhere_else(kinds, random):
    places = random.sample(range(1, 2000, 400), len(kinds))
    values = np.random.default_rng(0)
    arrays = [np.array(values.standard_normal(shape), np.float32) for shape, _ in kinds]
    target, expected = np.full((2, 2200), 7, np.float32)
    for array, at in zip(arrays, places, strict=True):
        expected[at : at + array.size] = array.ravel()
    gather = Gather([array.shape for array in arrays], places, target.view(np.uint32))
    assert gather([form(array) for array, (_, form) in zip(arrays, kinds, strict=True)])
    np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize(
    "wrong",
    [
        *(np.ones(shape, np.float32) for shape in [(3, 2), (6,), (2, 3, 1), (2, 2), ()]),
        *(np.ones((2, 3), kind) for kind in (np.float64, np.int32, np.float16, ">f4", object)),
        *(None, "text", b"", [[1.0] * 3] * 2, object()),
    ],
    ids=range(15),
)
def test_anything_else_is_refused_and_nothing_is_copied(wrong):
    gather = Gather([(4,), (2, 3)], [0, 4], target := np.zeros(10, np.uint32))
    with pytest.raises(ValueError):
        gather([np.ones(4, np.float32), wrong])
    assert not target.any()


def test_too_few_arrays_and_places_outside_the_target_are_refused():
    with pytest.raises(ValueError):
        Gather([(4,), (4,)], [0, 4], np.zeros(8, np.uint32))([np.ones(4, np.float32)])
    with pytest.raises(ValueError):
        Gather([(4,)], [5], np.zeros(8, np.uint32))
