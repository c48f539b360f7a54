"""Jobs whose bottleneck is built in, and what their status says. The simulated hardware is the oracle."""

import numpy as np
import pytest

from heteps.coordinator.reporting import history
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.shards import Push
from heteps.protocol.status import to_dict
from heteps.servers.meter import LoadMeter
from heteps.testing import Fault, SimulatedCluster
from heteps.testing.members import Members
from heteps.testing.script import _SimulatedLearner
from heteps.workers.meter import COMPUTE, INPUT
from heteps.workers.worker import Worker

BATCH, FLOATS = 32, 25_000
STEP = 0.05  # seconds of compute
SPEED = BATCH / STEP
BITS = FLOATS * 4 * 8
FIXED = {"servers": {"server": {}}, "workers": {"fast": {"replicas": 2, "batch_size": 32}, "slow": {"batch_size": 32}}}


def train(cluster=None, steps=150, epochs=1, mode=None, batch=BATCH, floats=FLOATS, **hardware):
    zeros = {"w": np.zeros(floats, "float32")}
    simulated = SimulatedCluster(cluster or FIXED, **{"speed": SPEED} | hardware)
    return simulated.train(lambda *_: zeros, zeros, steps * BATCH, batch_size=batch, epochs=epochs, **mode or {}).report


def named(members, name):
    return next(member for member in members if member["name"] == name)


def assert_blames(report, kind, *words, spares=()):
    found = report["bottleneck"]
    assert found["kind"] == kind, found
    assert all(word in found["text"] for word in words), found
    assert not any(word in found["text"] for word in spares), found


def slow_input(monkeypatch, seconds, prefix=""):
    """As `fit` takes a batch."""
    step = _SimulatedLearner.step

    def fed(self, batch, iteration):
        meter = self._exchange.session.meter
        meter.enter(INPUT)
        yield seconds if self._name.startswith(prefix) else 1e-4
        meter.enter(COMPUTE)
        return (yield from step(self, batch, iteration))

    monkeypatch.setattr(_SimulatedLearner, "step", fed)


def statuses(monkeypatch, *times):
    """What `heteps status` would have got at those times, once the job has run."""
    seen, start = [], Members.__init__

    def look(members):
        running = members._running().values()
        seen.append(
            to_dict(next(node.election.leader for node in running if node.election.leader).coordinator.status())
        )

    def watched(self, network, config):
        start(self, network, config)
        for time in times:
            network.loop.at(time, look, self)

    monkeypatch.setattr(Members, "__init__", watched)
    return seen


def test_compute():
    report = train()
    assert_blames(report, "compute", "add workers")
    for worker in report["workers"]:
        assert worker["rate"] == pytest.approx(SPEED, rel=0.05)
        assert worker["time"]["compute"] > 0.95
        assert worker["time"]["input"] is None


def test_slow_input(monkeypatch):
    slow_input(monkeypatch, 3 * STEP)
    report = train()
    assert_blames(report, "input", "the workers' time", "prefetch")
    assert [worker["time"]["input"] for worker in report["workers"]] == pytest.approx([0.75] * 3, abs=0.02)


def test_slow_input_on_one_worker(monkeypatch):
    slow_input(monkeypatch, 3 * STEP, "slow")
    assert_blames(train(), "input", "slow-0", spares=["fast-"])


def test_a_slow_link_of_one_worker():
    report = train(bandwidth={"slow": "10Mbit"})
    assert_blames(report, "link", "network", "slow-0", spares=["fast-", "server-0"])
    both_ways = 2 * BITS / 10e6
    assert named(report["workers"], "slow-0")["time"]["exchange"] == pytest.approx(
        both_ways / (both_ways + STEP), abs=0.03
    )


def test_a_long_way_to_the_server():
    assert_blames(train(delay=0.06), "link", "The network is", spares=["server-0"])


def test_a_server_whose_declared_bandwidth_is_used_up():
    servers = {"thin": {"bandwidth": "10Mbit", "share": 1}, "wide": {"bandwidth": "1Gbit", "share": 1}}
    report = train({"servers": servers, "workers": {"worker": {"replicas": 8}}}, jitter=0.5)
    assert_blames(report, "link", "thin-0", "10 Mbit/s", spares=["wide"])


def test_a_busy_server():
    cluster = FIXED | {"servers": {"weak": {"share": 1}, "strong": {"share": 1}}}
    report = train(cluster, apply_seconds={"weak": STEP})
    assert_blames(report, "server", "weak-0", "add servers", spares=["strong"])
    assert named(report["servers"], "weak-0")["load"] > 0.95
    assert named(report["servers"], "strong-0")["load"] < 0.02


def test_a_slow_server_that_is_not_saturated():
    report = train({"servers": {"server": {}}, "workers": {"worker": {}}}, steps=50, apply_seconds=1.5 * STEP)
    assert_blames(report, "server", "server-0")


@pytest.mark.parametrize(
    ("mode", "batch", "remedy"),
    [({"mode": "sync"}, 3 * BATCH, 'mode="async"'), ({"mode": "bounded", "max_staleness": 2}, BATCH, "max_staleness")],
)
def test_a_straggler(mode, batch, remedy):
    report = train(mode=mode, batch=batch, speed={"fast": SPEED, "slow": SPEED / 4})
    assert_blames(report, "straggler", "compute on slow-0", remedy, spares=["fast-"])
    if mode["mode"] == "sync":
        assert named(report["workers"], "fast-0")["time"]["waiting"] == pytest.approx(0.75, abs=0.03)


def test_a_straggler_for_its_input(monkeypatch):
    slow_input(monkeypatch, 3 * STEP, "slow")
    assert_blames(train(mode={"mode": "sync"}, batch=3 * BATCH), "straggler", "input on slow-0", "prefetch")


def test_a_slow_worker_is_no_straggler_in_async_mode_nor_an_equal_one_in_sync_mode():
    assert_blames(train(speed={"fast": SPEED, "slow": SPEED / 4}), "compute")
    assert_blames(train(mode={"mode": "sync"}, batch=3 * BATCH), "compute")


def test_a_bound_that_lets_one_worker_run_at_a_time():
    assert_blames(train(steps=60, mode={"mode": "bounded", "max_staleness": 0}), "waiting", "max_staleness")


def test_epochs_too_short_for_the_workers():
    assert_blames(train(steps=1, epochs=30), "waiting", "epochs longer")


def test_work_between_epochs(monkeypatch):
    barrier = Worker.barrier

    def validated(self, payload, signature=None):
        if payload.logs is not None:  # an epoch has ended
            yield 2.0 if self.session.client.who == "fast-1" else 0.0
        return (yield from barrier(self, payload, signature))

    monkeypatch.setattr(Worker, "barrier", validated)
    assert_blames(train(steps=30, epochs=4), "other", "fast-1", "validate")


def test_a_running_job_shows_what_holds_it_back_now(monkeypatch):
    seen = statuses(monkeypatch, 0.0, 4.0, 17.0, 32.0)
    train(steps=1300, floats=16, faults=[Fault("delay", op="push", by=0.3, at=5, seconds=13)])
    assert [status["bottleneck"] and status["bottleneck"]["kind"] for status in seen] == [
        *(None, "compute", "link", "compute")
    ]
    assert seen[-1]["workers"][0]["rate"] == pytest.approx(SPEED, rel=0.03)


def test_a_server_s_traffic_and_load(monkeypatch):
    seen = statuses(monkeypatch, 13.0)
    report = train(steps=800, apply_seconds=0.004)
    (server,), pushes = seen[0]["servers"], sum(worker["rate"] for worker in seen[0]["workers"]) / BATCH
    assert server["traffic"] == pytest.approx({"received": pushes * BITS / 8, "sent": pushes * BITS / 8}, rel=0.02)
    assert server["load"] == pytest.approx(pushes * 0.004, rel=0.03)
    assert report["servers"][0]["received_bytes"] == pytest.approx(801 * BITS / 8, rel=0.01)


def test_compiling_at_the_first_push_is_no_load():
    meter = LoadMeter(iter([0, 1, 2, 10, 10.5, 11, 11.25, 12]).__next__)
    push = Push(1, 0, 0.1, 1, 1, 0, ahead=True, deltas=True)
    first, second, third = (Request(push, buffers=[np.zeros(4, "uint8")]) for _ in range(3))
    for call, request in [(meter.begin, first), (meter.begin, second), (meter.end, first), (meter.end, second)]:
        call(request)
    meter.begin(third)
    meter.end(third)
    assert meter.reading() == {"at": 12, "busy": 0.75, "queued": 0.75, "received": 12, "sent": 0}


def test_steps_longer_than_the_window_still_give_a_rate(monkeypatch):
    seen = statuses(monkeypatch, 50.0, 56.0, 62.0)
    train(steps=18, floats=16, speed=BATCH / 13)
    assert [status["workers"][0]["rate"] for status in seen] == pytest.approx([BATCH / 13] * 3, rel=0.5)


def test_a_silent_member_is_named_and_has_no_rate(monkeypatch):
    seen = statuses(monkeypatch, 5.0)
    train(steps=300, floats=16, faults=[Fault("kill", "slow", at=1)])
    assert_blames(seen[0], "silence", "slow-0")
    assert named(seen[0]["workers"], "slow-0")["rate"] is None


def test_the_history_outlives_its_coordinator():
    cluster = FIXED | {"servers": {"server": {"replicas": 3}}}
    faults = [Fault("kill", "slow", at=2), Fault("join", "slow-0", at=10), Fault("kill", "server-0", at=14)]
    report = train(cluster, steps=900, floats=16, copies=2, faults=faults)
    found = report["history"]
    assert report["coordinator"] != "server-0"
    for worker in report["workers"]:  # a killed one takes its last half second with it
        drawn = sum(named(found["workers"], worker["name"])["examples"])
        assert drawn == pytest.approx(worker["examples"], abs=SPEED / 2 + BATCH if worker["name"] == "slow-0" else 1)
    examples = named(found["workers"], "slow-0")["examples"]
    assert [examples[int(at / found["interval"])] / found["interval"] for at in (1, 6, 11.5)] == pytest.approx(
        [SPEED, 0, SPEED], rel=0.15
    )
    states = {name: [(round(at), state) for at, state in changes] for name, changes in found["states"].items()}
    assert states["slow-0"] == [(0, "joined"), (8, "lost"), (10, "joined"), (round(report["seconds"]), "left")]
    assert [state for _, state in states["server-0"]] == ["joined", "lost"]


def test_the_history_of_a_long_job_with_many_workers_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "MOST_INTERVALS", 10)
    monkeypatch.setattr(history, "MOST_NAMED", 2)
    report = train(
        {"servers": {"server": {}}, "workers": {"worker": {"replicas": 5}}}, 200, floats=16, speed=BATCH / 0.8
    )
    found = report["history"]
    assert 5 <= len(found["loss"]) <= 10
    assert 0 <= len(found["loss"]) * found["interval"] - report["seconds"] < found["interval"]
    assert [series["name"] is None for series in found["workers"]] == [False, False, True]
    assert sum(sum(series["examples"]) for series in found["workers"]) == pytest.approx(200 * BATCH, abs=1)
    assert all(series["staleness"][2] == pytest.approx(4, abs=0.5) for series in found["workers"])
    assert len(found["states"]) == 3
