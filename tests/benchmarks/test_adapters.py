"""The GPU's cases of the adapters benchmark, run small on the CPU."""

import pytest
from msgspec.structs import replace

from benchmarks.adapters.__main__ import measure
from benchmarks.adapters.cases import CASES


@pytest.mark.long
def test_resnet_50_with_a_partner():
    report = measure(replace(CASES["resnet-merging"], device="cpu", side=32, batch=2, batches=4, epochs=2))
    assert "25,557,032 weights" in report.title
    assert len(report.rows[2][1].split(", ")) == 2
