"""One seed gives one trace."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from heteps.testing import SimulatedCluster
from tests.support.simulated_jobs import MODES, NOISE, UNEQUAL, regression


def noisy(seed, mode="async"):
    cluster = SimulatedCluster(UNEQUAL, seed=seed, jitter=0.3, faults=NOISE)
    return cluster.train(*regression(), 200, "adam", batch_size=16, epochs=2, mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_one_seed_gives_one_trace_and_another_seed_another(mode):
    traces = set()
    for seed in range(3):
        first, again = noisy(seed, mode), noisy(seed, mode)
        assert (first.trace, first.report, first.fired) == (again.trace, again.report, again.fired)
        np.testing.assert_array_equal(first.weights["w"], again.weights["w"])
        traces.add(first.trace)
    assert len(traces) == 3


def test_another_process_gives_the_same_trace():
    """Its strings hash otherwise, so no order of a set can have crept in."""
    code = f"from {__name__} import MODES, noisy; print(*(noisy(1, mode).trace for mode in MODES))"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment)
    assert printed.decode().split() == [noisy(1, mode).trace for mode in MODES]


def test_a_cluster_can_be_used_again():
    cluster = SimulatedCluster(UNEQUAL, jitter=0.3, faults=NOISE)
    assert cluster.train(*regression(), 200).trace == cluster.train(*regression(), 200).trace


def test_no_socket_thread_sleep_or_clock_is_used(monkeypatch):
    def refusing(function):
        def call(*arguments, **keywords):
            assert threading.current_thread() is not own_thread, "the simulator left virtual time"
            return function(*arguments, **keywords)  # earlier tests have left threads, such as the clock's

        return call

    own_thread = threading.current_thread()
    expected = noisy(0).trace  # the kernels are compiled by now
    with monkeypatch.context() as patch:
        for owner, name in [(socket, "socket"), (threading.Thread, "start"), (time, "sleep"), (time, "monotonic")]:
            patch.setattr(owner, name, refusing(getattr(owner, name)))
        assert noisy(0).trace == expected
