"""Named faults in virtual time: what the job does about each, and how soon."""

import itertools

import numpy as np
import pytest

from heteps import HetepsError
from heteps.testing import Fault, SimulatedCluster
from tests.support.simulated_jobs import BATCH, count, marks, regression

SHAPE = {"servers": {"s": {"replicas": 3, "share": 1}}, "workers": {"w": {"replicas": 3}}}
EXAMPLES, EPOCHS, AT = 1600, 3, 5.0


def job(*faults, shape=SHAPE, **settings):
    return SimulatedCluster(shape, faults=faults, **{"speed": 80, "jitter": 0.1, "delay": 0.002} | settings)


def exact(cluster, **arguments):
    """Returns the report, and the longest time in which no example was applied."""
    times = [0.0]
    result = count(
        cluster, examples=EXAMPLES, epochs=EPOCHS, observe=lambda *seen: times.append(seen[2]), every=1, **arguments
    )
    np.testing.assert_allclose(result.weights["counts"], EPOCHS, atol=1e-3)
    assert all(result.fired.values()) and result.report["lost_updates"] == 0
    return result.report, max(later - earlier for earlier, later in itertools.pairwise(times))


def when(report, text):
    return next(event["seconds"] for event in report["events"] if text in event["text"])


@pytest.mark.parametrize("victim", ["w-0", "w-2"])
@pytest.mark.parametrize(
    ("kind", "settings"), [("kill", {}), ("pause", {}), ("partition", {}), ("partition", {"peer": "s-1"})]
)
def test_a_silent_workers_examples_go_to_the_others_within_10_s(victim, kind, settings):
    report, _ = exact(job(Fault(kind, victim, at=AT, **settings)))
    assert AT + 5 < when(report, f"{victim} has not answered") < AT + 10
    assert [worker["state"] for worker in report["workers"]].count("lost") == 1


def test_a_worker_that_returns_rejoins_and_takes_part():
    report, _ = exact(job(Fault("pause", "w-0", at=1, seconds=8)))
    assert when(report, "w-0 is back") == pytest.approx(9, abs=0.5)
    assert report["workers"][0]["examples"] > 500


def test_a_step_of_a_minute_is_no_death_and_its_stale_push_is_computed_again():
    shape = SHAPE | {"workers": {"w": {"replicas": 2, "batch_size": 8}, "slow": {"batch_size": 8}}}
    result = count(job(shape=shape, speed={"w": 20, "slow": 8 / 60}), examples=3200, epochs=1)
    np.testing.assert_allclose(result.weights["counts"], 1, atol=1e-3)
    assert result.report["events"] == []
    assert result.report["refused"]["stale"] == result.report["workers"][2]["refused"]["stale"] == 1


def test_a_job_whose_workers_are_all_lost_waits_for_another():
    exact(job(Fault("kill", "w", at=AT), Fault("join", "w-1", at=40)))
    with pytest.raises(HetepsError, match="has not answered for 50 s"):
        exact(job(Fault("kill", "w", at=AT), timeout=50))


def spoiled(calls):
    numbers = itertools.count()

    def gradient(weights, rows):
        return {"counts": marks(weights, rows)["counts"] * (np.nan if next(numbers) in calls else 1)}

    weights = {"counts": np.zeros((8, 320))}
    return job().train(gradient, weights, 320, learning_rate=BATCH, batch_size=BATCH, correction="none")


def test_a_gradient_that_is_not_finite_is_refused_named_and_computed_again():
    result = spoiled({4, 15})
    np.testing.assert_allclose(result.weights["counts"], 1, atol=1e-3)
    named = [worker["name"] for worker in result.report["workers"] if worker["refused"]["not_finite"]]
    assert result.report["refused"]["not_finite"] == 2
    assert all(when(result.report, f"A gradient of {name} held NaN") for name in named)


def test_a_follower_that_alone_knows_of_the_end_tells_the_other():
    """It must refuse the other its vote, so it has to lead itself."""

    def run(*faults):
        return count(job(*faults, copies=2, timeout=30), examples=160, epochs=1)

    end = run().seconds
    deaf = Fault("partition", "s-2", peer="s-0", at=end - 0.005, seconds=60)
    result = run(deaf, kill := Fault("kill", "s-0", at=end + 0.008))
    assert result.report["state"] == "finished" and result.fired[deaf] and result.fired[kill]


def test_one_that_recurs_ends_the_job():
    with pytest.raises(HetepsError, match=r"counts on w-\d holds NaN or infinity.* 3 times in a row"):
        spoiled(range(4, 1000))


@pytest.mark.parametrize("victim", ["s-0", "s-1"])
@pytest.mark.parametrize("kind", ["kill", "pause", "partition"])
def test_with_copies_training_goes_on_within_5_s_and_the_copy_is_rebuilt(victim, kind):
    report, stall = exact(job(Fault(kind, victim, at=AT), copies=2))
    assert stall < 5 and AT < when(report, f"{victim} has stopped answering") < AT + 5
    assert report["copies"] == 2 and report["coordinator"] != victim


def test_a_minority_acknowledges_nothing():
    """Even with a whole shard, the old coordinator and a worker on its side."""
    shape = {"servers": {"s": {"replicas": 3}}, "workers": SHAPE["workers"]}  # too small a model to scatter
    cut = Fault("partition", ["s-0", "w-0"], at=AT, seconds=12)
    result = job(cut, shape=shape, copies=2).train(
        marks,
        {"counts": np.zeros((1, EXAMPLES))},
        EXAMPLES,
        epochs=5,
        learning_rate=BATCH,
        batch_size=BATCH,
        correction="none",
    )
    np.testing.assert_allclose(result.weights["counts"], 5, atol=1e-3)
    assert sum(bool(server["weight_bytes"]) for server in result.report["servers"]) == 1
    assert when(result.report, "s-0 has stopped answering") < when(result.report, "s-0 is back")


def test_two_servers_lost_at_once_end_the_job_and_no_weights_are_made_up():
    with pytest.raises(HetepsError, match="30 s"):
        exact(job(Fault("kill", ["s-1", "s-2"], at=AT), copies=2, timeout=30))


def test_copies_need_three_servers():
    with pytest.raises(HetepsError, match="--copies 2 needs 3 servers"):
        SimulatedCluster(servers=2, copies=2)


def test_a_restarted_server_with_no_checkpoint_ends_the_job():
    with pytest.raises(HetepsError, match="s-1 has lost its shard"):
        exact(job(Fault("kill", "s-1", at=AT), Fault("join", "s-1", at=AT + 1)))


def test_a_dead_servers_late_messages_do_not_keep_its_restart_out():
    late = Fault("duplicate", "s-1", by=1.5)
    faults = late, Fault("kill", "s-1", at=AT), Fault("join", "s-1", at=AT + 0.01)
    report = count(job(*faults, checkpoint_every=3, timeout=30), examples=EXAMPLES, epochs=1).report
    assert report["state"] == "finished"
    assert when(report, "s-1 has started again") < AT + 5


EVERYONE = ["s", "w"]
INVISIBLE = {
    "join": ({}, [Fault("join", "s-3", at=1)]),
    "drain": ({}, [Fault("drain", "s-1", at=1)]),
    "drain the first": ({}, [Fault("drain", "s-0", at=1)]),
    "a copy takes over": ({"copies": 2}, [Fault("kill", "s-1", at=1)]),
    "a copy of the first takes over": ({"copies": 2}, [Fault("kill", "s-0", at=1)]),
    "resume": ({"checkpoint_every": 0.3}, [Fault("kill", EVERYONE, at=1), Fault("join", EVERYONE, at=2)]),
}


@pytest.mark.parametrize("name", INVISIBLE)
@pytest.mark.parametrize("optimizer", ["adam", "nadam"])
def test_one_worker_ends_with_the_same_weights_as_without_the_fault(name, optimizer):
    """So the optimizer's slots, its scalars and its clock have all moved along."""
    shape, (settings, faults) = SHAPE | {"workers": {"w": {}}}, INVISIBLE[name]
    plain, disturbed = (
        job(*given, shape=shape, speed=200, **settings).train(*regression(), 200, optimizer, batch_size=16, epochs=3)
        for given in ([], faults)
    )
    assert all(disturbed.fired.values()) and disturbed.report["events"]
    # After a kill, one gradient is computed again, on weights that some shards have already stepped.
    np.testing.assert_allclose(disturbed.weights["w"], plain.weights["w"], rtol=0, atol=5e-6 * ("copy" in name))


@pytest.mark.parametrize("name", ["join", "drain", "drain the first", "resume"])
def test_sync_mode_ends_with_the_same_weights_too(name):
    (settings, faults), arguments = INVISIBLE[name], {"batch_size": 24, "epochs": 6, "mode": "sync"}
    plain, disturbed = (
        job(*given, **settings).train(*regression(), 200, "adam", **arguments) for given in ([], faults)
    )
    assert all(disturbed.fired.values()) and disturbed.report["events"]
    np.testing.assert_allclose(disturbed.weights["w"], plain.weights["w"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("fault", [Fault("kill", "w-1", at=AT), Fault("kill", "s-0", at=AT)], ids=["worker", "server"])
def test_sync_mode_covers_every_example_after_a_death(fault):
    result = count(job(fault, copies=2), "sync", examples=EXAMPLES, epochs=1)
    assert set(result.report["epochs"][0]["examples_by_shard"]) == {EXAMPLES}
    assert (result.weights["counts"] > 0).all() and (result.weights["counts"].round() == 1).mean() > 0.98


def test_a_handover_survives_a_lost_message():
    lost = Fault("drop", "s-0", peer=["s-1", "s-2"], op="follow", at=1, seconds=0.5)
    assert exact(job(Fault("drain", "s-0", at=1), lost))[0]["coordinator"] != "s-0"


def test_a_new_coordinator_has_the_cluster_files_settings():
    shape = {
        "servers": {"s": {"replicas": 3, "bandwidth": "1Gbit", "memory": "2Gi", "cpu": "500m"}},
        "workers": {"w": {"replicas": 2, "batch_size": 8, "env": {"A": "1"}}, "spare": {"replicas": 0, "speed": 2}},
    }
    report, _ = exact(job(Fault("kill", "s-0", at=AT), shape=shape, copies=2))
    assert [(server["bandwidth"], server["memory"]) for server in report["servers"][1:]] == [(1e9, 2 << 30)] * 2
    assert [worker["batch_size"] for worker in report["workers"]] == [8, 8]


def test_a_misspelt_operation_is_refused():
    with pytest.raises(HetepsError, match="Did you mean 'push'"):
        Fault("drop", op="psuh")


def test_workers_that_queue_at_a_slow_server_are_not_taken_for_lost():
    crowd = SimulatedCluster(workers=16, speed=1000, apply_seconds=1.0)
    result = count(crowd, examples=640, epochs=1)
    np.testing.assert_allclose(result.weights["counts"], 1, atol=1e-3)
    assert result.report["events"] == []
    assert result.seconds < 2 * (640 / BATCH + 2 * 16)  # the pushes and pulls, and fewer than as many again resent


def test_copies_are_rebuilt_even_while_the_shards_cannot_agree():
    """The only worker has a push at some shards and not at others, and then stalls. A second server then dies."""
    shape = {"servers": {"s": {"replicas": 4, "share": 1}}, "workers": {"w": {}}}
    faults = [
        Fault("drop", "w-0", peer="s-2", op="push", at=AT, seconds=3),
        Fault("pause", "w-0", at=AT + 1, seconds=12),
        Fault("kill", "s-1", at=AT + 2),
        Fault("kill", "s-3", at=AT + 9),
    ]
    report, _ = exact(job(*faults, shape=shape, copies=2, speed=200))
    assert when(report, "stay where they are for now, each with a copy") < AT + 9
