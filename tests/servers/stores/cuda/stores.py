"""Shards on a GPU against shards in main memory. `make gpu-test` runs these on one, and test_simulated.py without."""

import gc
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu as benchmark
from heteps import optimizers
from heteps.errors import HetepsError, Moved, NotFinite, ProtocolError
from heteps.optimizers.outer import Average, Outer
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.shards import Offset, Pull, Replicate
from heteps.servers.shard.replication import Backup
from heteps.servers.shard.shard import Shard
from heteps.servers.stores.cuda import open_device
from tests.servers.stores.cuda.rules import RULES
from tests.support.shards import SENDER, as_bytes, assign, change, pull, push, spec

ADAM = optimizers.named("adam", {})


def pair(gpu, *sections, lag=0.0):
    shards = Shard(spec(*sections, lag=lag)), Shard(spec(*sections, lag=lag), device=gpu)
    assert type(shards[1].stores[0]).__name__ == "GpuStore"
    for shard in shards:
        for section, (_, size) in enumerate(sections):
            assign(shard, np.random.default_rng(section).normal(size=size), section)
    return shards


def held(shard):
    stores = list(enumerate(shard.stores))
    return np.concatenate([pull(shard, store.size // 4, n, a) for n, store in stores for a in range(store.arrays)])


def assert_near(found, expected):
    """A GPU fuses products with sums, so the last bits differ. That can tip a sign or a threshold, though rarely."""
    far = ~np.isclose(found, expected, rtol=2e-5, atol=2e-6)
    assert far.sum() <= far.size // 100_000, (found[far], expected[far])


def push_to_both(shards, *gradients, **fields):
    requests = [push(*gradients, **fields) for _ in shards]
    if "round" in fields:
        requests = [request._replace(into=()) for request in requests]
    replies = [shard.push(request) for shard, request in zip(shards, requests, strict=True)]
    assert replies[0] == replies[1]
    for expected, found in zip(*(request.into for request in requests), strict=True):
        assert_near(found.view(np.float32), expected.view(np.float32))
    assert_near(held(shards[1]), held(shards[0]))
    assert shards[0].state().scalars == shards[1].state().scalars


@pytest.mark.parametrize(("name", "settings"), RULES, ids=str)
def test_every_optimizer_agrees_with_the_cpu_on_stale_unequal_pushes(gpu, size, name, settings):
    shards, random, start = pair(gpu, (optimizers.named(name, settings), size), lag=1.5), np.random.default_rng(9), 0
    before = held(shards[1])
    for examples, rate, ahead in [(80, 0.1, True), (7, 0.0, True), (64, 0.05, False)]:
        fields = {"start": start, "examples": examples, "pulled_at": max(start - 80, 0), "rate": rate, "ahead": ahead}
        push_to_both(shards, random.normal(size=size), **fields)
        start += examples
    assert (held(shards[1]) != before)[:size].mean() > 0.9


def test_the_rules_of_local_mode_agree_with_the_cpu(gpu, size):
    shards, random = pair(gpu, (Outer(), size), (Average(), 16)), np.random.default_rng(9)
    before = held(shards[1])
    for sequence in (1, 2, 3):
        values = random.normal(size=size), random.normal(size=16)
        requests = [change(*values, sequence=sequence, examples=6400, share=0.4, workers=2.8) for _ in shards]
        assert shards[0].push_change(requests[0]) == shards[1].push_change(requests[1])
        for expected, found in zip(*(request.into for request in requests), strict=True):
            assert_near(found.view(np.float32), expected.view(np.float32))
    assert_near(held(shards[1]), held(shards[0]))
    assert (held(shards[1]) != before).all()


def test_deltas_adjustments_and_a_repeated_push(gpu, size):
    shards = pair(gpu, (ADAM, size), (AddDelta(), 16), (AddDelta(forget=0.1), size), (AddDelta(), 0), lag=1.0)
    random = np.random.default_rng(0)
    buffers = [random.normal(size=count) for count in (size, 16, size, 0, size - 3)]
    for _ in range(2):
        requests = [push(*buffers, adjustments=[Offset(0, 0, 8)]) for _ in shards]
        for shard, request in zip(shards, requests, strict=True):
            shard.push(request._replace(into=request.into[:4]))
        assert_near(*(np.concatenate(request.into).view(np.float32) for request in requests))
        assert_near(*map(held, shards))
    assert shards[1].pushes == 1


def test_a_sync_round_is_applied_once_it_is_covered(gpu, size):
    shards, random = pair(gpu, (ADAM, size)), np.random.default_rng(0)
    before = held(shards[1])
    push_to_both(shards, random.normal(size=size), start=0, examples=40, round=(0, 64))
    np.testing.assert_array_equal(held(shards[1]), before)
    push_to_both(shards, random.normal(size=size), start=40, examples=24, round=(0, 64))
    assert (held(shards[1]) != before).mean() > 0.9


def test_nan_in_the_last_chunk_leaves_the_first_unwritten(gpu, size):
    _, shard = pair(gpu, (ADAM, size))
    before, gradient = held(shard), np.append(np.ones(size - 1), np.nan)
    with pytest.raises(NotFinite):
        shard.push(push(gradient))
    np.testing.assert_array_equal(held(shard), before)


def test_frozen_bytes_are_exact_at_any_offset_and_a_snapshot_keeps_them(gpu, size):
    store, random = gpu.store(Frozen(), 128, 4 * size, []), np.random.default_rng(0)
    expected, found = np.zeros(4 * size, np.uint8), np.ones(4 * size, np.uint8)
    for offset, count in [(3, 4 * size - 4), (7, 1), (4 * size, 0), (0, 5)]:
        expected[offset : offset + count] = values = random.integers(256, size=count, dtype=np.uint8)
        store.window(0, offset, count).write(np.frombuffer(values.tobytes(), np.uint8))
        store.read(0, 1, found[1:])
        np.testing.assert_array_equal(found[1:], expected[1:])
    kept = store.snapshot()
    store.write(0, 0, ~expected)
    kept.read(0, 0, found)
    np.testing.assert_array_equal(found, expected)
    assert kept.start == 128


def test_a_window_beyond_the_store_is_refused_and_does_the_gpu_no_harm(gpu):
    _, shard = pair(gpu, (ADAM, 16))
    for offset in [Offset(0, 3, 0), Offset(0, 0, 4)]:
        with pytest.raises(ProtocolError):
            shard.pull(Request(Pull([offset]), SENDER, into=[as_bytes(np.zeros(16))]))
    gpu.check()


def test_a_backup_on_a_gpu_follows_its_primary_from_any_thread(gpu, size):
    primary, shard = pair(gpu, (ADAM, size), lag=2.0)
    backup = Backup(shard)
    for index, gradient in enumerate(np.random.default_rng(0).normal(size=(2, size)), 1):
        primary.push(request := push(gradient, start=64 * index))
        entry = Request(Replicate(index, request.context, request.message), buffers=request.buffers)
        (thread := threading.Thread(target=backup.apply, args=[entry])).start()
        thread.join()
    assert_near(held(shard), held(primary))


def test_after_an_error_nothing_more_is_served(gpu, size, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("[700] CUDA_ERROR_ILLEGAL_ADDRESS")

    _, shard = pair(gpu, (ADAM, size))
    with monkeypatch.context() as patch, pytest.raises(Moved):
        patch.setattr("heteps.servers.stores.cuda.store.CudaStream.launch", fail)
        shard.push(push(np.ones(size)))
    with pytest.raises(Moved):
        shard.push(push(np.ones(size)))  # it counts as applied, and its reply would be of half an update
    with pytest.raises(HetepsError, match=r"lost its shards on cuda:0: .*ILLEGAL_ADDRESS"):
        gpu.check()


def test_memory_is_used_again_and_too_much_is_refused(gpu, simulated):
    if simulated:
        pytest.skip("The simulator's memory has no end.")
    most = gpu.memory // 100 * 64
    for _ in range(3):
        store = gpu.store(Frozen(), 0, most, [])
        with pytest.raises(HetepsError, match="Keep other processes off that GPU"):
            gpu.store(Frozen(), 0, most, [])
        store.read(0, most - 8, end := np.ones(8, np.uint8))
        assert not end.any()
        del store
        gc.collect()
    gpu.check()


def test_capacity_is_the_free_memory_less_a_spare(simulated, monkeypatch):
    from numba import cuda

    free = SimpleNamespace(free=3 << 30, total=8 << 30)
    monkeypatch.setattr(type(cuda.current_context()), "get_memory_info", lambda self: free)
    assert open_device("cuda:0", "This test").memory == (3 << 30) - (256 << 20)


def test_the_benchmark_has_a_row_for_each_case(simulated, capsys):
    benchmark.main(weights=[3, 40], optimizer=["adam"], pushes=1)
    rows = re.findall(r"\| adam \| (\d+) \w+ \| \S+ \| (\S+) \|", capsys.readouterr().out)
    assert [size for size, on_gpu in rows if float(on_gpu) > 0] == ["12", "160"]
