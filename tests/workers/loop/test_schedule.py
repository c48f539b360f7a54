"""A schedule's count of steps, against that of one machine."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from heteps.workers.loop.schedule import Schedule, Tally


def epoch(takers, workers, calls):
    """`takers` has the worker of each batch, and `calls(n)` how often a worker steps the schedule after its nth."""
    schedules, made, own = [Schedule() for _ in range(workers)], [0] * workers, [0] * workers
    tally = np.zeros(len(Tally._fields))
    for position, worker in enumerate(takers, 1):
        own[worker] += 1
        made[worker] += sum(schedules[worker].call(own[worker], position) for _ in range(calls(own[worker])))
        tally += schedules[worker].take(first=own[worker] == 1)
    return [done + each.end_epoch(Tally(*tally), len(takers)) for done, each in zip(made, schedules, strict=True)]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 5))
def test_every_worker_ends_at_one_machines_count_even_with_no_batch(takers, period):
    if period == 1 or max(map(takers.count, takers)) >= 2 * period:  # or no worker shows the period
        assert epoch(takers, 5, lambda n: n % period == 0) == [len(takers) // period] * 5


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_a_lone_worker_makes_just_the_steps_that_it_is_asked_for(calls):
    assert epoch([0] * len(calls), 2, lambda n: calls[n - 1]) == [sum(calls)] * 2


def test_a_call_goes_on_to_the_jobs_position():
    each, fourth = Schedule(), Schedule()
    assert [each.call(own, job) for own, job in [(1, 500), (2, 503), (3, 502), (4, 506)]] == [500, 3, 0, 3]
    assert [fourth.call(own, job) for own, job in [(4, 10), (8, 22), (12, 32)]] == [2, 3, 3]


def test_a_schedule_that_is_not_stepped_stays():
    assert epoch([0, 1, 0], 2, lambda n: 0) == [0, 0]
