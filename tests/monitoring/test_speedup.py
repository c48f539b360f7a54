"""A job's speed-up. The oracle is the simulated hardware, and the virtual time that the job takes on it."""

import numpy as np
import pytest

from heteps.coordinator.reporting.speedup import SpeedupLedger
from heteps.testing import Fault, SimulatedCluster
from heteps.testing.script import Script
from heteps.workers.meter import COMPUTE, EXCHANGE, OTHER, PhaseMeter
from heteps.workers.worker import Worker
from tests.coordinator.test_rollback import start, two_models
from tests.monitoring.test_bottleneck import BATCH, SPEED, STEP, statuses
from tests.support.scripted_jobs import WIDTH, ScriptedWorker

LAB = {"new": SPEED, "recent": 0.9 * SPEED, "old": 0.5 * SPEED}
FLOATS = 25_000
SLOW_LINK = f"{FLOATS * 32 / (10 * STEP) / 1e6:g}Mbit"  # the model takes ten steps to cross it


def train(steps=600, epochs=1, floats=16, servers=1, speeds=LAB, mode="async", **hardware):
    """The report, and the speed-up by the time at which the last epoch's weights were pulled."""
    zeros, ends = {"w": np.zeros(floats, "float32")}, []
    cluster = {"servers": {"server": {"replicas": servers}}, "workers": {n: {"batch_size": BATCH} for n in speeds}}
    report = (
        SimulatedCluster(cluster, speed=speeds, **hardware)
        .train(
            lambda *_: zeros,
            zeros,
            steps * BATCH,
            batch_size=BATCH * (len(speeds) if mode == "sync" else 1),
            epochs=epochs,
            mode=mode,
            observe=lambda weights, examples, seconds: ends.append(seconds),
        )
        .report
    )
    alone = epochs * steps * BATCH / max(speeds.values())
    return report, alone / (ends[-1] - report["epochs"][0]["started"])


def validate(monkeypatch, seconds, who):
    """At each epoch's end, the workers for which `who(name, epoch)` holds work for so long."""
    barrier, epochs = Worker.barrier, {}

    def validated(self, payload, signature=None):
        name = self.session.client.who
        if payload.logs is not None:
            epochs[name] = epochs.get(name, 0) + 1
            yield seconds if who(name, epochs[name]) else 0.0
        return (yield from barrier(self, payload, signature))

    monkeypatch.setattr(Worker, "barrier", validated)


def test_on_a_free_network_it_is_the_sum_of_the_speeds():
    report, _ = train()
    assert report["speedup"] == pytest.approx(2.4, rel=0.02)
    assert report["bottleneck"]["remedy"] is None


def test_on_a_slow_link_it_is_what_the_virtual_times_say():
    report, expected = train(steps=150, epochs=2, floats=FLOATS, bandwidth=SLOW_LINK)
    assert expected < 0.12
    assert report["speedup"] == pytest.approx(expected, rel=0.02)
    assert report["bottleneck"]["remedy"] == 'use mode="local"'


def test_in_sync_mode_the_slowest_sets_the_pace():
    report, _ = train(steps=300, mode="sync")
    assert report["speedup"] == pytest.approx(3 * 0.5, rel=0.02)


def test_the_ends_of_epochs_count():
    report, expected = train(steps=6, epochs=40, delay=0.02)
    assert expected < 0.9
    assert report["speedup"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "who",
    [lambda name, epoch: name == "old-0", lambda *_: True, lambda name, epoch: (name == "new-0") == (epoch < 3)],
    ids=["one worker", "all at once", "in turns"],
)
def test_work_between_epochs_does_not_count(monkeypatch, who):
    _, expected = train(steps=100, epochs=5)
    validate(monkeypatch, 4.0, who)
    report, with_validation = train(steps=100, epochs=5)
    assert with_validation < 1
    assert report["speedup"] == pytest.approx(expected, rel=0.02)


def test_a_first_step_that_compiles_does_not_count(monkeypatch):
    compute, compiled = Script.compute, set()

    def compiling(self, name, examples):
        first = name not in compiled
        compiled.add(name)
        return compute(self, name, examples) + 5.0 * first

    monkeypatch.setattr(Script, "compute", compiling)
    report, with_compiling = train(steps=150)
    assert with_compiling < 1
    assert report["speedup"] == pytest.approx(2.4, rel=0.04)


def test_an_only_worker_is_a_little_below_1_however_few_its_steps():
    report, _ = train(steps=4, speeds={"new": SPEED})
    assert 0.97 < report["speedup"] < 1
    assert report["bottleneck"]["remedy"] is None


def test_one_step_gives_no_figure():
    assert train(steps=1)[0]["speedup"] is None


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("kill", "new", at=4), Fault("join", "new-0", at=14)],
        [Fault("kill", "new", at=4), Fault("kill", "server-0", at=16)],
        [Fault("kill", name, at=4) for name in LAB] + [Fault("join", "old-0", at=20)],
    ],
    ids=["a restarted worker", "a lost worker and then a lost coordinator", "no worker for a while"],
)
def test_after_faults_it_is_what_the_virtual_times_say(faults):
    report, expected = train(steps=1000, servers=3, copies=2, faults=faults)
    assert expected < 2
    assert report["speedup"] == pytest.approx(expected, rel=0.03)


def test_a_job_that_has_lost_its_fastest_worker_is_told_so():
    report, expected = train(speeds={"new": SPEED, "old": SPEED / 2}, faults=[Fault("kill", "new", at=2)])
    assert report["speedup"] == pytest.approx(expected, rel=0.03)
    assert "keep the fastest worker" in report["bottleneck"]["remedy"]


def test_a_resumed_job_counts_only_what_it_has_trained_itself():
    first, _ = start(two_models())
    first.run()
    replayed, _ = start(two_models(), earlier=first)
    assert replayed.run()["speedup"] is None
    longer, _ = start(two_models(2, 12), earlier=first)
    report = longer.run()
    trained = sum(epoch["seconds"] for epoch in report["epochs"][-10:])
    assert 1 < report["speedup"] <= 10 * WIDTH * ScriptedWorker.seconds_per_example / trained * 1.05


def test_a_running_job_shows_a_recent_figure(monkeypatch):
    seen = statuses(monkeypatch, 0.0, 1.0, 14.0, 34.0, 50.0)
    report, expected = train(steps=2200, faults=[Fault("kill", "new", at=15), Fault("join", "new-0", at=35)])
    assert [status["speedup"] for status in seen[:2]] == [None, None]
    assert [status["speedup"] for status in seen[2:]] == pytest.approx([2.4, (9 + 5) / 9, 2.4], rel=0.03)
    assert report["speedup"] == pytest.approx(expected, rel=0.02)


def test_a_running_job_keeps_its_figure_through_a_long_validation(monkeypatch):
    validate(monkeypatch, 70.0, lambda name, epoch: name == "new-0" and epoch == 1)
    seen = statuses(monkeypatch, 20.0, 80.0, 83.0, 84.0, 88.0)
    train(epochs=2)
    assert [status["speedup"] for status in seen] == pytest.approx([2.4] * 5, rel=0.06)


class Metered:
    """A worker's meter on a clock of its own, which reports to a ledger."""

    def __init__(self, ledger, name):
        self.now, self._ledger, self._name = 0.0, ledger, name
        self._meter = PhaseMeter(lambda: self.now)

    def spend(self, phase, seconds):
        self._meter.enter(phase)
        self.now += seconds
        self._report()

    def steps(self, count, seconds):
        for _ in range(count):
            self.spend(COMPUTE, seconds)
            self._meter.pushed(BATCH, 0.0)
            self._report()

    def _report(self):
        self._ledger.hear(self._name, self._name, self._meter.reading(), self.now)


def test_a_few_lucky_steps_do_not_make_the_fastest_worker():
    ledger = SpeedupLedger({})
    Metered(ledger, "steady").steps(101, 1.0)
    Metered(ledger, "lucky").steps(3, 0.1)
    assert ledger.whole() == pytest.approx(1.02, abs=0.01)


def test_the_last_exchange_counts_and_the_rest_of_the_script_does_not():
    worker = Metered(ledger := SpeedupLedger({}), "worker")
    worker.steps(11, 1.0)
    worker.spend(EXCHANGE, 10.0)
    worker.spend(OTHER, 50.0)
    assert ledger.whole() == 0.5


def test_what_one_worker_does_aside_while_another_trains_is_not_serial_work():
    ledger = SpeedupLedger({})
    Metered(ledger, "busy").steps(101, 1.0)
    aside = Metered(ledger, "aside")
    aside.steps(1, 1.0)
    aside.spend(OTHER, 90.0)
    aside.steps(10, 1.0)
    assert ledger.whole() == 1.1
