"""An epoch's order is a good shuffle of any length, and costs nothing in proportion to that."""

import tracemalloc

import numpy as np
import pytest

import heteps
from heteps.workers.order import MOST_LISTED, Permutation

LONG = MOST_LISTED + 12_345


@pytest.mark.parametrize("examples", [MOST_LISTED + 1, 1025**2, 1025**2 + 1, LONG])
def test_a_long_order_has_each_example_once(examples):
    assert np.array_equal(np.sort(Permutation(examples, 3)[:]), np.arange(examples))


def test_it_is_the_same_however_it_is_read():
    whole, order, chance = Permutation(LONG, 5)[:], Permutation(LONG, 5), np.random.default_rng(0)
    starts = [*range(0, 9000, 300), *chance.integers(LONG, size=50), LONG - 7, LONG]
    for start in starts:
        assert np.array_equal(order[start : start + 300], whole[start : start + 300])
    assert order.at(LONG - 1) == whole[-1]


@pytest.mark.parametrize(("examples", "listed"), [(1, False), (MOST_LISTED, False), (LONG, True)])
def test_a_short_or_listed_order_is_numpys(examples, listed):
    assert np.array_equal(Permutation(examples, 9, listed=listed)[:], np.random.RandomState(9).permutation(examples))


def test_a_long_order_stays_as_checkpoints_have_it():
    assert Permutation(10**9, 1)[0:3].tolist() == [1405589, 524919862, 880012966]


@pytest.mark.parametrize("examples", [LONG, 10**9, 1 << 62])
def test_a_long_order_mixes_sorted_data_as_a_random_one_does(examples):
    """Data that is sorted by class, or whose classes take turns. Each pair of classes is as likely as any other."""
    one, other = (Permutation(examples, seed)[0:200_000] for seed in (0, 1))
    for label in (lambda indices: indices // -(-examples // 16), lambda indices: indices % 16):
        for first, second in ((one[:-1], one[1:]), (one[:-1025], one[1025:]), (one, other)):
            counts = np.bincount(16 * label(first) + label(second), minlength=256)
            chi_square = np.sum((counts - counts.mean()) ** 2) / counts.mean()
            assert 150 < chi_square < 360  # 255 degrees of freedom, with a standard deviation of 23


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_epoch_of_a_billion_examples_takes_no_memory(shuffle):
    with heteps.Client() as client:
        client.declare({"w": np.zeros(4)})
        client.push({"w": np.ones(4)})
        tracemalloc.start()
        try:
            first = next(client.batches(10**9, shuffle=shuffle))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 2 << 20
    assert len(set(first)) == 32 and (first.max() > 10**8) == shuffle
