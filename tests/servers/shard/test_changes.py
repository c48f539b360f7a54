"""A shard in local mode."""

import threading

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from heteps.errors import NotFinite, ProtocolError
from heteps.optimizers.outer import Outer
from heteps.optimizers.plain import AddDelta
from heteps.protocol import rounding
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.local import Trained
from heteps.protocol.messages.shards import Offset, Pull
from heteps.servers.locks import ShardLocks
from heteps.servers.shard.shard import Shard
from tests.support.commands import DEADLINE
from tests.support.shards import SENDER, assign, change, pull, spec

SIZE = 320
ONES = np.ones(SIZE)


def part(start, stop, inexact=0):
    return Trained(start, stop, stop - start, stop - start, inexact, np.float64(stop - start).tobytes())


def rounded(values, base, **fields):
    """A push of 8 bits that asks for a rounded reply. `base` takes its change, as a worker's does."""
    packed = np.zeros(rounding.packed_size(base.nbytes, 8), np.uint8)
    rounding.pack_difference(np.float32(values).view(np.uint8), base.view(np.uint8), packed, 8)
    request = change(bits=8, reply="rounded", base=rounding.fingerprint([base.view(np.uint8)]), **fields)
    return request._replace(buffers=[packed], into=[np.ones_like(packed)])


def test_a_resent_or_overtaken_change_is_applied_once():
    shard = Shard(spec((AddDelta(), SIZE)))
    replies = [shard.push_change(change(ONES, sequence=sequence)).replied for sequence in (3, 3, 5, 3)]
    assert replies == [True, False, True, False]
    assert_array_equal(pull(shard, SIZE), 2)


def test_positions_that_come_again_are_applied_but_count_once_in_the_metrics():
    shard = Shard(spec((AddDelta(), SIZE)))
    shard.push_change(change(ONES, epoch=0, trained=[part(0, 64)]))
    shard.push_change(change(ONES, epoch=0, trained=[part(32, 64, inexact=32), part(64, 80)], instance_id="other"))
    report = shard.settle(0)
    assert (report.applied.positions, report.applied.examples, report.applied.inexact) == ([(0, 80)], 80, 32)
    assert np.frombuffer(report.metrics).tolist() == [80]
    assert_array_equal(pull(shard, SIZE), 2)


@pytest.mark.parametrize(
    ("request_", "error"),
    [
        (change(ONES * np.nan, epoch=0, trained=[part(0, 64)]), NotFinite),
        (change(ONES[16:], epoch=0, trained=[part(0, 64)]), ProtocolError),
        (change(ONES, bits=8), ProtocolError),
        (change(ONES, reply="none"), ProtocolError),
        (change(ONES, epoch=0, trained=[part(0, 8), part(8, 16)._replace(metrics=bytes(16))]), ProtocolError),
    ],
)
def test_a_refused_change_leaves_the_shard_as_it_was(request_, error):
    shard = Shard(spec((Outer(), SIZE)))
    before = shard.state()
    with pytest.raises(error):
        shard.push_change(request_)
    assert shard.state() == before
    assert_array_equal(pull(shard, SIZE), 0)


def test_a_rounded_reply_brings_the_workers_base_to_the_servers_weights():
    shard, base, random = Shard(spec((Outer(), SIZE))), np.zeros(SIZE, np.float32), np.random.default_rng(0)
    assign(shard, random.normal(size=SIZE))
    shard.pull(Request(Pull([Offset(0, 0, 0)], as_base=True), SENDER, into=[base.view(np.uint8)]))
    for sequence in range(1, 9):
        shard.push_change(change(random.normal(size=SIZE), sequence=sequence, instance_id="other", name="w-1"))
        request = rounded(base + random.normal(size=SIZE), base, sequence=sequence)
        assert shard.push_change(request).replied
        rounding.unpack(request.into[0], np.empty(4 * SIZE, np.uint8), base.view(np.uint8), 8)
        assert_allclose(base, pull(shard, SIZE), atol=0.02)


def test_a_base_that_the_shard_does_not_have_costs_one_reply():
    shard, base = Shard(spec((Outer(), SIZE))), np.zeros(SIZE, np.float32)
    request = rounded(ONES, base, sequence=1)
    assert not shard.push_change(request).replied and not request.into[0].any()
    request = rounded(2 * ONES, base, sequence=2)
    exact = request._replace(message=replace(request.message, reply="exact"), into=[base.view(np.uint8)])
    assert shard.push_change(exact).replied
    assert shard.push_change(rounded(3 * ONES, base, sequence=3)).replied
    base[0] += 1
    assert not shard.push_change(rounded(base + 1, base, sequence=4)).replied
    assert_allclose(pull(shard, SIZE), 4)


def test_setting_weights_drops_what_was_yet_to_be_paid_out():
    shard = Shard(spec((Outer(), SIZE)))
    shard.push_change(change(ONES, examples=64_000, share=0.25, workers=4.0))
    assert pull(shard, SIZE, array=1).all()
    assign(shard, ONES)
    assert not pull(shard, SIZE, array=1).any()


def test_two_shards_are_locked_at_once_and_a_command_waits_for_both():
    locks, entered = ShardLocks(), threading.Event()

    def command():
        with locks:
            entered.set()

    with locks.of(0):
        assert locks.of(1).acquire(timeout=DEADLINE) and not locks.of(0).acquire(blocking=False)
        threading.Thread(target=command, daemon=True).start()
    assert not entered.wait(0.05)
    locks.of(1).release()
    assert entered.wait(DEADLINE)
