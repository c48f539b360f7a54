"""Local mode with real processes, on hosts behind slow links. Nothing is timed."""

import json

import pytest

from tests.benchmarks.slow_hosts import EPOCHS
from tests.support import counting
from tests.support.commands import ROOT
from tests.support.counting_job import member


@pytest.mark.long
def test_every_example_is_trained_once_and_placement_follows_the_measured_links(commands):
    program = commands.python("-m", "tests.benchmarks.slow_hosts", env={"PYTHONPATH": str(ROOT)})
    if program.wait() and "runs only in a network namespace" in program.err:
        pytest.skip(program.err.splitlines()[-1])
    assert program.wait() == 0, program  # it has checked the counters

    report = json.loads(program.out)
    assert (report["mode"], report["inexact_examples"]) == ("local", 0)
    assert [epoch["examples"] for epoch in report["epochs"]] == [counting.EXAMPLES] * EPOCHS
    first, slow, third = (member(report, f"server-{number}") for number in range(3))
    for fast in (first, third):
        assert "(measured)" in fast["reason"]
        assert slow["weight_bytes"] < fast["weight_bytes"] / 3
