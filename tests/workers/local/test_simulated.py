"""Local mode in virtual time, where the speed of a job is an exact figure."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from heteps import HetepsError
from heteps.servers.shard.changes import Changes
from heteps.testing import Fault, SimulatedCluster
from heteps.workers.exchange import Exchange
from tests.support.counting import assert_counted
from tests.support.simulated_jobs import BATCH, EPOCHS, NOISE, count, regression

STEP = 0.02
LAB = {"worker-0": BATCH / STEP, "worker-1": 0.9 * BATCH / STEP, "worker-2": 0.5 * BATCH / STEP}
WEIGHTS = 50_000
COUNTED = 1600  # examples, whose two epochs last from about 1.6 s to 3.6 s


def lab(crossing=0.01, *, size=4 * WEIGHTS, **settings):
    """Three workers at 10:9:5 and three servers, whose links take so many steps over a model of `size` bytes."""
    usual = {"servers": 3, "workers": 3, "speed": LAB, "bandwidth": f"{8 * size / (crossing * STEP) / 1e6}Mbit"}
    return SimulatedCluster(**usual | settings)


def drift(cluster, steps=1000, mode="local", **settings):
    random = np.random.default_rng(0)
    gradients = random.normal(size=(7, WEIGHTS)).astype(np.float32)
    return cluster.train(
        lambda weights, rows: {"w": gradients[rows[0] % 7]},
        {"w": np.zeros(WEIGHTS)},
        steps * BATCH,
        batch_size=BATCH,
        mode=mode,
        **settings,
    )


def traffic(result, before=None):
    """The bytes that the servers have received, over those of exact pushes. `before` is a job that only starts."""

    def added(members, field):
        return sum(each[field] for each in result.report[members]) - sum(
            each[field] for each in (before.report[members] if before else [])
        )

    return added("servers", "received_bytes") / added("workers", "pushes") / WEIGHTS / 4


@pytest.mark.long
@pytest.mark.parametrize(("crossing", "least"), [(10, 2.25), (50, 1.95)])
def test_a_slow_link_costs_only_the_ends_of_epochs(crossing, least):
    ends = []
    result = drift(
        lab(crossing), mode="auto", epochs=2, observe=lambda weights, examples, seconds: ends.append(seconds)
    )
    assert result.report["mode"] == "local"
    assert least < 1000 * STEP / (ends[1] - ends[0]) < 2.4
    assert result.report["speedup"] == pytest.approx(1000 * STEP / (ends[1] - ends[0]), rel=0.04)
    assert traffic(result) < 0.2 and result.report["inexact_examples"] == 0


@pytest.mark.long
def test_a_far_coordinator_makes_no_worker_wait_for_a_lease():
    result = drift(lab(delay=1.5 * STEP), steps=2000)
    assert all(worker["time"]["compute"] > 0.97 for worker in result.report["workers"])


@pytest.mark.parametrize(
    ("setting", "crossing", "part"), [(None, 0.1, 1), (None, 5, 0.25), ("none", 5, 1), ("bf16", 0.1, 0.5)]
)
def test_changes_are_rounded_only_where_the_link_needs_it_or_the_user_says(monkeypatch, setting, crossing, part):
    monkeypatch.setattr(Exchange, "compression", property(lambda _: setting, lambda *_: None), raising=False)
    whole, start = (drift(lab(crossing), steps=steps) for steps in (300, 100))
    assert traffic(whole, start) == pytest.approx(part, rel=0.15)


def test_a_long_round_trip_is_no_reason_to_round():
    whole, start = (drift(lab(delay=STEP / 4), steps=steps) for steps in (300, 100))
    assert traffic(whole, start) == pytest.approx(1, rel=0.15)


def test_the_ends_of_epochs_lose_little_to_rounding():
    result = drift(lab(20), steps=12, epochs=10, learning_rate=1.0)
    exact = drift(lab(20), steps=12, epochs=10, learning_rate=1.0, correction="none")
    assert np.corrcoef(result.weights["w"], exact.weights["w"])[0, 1] > 0.997  # 0.995 if they use 2 bits


def test_servers_free_what_they_keep_for_a_worker_that_has_gone(monkeypatch):
    made, start = [], Changes.__init__
    monkeypatch.setattr(Changes, "__init__", lambda self, stores: (made.append(self), start(self, stores))[1])
    cluster = lab(10, faults=[Fault("kill", "worker-1", at=2.5)])
    result = drift(cluster, steps=150, epochs=2)
    assert result.report["workers"][1]["examples"]
    assert sorted(made[-1]._bases) == ["worker-0", "worker-2"]


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_lone_worker_equals_async_mode_even_behind_a_slow_link(optimizer):
    gradient, weights = regression(features=1000)
    local, exact = (
        SimulatedCluster(servers=2, bandwidth="1Mbit").train(
            gradient, weights, 200, optimizer, learning_rate=lambda step: 0.01 / (1 + step), epochs=30, mode=mode
        )
        for mode in ("local", "async")
    )
    assert_allclose(local.weights["w"], exact.weights["w"], atol=1e-5)


def test_schedules_follow_the_jobs_clock():
    seen = []
    drift(lab(10), steps=500, epochs=2, learning_rate=lambda iteration: seen.append(iteration) or 0.01)
    assert np.abs(np.array(seen) - np.arange(1000)).max() < 20 and max(seen) < 1000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"faults": NOISE},
        {"checkpoint_every": 0.2},
        {"faults": [Fault("drain", "server-1", at=1.9), Fault("join", "server-3", at=2.9)]},
        {"faults": [Fault("drain", "server-0", at=1.9)]},
        {"faults": [Fault("join", "worker-3", at=1.9)]},
        {"faults": [Fault("kill", "server-1", at=1.9)], "copies": 2},
        {"faults": [Fault("kill", "server-0", at=1.9)], "copies": 2},
        {"faults": [Fault("kill", "server-1", at=2.9), Fault("join", "server-1", at=3.5)], "checkpoint_every": 0.5},
    ],
    ids=["no fault", "noise", "checkpoints", "moves", "leader drains", "joins", "failover", "leader dies", "rollback"],
)
def test_each_example_reaches_each_shard_once_unless_a_worker_is_lost(settings):
    result = count(lab(4, size=32 * COUNTED, **settings), "local", examples=COUNTED)
    assert all(result.fired.values()) and result.report["inexact_examples"] == 0
    assert_counted(result.weights["counts"], EPOCHS)
    assert all(len(epoch["examples_by_shard"]) >= 8 for epoch in result.report["epochs"])


def test_a_job_that_is_killed_as_a_whole_resumes_exactly():
    everyone = ["server", "worker"]
    faults = [Fault("kill", everyone, at=2.4), Fault("join", everyone, at=3.0)]
    result = count(lab(4, size=32 * COUNTED, faults=faults, checkpoint_every=0.5), "local", examples=2 * COUNTED)
    assert result.report["checkpoints"]["written"] > 2 and all(result.fired.values())
    assert_counted(result.weights["counts"], EPOCHS)


@pytest.mark.long
def test_checkpoints_do_not_pause_training():
    seconds = [drift(lab(10, checkpoint_every=every)).report["epochs"][0]["seconds"] for every in (None, 1.0)]
    assert seconds[1] < 1.1 * seconds[0]


@pytest.mark.parametrize("also", [[], [Fault("drain", "server-1", at=2.1)]], ids=["alone", "with a move"])
def test_what_a_dead_worker_has_pushed_to_some_shards_is_trained_again_and_reported(also):
    cluster = lab(4, size=32 * COUNTED, faults=[Fault("kill", "worker-1", at=2.0), *also])
    result = count(cluster, "local", examples=COUNTED)
    extra = result.weights["counts"].round() - EPOCHS
    assert extra.min() == 0 and extra.max() == 1
    twice, reported = np.count_nonzero(extra.max(axis=0)), result.report["inexact_examples"]
    assert 0.8 * reported < twice <= reported <= 12 * BATCH  # a shard has no counter for a few of the examples
    assert [epoch["examples"] for epoch in result.report["epochs"]] == [COUNTED] * EPOCHS


def test_a_very_slow_worker_neither_slows_the_job_nor_is_trained_twice():
    speeds = LAB | {"worker-3": BATCH / STEP / 50}
    result = count(lab(workers=4, speed=speeds), "local", examples=4 * COUNTED, epochs=4)
    assert_counted(result.weights["counts"], 4)
    assert np.median([epoch["seconds"] for epoch in result.report["epochs"]]) < 1.1 * 4 * COUNTED / sum(LAB.values())


def test_a_rounded_job_learns_through_faults():
    gradient, weights = regression(4000, 1000)
    faults = [*NOISE, Fault("kill", "server-1", at=2), Fault("kill", "worker-2", at=4), Fault("join", "worker-3", at=5)]
    cluster = lab(10, size=4000, faults=faults, copies=2)
    result = cluster.train(gradient, weights, 4000, learning_rate=0.004, batch_size=BATCH, epochs=12, mode="local")
    rows = np.arange(4000)
    assert np.abs(gradient(result.weights, rows)["w"]).mean() < 0.005 * np.abs(gradient(weights, rows)["w"]).mean()
    assert all(result.fired.values())


def test_weights_that_overflow_never_reach_the_servers():
    seen = []
    with pytest.raises(
        HetepsError, match=r"have left NaN or infinity in w, so they were not pushed. It has happened 3"
    ):
        lab().train(
            lambda weights, rows: {"w": np.full(4096, 1e38 if 500 in rows else 1.0)},
            {"w": np.zeros(4096)},
            COUNTED,
            learning_rate=100.0,
            mode="local",
            observe=lambda weights, *_: seen.append(np.isfinite(weights["w"]).all()),
            every=BATCH,
        )
    assert seen and all(seen)


def test_a_correction_for_stale_gradients_is_refused():
    with pytest.raises(HetepsError, match='correction="divide" is for stale gradients'):
        drift(lab(), correction="divide")


@pytest.mark.parametrize(
    ("crossing", "servers", "mode"),
    [(0.02, 3, "async"), (0.15, 3, "async"), (1, 3, "local"), (10, 3, "local"), (1, 12, "local")],
)
def test_auto_mode_chooses_by_the_measured_times(crossing, servers, mode):
    report = drift(lab(crossing, servers=servers), steps=50, mode="auto").report
    start, _, times = report["mode_reason"].partition(" of weights takes ")
    assert (report["mode"], start) == (mode, f"Training in {mode} mode, since an exchange of the 195.3 KiB")
    exchange, step = (float(each.split()[0]) / 1000 for each in times.split(", and a step "))
    assert exchange == pytest.approx(2 * crossing * STEP, rel=0.3, abs=0.001) and step == STEP


@pytest.mark.long
def test_auto_mode_sees_that_many_workers_crowd_one_server():
    crowd = lab(1.5, servers=1, workers=16, speed=BATCH / STEP)  # in async mode, 0.67 times one worker's speed
    assert drift(crowd, steps=32, mode="auto").report["mode"] == "local"


def test_a_lost_ping_does_not_hide_a_slow_link():
    settings = {"speed": BATCH / STEP, "bandwidth": "8Mbit", "faults": [Fault("drop", chance=0.05)]}
    for seed in range(8):
        assert drift(SimulatedCluster(**settings, seed=seed), steps=3, mode="auto").report["mode"] == "local"


def test_auto_mode_keeps_a_correction_and_says_what_local_mode_would_gain():
    report = drift(lab(10), steps=10, mode="auto", correction="none").report
    assert report["mode"] == "async"
    assert report["mode_reason"].startswith('Training in async mode, since the script has set correction="none". mode=')


def test_a_worker_that_joins_late_adopts_the_jobs_mode():
    links = {"*": "8Mbit", "worker-3": "100Gbit"}
    report = drift(lab(bandwidth=links, faults=[Fault("join", "worker-3", at=4)]), steps=600, mode="auto").report
    assert report["mode"] == "local" and all(worker["examples"] for worker in report["workers"])


@pytest.mark.parametrize(("declared", "part"), [(None, 0.05), ("8Mbit", 1 / 3)])
def test_placement_follows_the_measured_links_unless_the_file_gives_them(declared, part):
    cluster = {
        "servers": {"server": {"replicas": 2}, "far": {"bandwidth": declared}},
        "workers": {"worker": {"replicas": 3}},
    }
    links = {"*": "8Mbit", "far": "0.8Mbit"}
    servers = drift(SimulatedCluster(cluster, speed=LAB, bandwidth=links), steps=20, mode="auto").report["servers"]
    assert servers[2]["weight_bytes"] / (4 * WEIGHTS) == pytest.approx(part, rel=0.3)
    assert [server["reason"].endswith("(measured)") for server in servers] == [True, True, not declared]


def test_a_worker_beside_a_server_does_not_make_its_card_look_fast():
    cluster = lab(bandwidth={"*": "8Mbit", "server-1": "0.8Mbit", "worker-1": "0.8Mbit"})
    cluster._hardware = {name: own._replace(host=name[-1]) for name, own in cluster._hardware.items()}
    servers = drift(cluster, steps=20, mode="auto").report["servers"]
    assert [server["weight_bytes"] / (4 * WEIGHTS) for server in servers] == pytest.approx([0.5, 0, 0.5], abs=0.06)
