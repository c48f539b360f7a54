"""What a request costs the coordinator as the fleet grows, counted in the lines of Python that it runs."""

import sys
from contextlib import contextmanager

import pytest

from tests.support import coordinator_load
from tests.support.coordinator_load import FOLLOW, TICK


@contextmanager
def lines(cost):
    def count(frame, event, argument):
        cost.spent += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)


def load(workers, servers, **job):
    return coordinator_load.measure(lines, workers, servers, epochs=2, steps=2, step_seconds=0.5, **job).costs


@pytest.mark.parametrize("job", [{}, {"mode": "auto", "copies": 2}], ids=["async", "auto with copies"])
def test_a_workers_request_costs_no_more_in_a_larger_fleet(job):
    few, many = load(20, 3, **job), load(160, 3, **job)
    kinds = {"Join", "Arrive", "RequestLease", "Heartbeat", "Leave", "GetRoutes", *["ChooseMode"] * bool(job)}
    for kind in kinds:
        assert many[kind].spent / many[kind].requests < 1.25 * few[kind].spent / few[kind].requests, kind
    for kind in few.keys() - kinds:  # which come once for all workers
        assert many[kind].spent / many[kind].requests < 8 * few[kind].spent / few[kind].requests, kind
    assert {TICK, FOLLOW} < few.keys()


def test_a_heartbeat_costs_no_more_with_more_servers():
    few, many = (load(8, servers, copies=2)["Heartbeat"] for servers in (3, 24))
    assert many.sent / many.requests < 1.1 * few.sent / few.requests
    assert many.spent / many.requests < 1.25 * few.spent / few.requests
