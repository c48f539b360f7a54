"""What a plan reserves. The oracle is the most memory that real servers have had while a crowd pushed at once."""

import threading
import tracemalloc
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.coordinator.placement import fragments
from heteps.coordinator.placement.reserve import Part, Reserve
from heteps.optimizers.adam import Adam
from heteps.optimizers.outer import Outer
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.protocol.bounds import SMALL_BYTES
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.memory import ALIGNMENT, TRANSFER_BYTES
from heteps.protocol.messages.shards import Push
from heteps.servers.server import Server, ServerOptions
from heteps.servers.shard.replication import Backup
from heteps.servers.shard_set import ShardSet
from heteps.transport.server_connection import ServerConnection
from tests.support import threaded_jobs
from tests.support.commands import DEADLINE, until

MIB = 1 << 20
CROWD = str(Path(__file__).with_name("crowd.py"))
WORKERS = 12
PATIENT = Deadlines(DEADLINE, silence=DEADLINE)


@pytest.fixture(scope="module")
def loaded(compiled):
    """What a process loads once is no part of a plan."""

    def script(client):
        for mode in ("async", "local"):
            client.declare({"w": np.ones(4096, np.float32)}, "adam", mode=mode)
            client.push({"w": np.ones(4096, np.float32)})

    with threaded_jobs.job() as running:
        running.run(script)


@pytest.fixture
def measure(loaded, commands, monkeypatch):
    """Run a job whose servers are in this process. Returns the bytes that were planned, and the most that were used."""

    def run(size, mode="async", copies=1, folder=None, **env):
        servers = {"first": {"share": 10**9}} | {name: {"share": 1} for name in ("second", "third") if copies > 1}
        cluster = Cluster.model_validate({"servers": servers, "workers": {"worker": {"replicas": WORKERS}}})
        with ExitStack() as stack:
            config, port = JobConfig(cluster, PATIENT, copies, folder), threaded_jobs.ANY_PORT
            first = stack.enter_context(Server(port, DEADLINE, config, ServerOptions("first-0")))
            for name in list(cluster.server_members)[1:]:
                stack.enter_context(Server(port, DEADLINE, [first.address], ServerOptions(name)))
            hold_until_all_have_come(first, monkeypatch)
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            arguments = map(str, (first.address, WORKERS, size, mode))
            commands.python(CROWD, *arguments, env={"HETEPS_LINK": "socket", **env}).succeed()
            assert first.wait(DEADLINE)
            plan = first._node.election.leader.coordinator.job.plan
            planned = plan.held().total() + sum(each.buffer_bytes for each in plan.summaries.values())
            return planned, tracemalloc.get_traced_memory()[1]

    return run


def hold_until_all_have_come(server, monkeypatch):
    """The first push waits until each worker's has memory or waits for some, and the backup until the log is full."""
    pool, logs = server._listener._service.for_workers, lambda: server._node.agent.shards.logs.values()
    allocate, serve, apply = ServerConnection._allocate, ShardSet.serve, Backup.apply
    served, all_came, filled = set(), threading.Event(), threading.Event()

    def noting(connection, message, size):
        block = allocate(connection, message, size)
        if isinstance(message, Push):
            served.add(connection)
        return block

    def serve_late(shards, handler, request, respond):
        if isinstance(request.message, Push):
            until(lambda: all_came.is_set() or len(served) + pool.waiting >= WORKERS)
            all_came.set()
        serve(shards, handler, request, respond)

    def apply_late(backup, request):
        if isinstance(request.message.write, Push):
            until(lambda: filled.is_set() or all(log.full for log in logs()))
            filled.set()
        return apply(backup, request)

    monkeypatch.setattr(ServerConnection, "_allocate", noting)
    monkeypatch.setattr(ShardSet, "serve", serve_late)
    monkeypatch.setattr(Backup, "apply", apply_late)


def assert_near(planned, used, *, beside, least=0.95):
    """`beside` is for what the plan leaves to the process: threads, messages and pieces of transfers."""
    assert least * planned <= used <= planned + beside


def test_small_pushes_have_their_own_memory(measure):
    assert_near(*measure(SMALL_BYTES // 2), beside=3 * MIB // 2)


@pytest.mark.mostly_long(3)
@pytest.mark.parametrize(("size", "blocks"), [(8 * MIB, ""), (8 * MIB, "5"), (4 * MIB, "1")])
def test_large_pushes_share_the_pool(measure, monkeypatch, size, blocks):
    monkeypatch.setenv("HETEPS_BUFFERS", blocks)
    assert_near(*measure(size), beside=2 * MIB)


@pytest.mark.long
def test_a_checkpoint_takes_a_snapshot(measure, tmp_path):
    assert_near(*measure(8 * MIB, folder=str(tmp_path / "saved")), beside=2 * TRANSFER_BYTES + 2 * MIB)


@pytest.mark.long
def test_a_sync_round_has_a_sum_and_no_replies(measure):
    assert_near(*measure(8 * MIB, "sync"), beside=2 * MIB)


def test_a_copy_takes_a_log_a_backup_and_the_entries_on_their_way(measure):
    """Two entries are on their way here. More are only when one overlaps the end of another."""
    assert_near(*measure(12 * MIB, copies=2), beside=2 * TRANSFER_BYTES, least=0.9)


def test_local_mode_keeps_a_base_for_each_worker(measure):
    """Rounded changes are smaller than the exact ones that the plan must allow for."""
    assert_near(*measure(16 * MIB, "local", HETEPS_COMPRESSION="int8"), beside=2 * MIB, least=0.8)


sizes = st.integers(0, 30).flatmap(lambda power: st.integers(1, 1 << power))


def layout_of(*variables):
    return Layout([Variable(f"v{n}", (size,), "float32", 4, rule.spec()) for n, (size, rule) in enumerate(variables)])


@given(
    sizes, sizes, st.integers(1, 2000), st.sampled_from(["async", "sync", "local"]), st.booleans(), st.integers(1, 20)
)
def test_a_larger_part_never_needs_less(one, other, workers, mode, copies, blocks):
    layout = layout_of((max(one, other), Outer() if mode == "local" else Adam()))
    reserve = Reserve(layout, workers, mode, copies)
    smaller, larger = (Part.of(layout, [(0, 4 * size)]) for size in sorted([one, other]))
    assert reserve.for_primary(smaller, blocks) <= reserve.for_primary(larger, blocks)
    assert reserve.for_backup(smaller) <= reserve.for_backup(larger)


@given(sizes, sizes, st.lists(st.floats(0, 1), max_size=20))
def test_no_fragment_is_larger_than_placement_expects(trained, averaged, cuts):
    layout, edges = layout_of((trained, Outer()), (averaged, AddDelta()), (100, Frozen())), [0, *sorted(cuts), 1]
    at = [[s.start + ALIGNMENT * int(edge * s.size / ALIGNMENT) for s in layout.sections] for edge in edges]
    parts = [list(zip(starts, stops, strict=True)) for starts, stops in pairwise(at)]
    assert all(
        Part.of(layout, each.extents).pushed <= fragments.largest(layout) for each in fragments.cut(layout, parts)
    )
