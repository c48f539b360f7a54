"""The choice of correction, a fleet's warm-up, and what the clock makes of a very stale push."""

import numpy as np
import pytest

from heteps.errors import HetepsError
from heteps.optimizers import named
from heteps.optimizers.sgd import SGD
from heteps.optimizers.staleness import Clock, known_correction
from heteps.servers.shard.shard import Shard
from tests.support.shards import pull, push, spec


@pytest.mark.parametrize(("correction", "steps"), [("none", [2, 0.5, 1, 4]), ("divide", [2, 0.5 / 2, 1, 4 / 3.5])])
def test_the_simple_corrections_take_plain_weighted_steps(correction, steps):
    shard, start, expected = Shard(spec((SGD(), 1), lag=3, correction=correction)), 0, 0
    for examples, pulled_at, step in zip([128, 32, 64, 256], [0, 0, 128, 0], steps, strict=True):
        sent = push([8], start=start, examples=examples, pulled_at=pulled_at, rate=0.125)
        start, expected = shard.push(sent).clock, expected - step
        assert sent.into[0].view(np.float32) == pull(shard, 1) == np.float32(expected)


@pytest.mark.parametrize(
    ("name", "mode", "words"),
    [("divided", "async", "Did you mean 'divide'"), (None, "bounded", "'None'"), ("none", "sync", "has none")],
)
def test_a_bad_correction_is_refused(name, mode, words):
    with pytest.raises(HetepsError, match=words):
        known_correction(name, mode)


@pytest.mark.parametrize(
    ("lag", "staleness", "refused"), [(0, 50, False), (2, 1000, True), (63, 250, False), (63, 1000, True)]
)
def test_too_stale_is_far_beyond_the_lag(lag, staleness, refused):
    assert Clock(64, lag, examples=64 * 2000).too_stale(64 * (2000 - staleness)) == refused


def test_a_push_that_is_too_stale_counts_as_a_small_batch_and_hardly_moves_the_lag():
    clock = Clock(64, lag=3, examples=64 * 1000)
    step = clock.advance(64, pulled_at=0, rate=1)
    assert (step.staleness, step.size, clock.examples) == (1000, 16 / 1000, 64 * 1001)
    assert clock.lag < 3.5


def test_the_lag_outlasts_the_fresh_pushes_that_begin_an_epoch():
    clock = Clock(64, lag=255)
    assert min(clock.advance(64, pulled_at=0, rate=1).lag for _ in range(256)) > 0.75 * 255


def strides(clock, staleness, pushes, adaptive=False):
    """The part of one machine's step that each of so many pushes takes, under a momentum of 0.9."""
    steps = (clock.advance(1, max(clock.examples - staleness, 0), 0.1) for _ in range(pushes))
    return [step._replace(adaptive=adaptive).coefficients(0.9).stride for step in steps]


@pytest.mark.parametrize(("lag", "adaptive", "full_after"), [(2, False, 440), (7, True, 1360), (15, False, 7200)])
def test_a_fleet_warms_up_from_the_step_of_a_sync_round_to_one_machines(lag, adaptive, full_after):
    found = strides(Clock(1, lag, examples=lag), lag, 8000, adaptive)
    assert found == sorted(found)
    assert 1 / (1 + lag) <= found[0] < 2 / (1 + lag)
    assert found.index(1) == pytest.approx(full_after, abs=10)


def test_a_fleet_that_grows_warms_up_again():
    clock = Clock(1, lag=0)
    assert set(strides(clock, 0, 10_000)) == {1}
    found = strides(clock, 15, 8000)
    assert max(found[200:400]) < 0.15 and found[-1] == 1


def test_a_dip_of_the_lag_costs_no_warm_up():
    clock = Clock(1, lag=15)
    strides(clock, 15, 20_000)
    for _ in range(16):  # the fresh pushes that begin an epoch
        strides(clock, 0, 1)
    assert clock.lag < 12 and set(strides(clock, 15, 500)) == {1}


def test_the_look_ahead_does_not_follow_one_pushs_staleness():
    steps = [Clock(1, lag=7, examples=100, grown=50).advance(1, 100 - staleness, 0.1) for staleness in (0, 14)]
    fresh, stale = (step.coefficients(0.9).along for step in steps)
    assert fresh == pytest.approx(stale, rel=0.1)


@pytest.mark.parametrize("name", ["adam", "nadam", "adamax"])
def test_a_rare_gradient_moves_its_weight_no_faster_as_its_mean_square_fades(name):
    made = spec((named(name, {"beta_2": 0.95}), 1), lag=15, iterations=10_000)
    made.clocks[0].grown = 1000
    shard, path = Shard(made), []
    for start in range(0, 64 * 600, 64):
        shard.push(push([float(not start)], start=start, pulled_at=max(start - 15 * 64, 0), rate=0.01))
        path.append(pull(shard, 1)[0])
    speeds = -np.diff(path)
    assert 0 < speeds[-1] < speeds[50]
