"""What a shard does with resent, wrong, stale and fenced requests, and while pushes are paused."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from heteps.config.deadlines import Deadlines
from heteps.errors import Fenced, HetepsError, Moved, NotFinite, ProtocolError, Stale
from heteps.optimizers.adam import Adam
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.memory import allocate
from heteps.protocol.messages.base import Context, Request
from heteps.protocol.messages.commands import (
    AppliedState,
    EpochReport,
    Fence,
    OpenPlan,
    PausePushes,
    Primary,
    SettleEpoch,
)
from heteps.protocol.messages.shards import Assign, Pull, Push, Pushed
from heteps.servers.shard.shard import Shard
from heteps.servers.shard_set import ShardSet
from tests.support.shards import SENDER, assign, pull, push, spec
from tests.support.wire import received

ONES = np.ones(16)
METRICS = np.array([1.0, 2.0]).tobytes()
NO_FENCE = Fence()
OPEN = OpenPlan(plan=1, generation=1, fence=NO_FENCE, paused=False, primaries=[Primary(0, None, None)], backups=[])


class Server(ShardSet):
    """A server with one shard. It decodes each request as it would from a link, and returns its reply."""

    def __init__(self, *sections):
        client = CoordinatorClient("s-0", [], Deadlines(10), lambda: 0.0)
        client.job = "j"
        super().__init__(client)
        self.stage(1, {0: Shard(spec(*sections or ((Adam(), 16), (AddDelta(), 16), (Frozen(), 16))))})
        self.open(OPEN)

    def handle(self, request):
        replies, method = [], {Push: Shard.push, Pull: Shard.pull, Assign: Shard.assign}[type(request.message)]
        self.serve(method, received(request), replies.append)
        return replies[0]

    push = pull = assign = handle


@pytest.fixture
def server():
    """A server that has applied examples 0 to 64 of epoch 1."""
    server = Server()
    server.push(step(0))
    return server


def step(start, epoch=1, **fields):
    return push(ONES, ONES, start=start, epoch=epoch, **{"metrics": METRICS, **fields})


def settle(server, epoch=1, fence=NO_FENCE):
    return server.settle(SettleEpoch(epoch, fence), lambda: None)[0]


def state(server):
    arrays = [pull(server, 16, *where).tolist() for where in ((0, 0), (0, 1), (0, 2), (1, 0), (2, 0))]
    return arrays, server.primaries()[0].state()


@pytest.mark.parametrize(
    "again",
    [step(0), step(0, incarnation=2), step(10, examples=5), step(500, epoch=0)],
    ids=["same", "from-another-worker", "a-part", "an-earlier-epoch"],
)
def test_a_resent_push_changes_nothing_and_gets_the_true_weights(server, again):
    before = state(server)
    assert server.push(again) == Pushed(clock=64, staleness=0, counted=64, pushes=1)
    assert state(server) == before
    assert again.into[0].view(np.float32).tolist() == pull(server, 16).tolist()


def test_a_push_with_no_lease_counts_once_for_each_worker_and_sequence_number(server):
    for incarnation, (worker, sequence) in enumerate([("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", 1)], 1):
        server.push(push(ONES, ONES, incarnation=incarnation, instance_id=worker, epoch=None, sequence=sequence))
    assert pull(server, 16, section=1).tolist() == [1 + 3] * 16


def test_the_next_epoch_takes_the_same_examples_again(server):
    assert server.push(step(0, epoch=2)) == Pushed(clock=128, staleness=1, counted=64, pushes=2, ahead=True)
    assert settle(server, 2) == EpochReport(0, AppliedState(2, examples=64, counted=64, positions=[(0, 64)]), METRICS)


REFUSED = {
    "partial-overlap": step(32),
    "one-range-of-two-applied": step(64, ranges=[(0, 8), (64, 72)]),
    "examples-twice": step(64, ranges=[(64, 72), (70, 80)]),
    "empty-range": step(64, ranges=[(64, 64)]),
    "no-range": step(64, ranges=[]),
    "short-gradient": step(64)._replace(buffers=[allocate(64), allocate(60)]),
    "short-reply": step(64)._replace(into=[allocate(64), allocate(60)]),
    "no-reply": step(64)._replace(into=[]),
    "a-buffer-missing": push(ONES, start=64, epoch=1),
    "an-adjustment-missing": step(64, adjustments=[(0, 0, 0)]),
    "deltas-that-it-disowns": step(64, deltas=False),
    "a-frozen-section": push(ONES, ONES, ONES, start=64, epoch=1),
    "other-plan": step(64, plan=2),
    "other-shard": step(64, shard=1),
    "other-metrics": step(64, metrics=METRICS[:8]),
    "other-job": step(64, job="k"),
    "other-optimizer": step(64, optimizer=1),
    "negative-optimizer": step(64, optimizer=-1),
    "negative-clock": step(64, pulled_at=-1),
    "misaligned-adjustment": step(64, adjustments=[(0, 0, 2)])._replace(buffers=[allocate(n) for n in (64, 64, 4)]),
    "adjustment-of-a-slot": step(64, adjustments=[(0, 1, 0)])._replace(buffers=[allocate(n) for n in (64, 64, 4)]),
    "a-gradient-but-no-step": step(64, step_examples=0),
    "infinite-step": step(64, step_examples=math.inf),
    "nan-rate": step(64, rate=math.nan),
    **{
        f"assign-{name}": Request(Assign(1 << 40, [(0, 0, 0), offset]), SENDER, [allocate(64)] * 2)
        for name, offset in {"past-the-end": (0, 0, 4), "before-the-start": (0, 0, -4), "no-array": (1, 1, 0)}.items()
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_request_changes_nothing(server, name):
    before = state(server)
    with pytest.raises(Moved if name in ("other-plan", "other-shard", "other-job") else ProtocolError):
        server.handle(REFUSED[name])
    assert state(server) == before


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_number_refuses_the_whole_push_and_leaves_its_examples_open(server, bad):
    before = state(server)
    with pytest.raises(NotFinite, match="w-0"):
        server.push(push(ONES, [*ONES[1:], bad], start=64, metrics=METRICS, epoch=1))
    assert state(server) == before
    assert server.statistics({}).not_finite == 1
    assert server.push(step(64)).counted == 128


def test_what_a_fenced_worker_has_not_pushed_never_arrives(server):
    server.push(step(100, examples=10))
    fence = Fence(up_to=2, live=[2])
    report = settle(server, fence=fence)
    assert report.applied.positions == [(0, 64), (100, 110)]
    assert np.frombuffer(report.metrics).tolist() == [2, 4]
    with pytest.raises(Fenced):
        server.push(step(64, examples=36))
    with pytest.raises(Fenced):
        assign(server, ONES)
    assert settle(server, fence=fence) == report
    assert server.push(step(64, examples=36, incarnation=2)).counted == 110


def test_a_repeated_command_keeps_the_shards_and_a_new_plan_replaces_them(server):
    before = state(server)
    server.open(OPEN)
    assert state(server) == before
    assert server.statistics({}).bytes == (3 + 1 + 1) * 64
    server.open(replace(OPEN, plan=2, generation=2, primaries=[]))
    assert server.statistics({}).bytes == 0


def test_a_shard_with_nothing_to_train_still_records_the_push():
    assert Server((Adam(), 0), (Frozen(), 16)).push(push([])).counted == 64


def test_a_push_that_is_far_too_stale_is_refused_and_its_examples_stay_open(server):
    for number in range(1, 103):
        server.push(step(64 * number, pulled_at=64 * number))
    before = state(server)
    with pytest.raises(Stale, match="w-0"):
        server.push(step(10_000))
    assert state(server) == before
    assert server.push(step(10_000, pulled_at=64 * 100)).staleness == 3


def test_while_pushes_are_paused_only_those_pass_that_another_shard_has_taken(server):
    server.pause(PausePushes({"1": (0, 5)}))
    held = []
    for incarnation in (1, 2):
        late = step(64 + 64 * incarnation, incarnation=incarnation, sequence=6)
        server.serve(Shard.push, received(late), partial(list.append, held))
    assert server.push(step(64, sequence=5)).counted == 128
    assert not held
    server.resume(None)
    server.release()
    assert [reply.counted for reply in held] == [192, 256]


_numbers = st.sampled_from([-1, 0, 1, 2, 3, 4, 60, 64, 65, 128, 1 << 31, 1 << 63])
_values = st.recursive(
    _numbers | st.none() | st.booleans() | st.floats() | st.binary(max_size=17) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=6,
)
_changes = st.dictionaries(
    st.sampled_from([*Push.__struct_fields__, *Context.__struct_fields__, "offsets"]),
    _numbers | _values | st.lists(st.lists(_numbers, min_size=2, max_size=3), max_size=2),
    max_size=2,
)
_sizes = st.just([64, 64]) | st.lists(st.sampled_from([0, 2, 4, 60, 64, 128]), max_size=3)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from([Push, Pull, Assign]), _changes, _sizes, _sizes)
def test_any_request_is_carried_out_or_is_refused_with_no_effect(kind, changes, given, into):
    server = Server()
    server.push(step(0))
    offsets = [(0, 0, 0), (1, 0, 0)]
    message = {Push: step(64).message, Pull: Pull(offsets), Assign: Assign(0, offsets)}[kind]
    message, sender = (
        replace(part, **{name: value for name, value in changes.items() if name in part.__struct_fields__})
        for part in (message, SENDER)
    )
    before = state(server)
    try:
        server.handle(Request(message, sender, [allocate(size) for size in given], [allocate(size) for size in into]))
    except HetepsError:
        assert state(server) == before
    else:
        assert np.isfinite(state(server)[0]).all()


def test_a_very_stale_statistic_keeps_a_variance_positive():
    """The worker saw a variance of 1 and a batch's of 0.01; since then the servers' has fallen to 0.01 too."""
    shard = Shard(spec((AddDelta(forget=0.1), 1)))
    assign(shard, [0.01])
    change = 0.1 * (0.01 - 1)
    shard.push(push([change + 0.1 * 1]))
    assert pull(shard, 1) == pytest.approx([0.01], abs=1e-6)
