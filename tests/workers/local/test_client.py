"""The NumPy client in local mode, with real servers, links and threads."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from heteps import Client, HetepsError
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.errors import Moved
from heteps.protocol.messages.local import PushChange
from heteps.servers.server import Server, ServerOptions
from heteps.workers.local.fragment import Fragment
from heteps.workers.local.pacing import Pacing
from heteps.workers.routes import Routes
from tests.support.counting import assert_counted, marks
from tests.support.simulated_jobs import regression
from tests.support.threaded_jobs import ANY_PORT, job

ZEROS = {"w": np.zeros(4096)}
ONES = {"w": np.ones(4096)}


def test_alone_it_equals_async_mode():
    gradient, start = regression(features=1000)
    found = []
    with Client() as client:
        for mode in ("local", "async"):
            weights = client.declare(start, "adam", learning_rate=0.01, beta_1=0.8, mode=mode)
            for _ in range(5):
                for rows in client.batches(200, shuffle=False):
                    weights = client.push(gradient(weights, rows))
            found.append(client.pull()["w"])
    assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize(("link", "compression"), [("", ""), ("shm", "int8"), ("socket", "none"), ("grpc", "bf16")])
def test_each_example_is_applied_once(monkeypatch, link, compression):
    monkeypatch.setenv("HETEPS_LINK", link)
    monkeypatch.setenv("HETEPS_COMPRESSION", compression)
    zeros = {"counts": np.zeros((8, 1000), np.float32)}

    def script(client):
        client.declare(zeros, learning_rate=16, batch_size=16, correction="none", mode="local")
        for _ in range(2):
            for number, rows in enumerate(client.batches(1000)):
                client.push(marks(zeros, rows))
                if number == 2 and client.rank == 1:
                    break
        client.barrier()
        return client.pull()["counts"]

    with job((2, 1), (None, None, 8)) as running:
        for counts in running.run(script):
            assert_counted(counts, 2)
        report = running.report()
    assert report["mode"] == "local" and not report["inexact_examples"]


def test_pushes_with_no_lease_are_all_there_after_a_barrier_and_after_leaving():
    def script(client):
        client.declare(ZEROS, learning_rate=1, correction="none", mode="local")
        for _ in range(5 * (1 + client.rank)):
            client.push(ONES)
        client.barrier()
        pulled = client.pull()["w"]
        client.barrier()
        client.push(ONES)
        return pulled

    with job((2, 1), (None,) * 3) as running:
        assert_array_equal(running.run(script), np.full((3, 4096), -30))
        assert [worker["examples"] for worker in running.report()["workers"]] == [32 * 6, 32 * 11, 32 * 16]


def test_the_threads_of_a_model_last_as_long_as_it_does():
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "heteps"}

    with Client() as client:
        client.declare(ZEROS, mode="local")
        for _ in range(3):
            client.push(ONES)
            client.pull()
        before = threads()
        for _ in range(20):
            client.push(ONES)
            client.pull()
        assert len(threads() - before) <= 3  # the server's, for lanes that had not yet connected


@pytest.mark.parametrize(
    ("mode", "message"),
    [("sync", 'does not support mode="sync" here. Choose from: async, local'), ("locl", "Did you mean 'local'")],
)
def test_other_modes_are_refused(mode, message):
    with Client() as client, pytest.raises(HetepsError, match=message):
        client.declare(ZEROS, mode=mode)


def test_workers_with_different_optimizers_are_told_so():
    with job((1,), (None, None)) as running:
        errors = running.errors(lambda client: client.declare(ZEROS, ["sgd", "adam"][client.rank], mode="local"))
    assert all("The workers differ in the optimizer" in str(error) for error in errors)


def test_with_a_collective_after_every_step_workers_still_get_each_others():
    def script(client):
        client.declare({"w": np.zeros((2, 4096))}, learning_rate=1, correction="none", mode="local")
        gradient = np.zeros((2, 4096))
        gradient[client.rank] = -1
        for _ in range(20):
            weights = client.push({"w": gradient})
            client.gather(None)
        return weights["w"].min()

    with job((1,), (None, None)) as running:
        assert min(running.run(script)) >= 18


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_background_thread_that_fails_ends_the_wait_for_it(monkeypatch):
    def fail(fragment):
        raise MemoryError

    monkeypatch.setattr(Fragment, "pack", fail)
    with pytest.raises(HetepsError, match=r"A background thread of .* has failed: MemoryError"), Client() as client:
        client.declare(ZEROS, mode="local")
        client.push(ONES)
        client.pull()


@pytest.mark.long
@pytest.mark.parametrize("replied", [True, False], ids=["replied", "the last reply is lost"])
def test_a_move_keeps_the_steps_of_a_worker_that_is_busy_with_something_else(monkeypatch, replied):
    def send(routes, requests, usual=Routes.send):
        replies = yield from usual(routes, requests)
        if any(isinstance(each.message, PushChange) and each.message.sequence == 40 for each in requests.values()):
            raise Moved("The shard has applied it, but the worker hears only of a move.")
        return replies

    monkeypatch.setattr(Pacing, "due", lambda *_: 1)  # so one shard has the last step, and the others lack it
    if not replied:
        monkeypatch.setattr(Routes, "send", send)
    config = JobConfig(Cluster.model_validate({"servers": {"s": {}}, "workers": {"w": {}}}), Deadlines(60))
    with Server(ANY_PORT, 60, config, ServerOptions("s-0")) as first, Client(str(first.address)) as client:
        client.declare({"w": np.zeros(8192)}, learning_rate=1, mode="local")
        for _ in range(40):
            time.sleep(0.02)
            client.push({"w": -np.ones(8192)})
        with Server(ANY_PORT, 60, [first.address], ServerOptions("s-1")):
            deadline = time.monotonic() + 60
            while not any("The shards are now on" in event.text for event in first.status().events):
                assert time.monotonic() < deadline
                time.sleep(0.1)
            assert_array_equal(client.pull()["w"], 40)
            client.close()


def test_a_first_step_that_compiles_is_left_out_of_the_pace():
    pacing = Pacing(None, 0.0, 0.0)
    for seconds in (5.0, 0.01, 0.012):
        pacing.note_step(seconds, 32)
    assert pacing.pace.step_seconds == pytest.approx(0.011)


def test_no_kernel_is_loaded_once_training_has_begun(commands):
    """That would hold up the first replies for seconds, while the workers step on and drift apart."""
    script = """
import numba, numpy as np, heteps
from heteps.workers.local.pacing import Pacing

Pacing.due = lambda self, seconds, fleet, fragments: fragments
with heteps.Client() as client:
    client.declare({"w": np.zeros(4096)}, mode="local")
    loaded, stock = [], numba.core.dispatcher.Dispatcher.compile
    numba.core.dispatcher.Dispatcher.compile = lambda self, *a: (loaded.append(self.__name__), stock(self, *a))[1]
    client._local[0].stage = client._local[0].step = lambda *arguments: None  # the worker's own optimizer
    for _ in client.batches(320):
        client.push({"w": np.ones(4096)})
    client.pull()
print(loaded)
"""
    command = commands.python("-c", script, env={"HETEPS_COMPRESSION": "int8"})
    command.succeed()
    assert command.out == "[]\n"


def test_a_worker_reports_no_pace_that_is_faster_than_its_steps():
    """Its share would be far too large, and the others' schedules would run ahead."""
    with Client() as client:
        client.declare(ZEROS, mode="local")
        paces = []
        for _ in client.batches(160):
            time.sleep(0.01)
            client.push(ONES)
            paces.append(client._connection.session.statistics.pace)
    assert paces[-1] and all(pace.step_seconds >= 0.01 for pace in paces if pace)
