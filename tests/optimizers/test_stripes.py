import os
import threading

import numpy as np
import pytest

from heteps.optimizers.adam import Adam
from heteps.optimizers.kernels import all_finite, stripes
from heteps.optimizers.kernels.gather import Gather
from heteps.optimizers.staleness import Step

SIZE = 5 * 1024 + 3


@pytest.fixture
def striped(monkeypatch):
    """Small stripes, and three threads to help."""

    def stripe():
        monkeypatch.setattr(stripes, "STRIPE", 1024)
        monkeypatch.setattr(stripes, "count", lambda: 4)
        stripes._helpers.cache_clear()
        assert stripes._helpers(os.getpid()) == 3

    yield stripe
    stripes._helpers.cache_clear()


def test_several_threads_work_at_once_and_an_error_reaches_the_caller(striped):
    striped()
    meeting = threading.Barrier(2)

    def work(start, stop):
        meeting.wait(30)
        return start, stop

    assert stripes.run(4096, work) == [(at, at + 1024) for at in range(0, 4096, 1024)]
    with pytest.raises(ZeroDivisionError):
        stripes.run(SIZE, lambda start, stop: 1 / (start - 2048))


def test_a_push_on_several_cores_has_the_same_bits_as_on_one(striped):
    def applied():
        weights, gradient, reply, *slots = np.random.RandomState(0).rand(5, SIZE).astype(np.float32)
        slots = np.array(slots)
        Adam().apply(Step(0.1, 1.0, 2.0, 1.5), [0.5, 0.5], weights, slots, gradient, reply)
        return np.concatenate([weights, reply, *slots])

    alone = applied()
    striped()
    np.testing.assert_array_equal(applied(), alone)


@pytest.mark.parametrize("at", [0, 1023, 1024, SIZE - 1])
def test_one_nan_is_found_in_any_stripe(striped, at):
    striped()
    values, target = np.arange(SIZE, dtype=np.float32), np.zeros(SIZE, np.uint32)
    gather, parts = Gather([(1500,), (SIZE - 1500,)], [0, 1500], target), np.split(values, [1500])
    assert gather(parts) and (target.view(np.float32) == values).all()
    values[at] = np.nan
    assert not all_finite(values.view(np.uint32)) and not gather(parts)
