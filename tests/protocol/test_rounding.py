"""The rounding of changes and replies, against the same arithmetic in NumPy."""

import numpy as np
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_array_equal

from heteps.protocol.rounding import fingerprint, pack_difference, packed_size, replace_base, unpack

BITS = (2, 4, 8, 16, 32)


def raw(values):
    return values.view(np.uint8)


def assert_means_of_two_classes(found, wanted):
    larger = np.abs(found) > np.abs(found).min()
    assert_array_equal(np.signbit(found), wanted < 0)
    assert np.abs(wanted[~larger]).max() < np.abs(wanted[larger]).min()
    for chosen in (larger, ~larger):
        np.testing.assert_allclose(np.abs(found[chosen]), np.abs(wanted[chosen]).mean(), rtol=1 / 127)


@given(
    strategies.integers(1, 70), strategies.sampled_from(BITS), strategies.integers(-20, 20), strategies.integers(0, 99)
)
def test_both_ends_add_the_same_difference_which_is_the_nearest_that_the_bits_allow(sixteens, bits, exponent, seed):
    values, base = (np.random.default_rng(seed).normal(size=(2, 16 * sixteens)) * 10.0**exponent).astype(np.float32)
    ours, theirs, shared = base.copy(), base.copy(), values.copy()
    pack_difference(raw(shared), raw(ours), raw(shared), bits)
    raw(shared)[packed_size(values.nbytes, bits) :] = 0xFF  # so that nothing beyond the packed bytes is used
    unpack(raw(shared), raw(shared), raw(theirs), bits)
    assert_array_equal(ours, theirs)
    assert_array_equal(ours, base + shared)
    for start in range(0, values.size, 256):
        wanted = (values - base)[start : start + 256]
        if bits == 2:
            assert_means_of_two_classes(shared[start : start + 256], wanted)
            continue
        unit = np.abs(wanted).max() * {4: 1 / 7, 8: 1 / 127, 16: 1 / 128, 32: 0}[bits]
        assert np.abs(shared[start : start + 256] - wanted).max() <= 0.501 * unit


def test_packed_sizes():
    assert [packed_size(4 * 1024, bits) for bits in BITS] == [256 + 16, 512 + 16, 1024 + 16, 2048, 4096]
    assert [packed_size(0, bits) for bits in BITS] == [0] * 5


@pytest.mark.parametrize("bits", [4, 8])
def test_what_is_rounded_away_arrives_later(bits):
    values = np.full(256, 1e-4, np.float32)
    values[0], base, packed = 1, np.zeros_like(values), np.zeros(packed_size(values.nbytes, bits), np.uint8)
    pack_difference(raw(values), raw(base), packed, bits)
    assert not base[1:].any()
    pack_difference(raw(values), raw(base), packed, bits)
    np.testing.assert_allclose(base, values, rtol=1e-5)


@pytest.mark.parametrize("tails", [1, 5])
def test_with_two_bits_the_base_closes_in_on_any_values(tails):
    values = np.random.default_rng(0).normal(size=256).astype(np.float32) ** tails
    base, packed, errors = np.zeros_like(values), np.zeros(packed_size(values.nbytes, 2), np.uint8), []
    for _ in range(20):
        errors.append(np.linalg.norm(values - base))
        pack_difference(raw(values), raw(base), packed, 2)
    assert errors[:10] == sorted(errors[:10], reverse=True) and errors[-1] < 1e-5 * errors[0]


@pytest.mark.parametrize("bits", BITS)
def test_a_weight_that_has_not_moved_stays_where_it_is(bits):
    values, base = np.zeros((2, 512), np.float32)
    packed, random = np.zeros(packed_size(values.nbytes, bits), np.uint8), np.random.default_rng(0)
    for _ in range(50):
        values[::2] += random.normal(size=256)
        pack_difference(raw(values), raw(base), packed, bits)
        assert not base[1::2].any()
    assert np.std(values - base) < 0.5


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("value", [0.0, 1e-42, 2.0**127])
def test_extreme_blocks_stay_finite(value, bits):
    values, base = np.full(16, value, np.float32), np.zeros(16, np.float32)
    pack_difference(raw(values.copy()), raw(base), np.zeros(64, np.uint8), bits)
    np.testing.assert_allclose(base, values, rtol=1e-6, atol=1e-30)


def test_an_exact_reply_replaces_the_base():
    values, base = np.arange(16, dtype=np.float32), np.ones(16, np.float32)
    before = fingerprint([raw(base)])
    replace_base(raw(values), raw(base))
    assert_array_equal([base, values], [np.arange(16), np.arange(16) - 1])
    assert fingerprint([raw(base)]) != before
