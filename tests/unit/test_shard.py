import math

import numpy as np
import pytest

from heteps.errors import NotFinite, ProtocolError
from heteps.message import Request, allocate
from heteps.optimizers.adam import Adam
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.servers.holdings import Holdings
from heteps.servers.shard import Shard
from tests.unit.shards import SENDER, assign, pull, push, spec

ONES = np.ones(16)
METRICS = np.array([1.0, 2.0]).tobytes()
PLACE = {"op": "place", "plan": 1, "shards": [spec((Adam(), 16), (AddDelta(), 16), (Frozen(), 16))]}


@pytest.fixture
def server():
    """Holdings that have applied examples 0 to 64 of pass 1."""
    server = Holdings()
    server.obey(PLACE)
    server.handle(step(0))
    return server


def step(start, number=1, **header):
    return push(ONES, ONES, start=start, **{"pass": number, "metrics": METRICS, **header})


def settle(server, number=1, fenced=()):
    return server.obey({"op": "settle", "pass": number, "fenced": fenced})["shards"][0]


def state(server):
    rows = [pull(server, 16, *where).tolist() for where in ((0, 0), (0, 1), (0, 2), (1, 0), (2, 0))]
    clocks = server.handle(Request({**SENDER, "incarnation": 99, "op": "pull", "windows": []}))
    return rows, clocks, settle(server), server.statistics()["workers"]


@pytest.mark.parametrize(
    "again",
    [step(0), step(0, incarnation=2), step(10, examples=5), step(500, number=0)],
    ids=["same", "from-another-worker", "a-part", "an-earlier-pass"],
)
def test_a_resent_push_changes_nothing_and_gets_the_true_weights(server, again):
    before = state(server)
    assert server.handle(again) == {"clock": 64, "staleness": 0, "counted": 64}
    assert state(server) == before
    assert again.into[0].view(np.float32).tolist() == pull(server, 16).tolist()


def test_a_push_outside_a_pass_counts_once_for_each_worker_and_sequence_number(server):
    for incarnation, sequence in [(1, 1), (1, 1), (2, 1), (1, 2), (1, 1)]:
        server.handle(push(ONES, ONES, incarnation=incarnation, sequence=sequence))
    assert pull(server, 16, section=1).tolist() == [1 + 3] * 16


def test_the_next_pass_takes_the_same_examples_again(server):
    assert server.handle(step(0, number=2)) == {"clock": 128, "staleness": 1, "counted": 64}
    assert settle(server, 2) == {"applied": [(0, 64)], "examples": 64, "counted": 64, "metrics": METRICS}


REFUSED = {
    "partial-overlap": step(32),
    "one-range-of-two-applied": step(64, ranges=[(0, 8), (64, 72)]),
    "examples-twice": step(64, ranges=[(64, 72), (70, 80)]),
    "empty-range": step(64, ranges=[(64, 64)]),
    "no-range": step(64, ranges=[]),
    "short-gradient": step(64)._replace(buffers=[allocate(64), allocate(60)]),
    "short-reply": step(64)._replace(into=[allocate(64), allocate(60)]),
    "no-reply": step(64)._replace(into=[]),
    "a-section-missing": push(ONES, start=64, sections=[1], **{"pass": 1}),
    "a-buffer-missing": push(ONES, start=64, sections=[0, 1], **{"pass": 1}),
    "a-correction-missing": step(64, corrections=[(0, 0, 0)]),
    "a-section-twice": step(64, sections=[0, 0]),
    "a-frozen-section": step(64, sections=[0, 2]),
    "other-plan": step(64, plan=2),
    "other-shard": step(64, shard=1),
    "other-metrics": step(64, metrics=METRICS[:8]),
    "future-clock": step(64, pulled_at=65),
    "no-weight": step(64, weight=0),
    "infinite-weight": step(64, weight=math.inf),
    "nan-rate": step(64, rate=math.nan),
    "unknown-operation": step(64, op="erase"),
    **{
        f"assign-{name}": Request({**SENDER, "op": "assign", "windows": [(0, 0, 0), window]}, [allocate(64)] * 2)
        for name, window in {"past-the-end": (0, 0, 4), "before-the-start": (0, 0, -4), "no-row": (1, 1, 0)}.items()
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_request_changes_nothing(server, name):
    before = state(server)
    with pytest.raises(ProtocolError):
        server.handle(REFUSED[name])
    assert state(server) == before


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_number_refuses_the_whole_push_and_leaves_its_examples_open(server, bad):
    before = state(server)
    with pytest.raises(NotFinite, match="w-0"):
        server.handle(push(ONES, [*ONES[1:], bad], start=64, metrics=METRICS, **{"pass": 1}))
    assert state(server) == before
    assert server.statistics()["not_finite"] == 1
    assert server.handle(step(64))["counted"] == 128


def test_settle_fences_and_reports_in_one_operation(server):
    server.handle(step(100, examples=10))
    report = settle(server, fenced=[1])
    assert report["applied"] == [(0, 64), (100, 110)]
    assert np.frombuffer(report["metrics"]).tolist() == [2, 4]
    with pytest.raises(ProtocolError, match="replaced"):
        server.handle(step(64, examples=36))
    with pytest.raises(ProtocolError, match="replaced"):
        assign(server, ONES)
    assert settle(server) == report
    assert server.handle(step(64, examples=36, incarnation=2))["counted"] == 110


def test_a_repeated_order_keeps_the_shards_and_a_new_plan_replaces_them(server):
    before = state(server)
    server.obey(PLACE)
    assert state(server) == before
    assert server.statistics()["bytes"] == (3 + 1 + 1) * 64
    server.obey({"op": "place", "plan": 2, "shards": []})
    assert server.statistics()["bytes"] == 0


def test_a_shard_with_nothing_to_train_still_records_the_push():
    server = Holdings()
    server.obey({**PLACE, "shards": [spec((Adam(), 0), (Frozen(), 16))]})
    assert server.handle(push([]))["counted"] == 64


def test_a_very_stale_statistic_keeps_a_variance_positive():
    """The worker saw a variance of 1 and a batch's of 0.01; since then the servers' has fallen to 0.01 too."""
    shard = Shard(spec((AddDelta(forget=0.1), 1)))
    assign(shard, [0.01])
    change = 0.1 * (0.01 - 1)
    shard.handle(push([change + 0.1 * 1]))
    assert pull(shard, 1) == pytest.approx([0.01], abs=1e-6)
