"""The rules of local mode, on problems whose answers are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from heteps.optimizers.outer import LAST_GAIN, Average, Outer, local_step
from heteps.optimizers.staleness import Clock


class Server:
    """One shard's weights under a rule, with equal workers that push in turn."""

    def __init__(self, workers, size=1, rule=None, steps=3):
        self.rule, self.workers, self.steps, self.clock = rule or Outer(), workers, steps, Clock(1, 0.0)
        self.weights, self.slots = np.zeros(size, np.float32), np.zeros((len(self.rule.slots), size), np.float32)

    def push(self, change):
        pulled_at = self.clock.examples - (self.workers - 1) * self.steps
        step, reply = local_step(self.clock, self.steps, pulled_at, 1 / self.workers, self.workers), self.weights.copy()
        self.rule.apply(step, [], self.weights, self.slots, np.full_like(reply, change), reply)
        return reply

    def moved_in_a_round(self):
        before = self.weights[0]
        for _ in range(self.workers):
            self.push(1e-3)
        return (self.weights[0] - before) / 1e-3


def test_the_servers_follow_a_lone_worker_exactly():
    server, own = Server(1, size=50), np.zeros(50, np.float32)
    for change in np.random.default_rng(0).normal(size=(100, 50)).astype(np.float32):
        own += change
        assert_array_equal(server.push(change), own)
        assert_array_equal(server.weights, own)


@pytest.mark.parametrize("workers", [2, 8])
def test_a_round_grows_from_less_than_the_average_of_the_changes_to_about_their_sum(workers):
    server = Server(workers)
    assert server.moved_in_a_round() < 1
    for _ in range(2000):
        moved = server.moved_in_a_round()
    assert moved == pytest.approx(1 + LAST_GAIN * (workers - 1), rel=0.02)


def test_a_fleet_that_grows_warms_up_again():
    server = Server(1)
    for _ in range(5000):
        server.push(1e-3)
    server.workers = 8
    assert server.moved_in_a_round() < 1


@pytest.mark.parametrize(("workers", "steps"), [(2, 2), (3, 30), (8, 2), (16, 2), (16, 100)])
def test_workers_that_all_correct_the_same_error_do_not_overshoot_for_good(workers, steps):
    """Adding their changes diverges here from three workers on."""
    left = np.linspace(0.4, 0.99, 12, dtype=np.float32) ** steps  # of the error after a worker's steps, by curvature
    server, noise = Server(workers, left.size, steps=steps), np.random.default_rng(0)
    server.weights[:] = 1
    replies = [server.weights.copy() for _ in range(workers)]
    for turn in range(1500 * workers):
        base = replies[turn % workers]
        replies[turn % workers] = server.push((left - 1) * base + noise.normal(0, 1e-4, left.size))
    assert np.abs(server.weights).max() < 0.01


def test_statistics_are_an_average_of_real_values_by_share():
    server = Server(4, rule=Average())
    server.weights[:] = 1
    assert_allclose([server.push(0.0)[0] for _ in range(3)], [0.75, 0.75**2, 0.75**3])


def variances(workers, momentum, updates, steps, rounds):
    """A moving variance on the server after each push. It starts at 1, and every batch has 0.01."""
    server, found = Server(workers, rule=Average(1 - momentum)), []
    server.weights[:], bases = 1, [1.0] * workers
    for turn in range(rounds * workers):
        base = bases[turn % workers]
        value = 0.01 + (base - 0.01) * momentum ** (updates * steps)
        bases[turn % workers] = server.push(base + server.rule.gain(steps, workers) * (value - base))[0]
        found.append(server.weights[0])
    return np.array(found)


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_a_moving_average_is_renewed_about_as_soon_as_on_one_machine(workers):
    found = variances(workers, 0.99, updates=1, steps=2, rounds=150 // workers)
    assert np.log(found[-1] - 0.01) == pytest.approx(np.log(0.99) * (2 * len(found) + 1), rel=0.15)


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9, 0.99, 1.0])
@pytest.mark.parametrize(("workers", "steps"), [(2, 1), (16, 2), (16, 50)])
def test_a_variance_never_leaves_the_range_of_real_ones(momentum, workers, steps):
    found = variances(workers, momentum, updates=3, steps=steps, rounds=40)
    assert found.min() > 0.0099 and found.max() <= 1
