from collections import Counter

import pytest

from tests.support.schedules import judge

KINDS = {"drop", "duplicate", "delay"} | {
    f"{kind} of a {role}" for kind in ("kill", "pause", "partition", "join", "drain") for role in ("server", "worker")
}


@pytest.mark.parametrize("seed", [327, 549, 830, 1669, 1990, 2131, 2930, 3548, 5050])
def test_a_schedule_that_once_failed(seed):
    fired = judge(seed)
    assert fired["kill of a server"] or fired["partition of a server"]


@pytest.mark.mostly_long(4)
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_each_example_is_applied_once_whatever_happens(first):
    fired = Counter()
    for seed in range(first, first + 50):
        try:
            fired += judge(seed)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert fired.keys() >= KINDS | {"rollback", "table", "accumulation"}


@pytest.mark.parametrize("seed", [73, 99, 514])
def test_a_schedule_that_once_failed_in_local_mode(seed):
    assert judge(seed, local=True)["kill of a server"]


@pytest.mark.mostly_long(2)
@pytest.mark.parametrize("first", [0, 24])
def test_local_mode_trains_each_example_and_reports_those_that_it_trains_twice(first):
    fired = Counter()
    for seed in range(first, first + 24):
        try:
            fired += judge(seed, local=True)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert fired.keys() >= {"kill of a server", "join of a worker", "rollback", "local, with examples trained twice"}
