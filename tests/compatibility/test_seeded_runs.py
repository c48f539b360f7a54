"""The same seeds give the weights that they gave in the release, but for the better correction of stale pushes."""

from contextlib import nullcontext

import pytest

from tests.compatibility import RELEASED
from tests.compatibility.jobs import arrays, assert_same_arrays
from tests.compatibility.released_rule import released_rule
from tests.compatibility.seeded_runs import RUNS

UNCORRECTED = {"async_divided", "sync_adam", "sync_momentum", "killed_server", "client_adam", "client_momentum"}


def released(name):
    return arrays(RELEASED / "weights" / f"{name}.npz")


@pytest.mark.parametrize("name", RUNS)
def test_the_weights_are_those_of_the_release(name):
    with nullcontext() if name in UNCORRECTED else released_rule():
        assert_same_arrays(RUNS[name](), released(name))


def test_another_order_of_pushes_is_noticed():
    """The examples are not shuffled, so the seed changes only the steps' times."""
    with released_rule(), pytest.raises(AssertionError, match="Not equal"):
        assert_same_arrays(RUNS["async_unshuffled"](seed=2), released("async_unshuffled"))
