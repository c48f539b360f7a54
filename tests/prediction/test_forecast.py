"""`heteps simulate`, against arithmetic."""

import numpy as np
import pytest

from heteps import HetepsError
from heteps.testing import SimulatedCluster
from tests.prediction.commands import LAB, forecast, gains, printed


def test_where_workers_limit_the_job_another_worker_helps_and_a_server_does_not():
    found = forecast("--workers 4 --parameters 10k --speed 320 --steps 50")
    assert found["format"] == 1
    assert found["examples_per_second"] == pytest.approx(4 * 320, rel=0.03)
    assert (found["bottleneck"]["role"], found["bottleneck"]["part"]) == ("worker", "processor")
    assert found["staleness_mean"] == pytest.approx(3, rel=0.05)
    assert gains(found) == pytest.approx({"server": 0, "worker": 0.25}, abs=0.02)


def test_where_a_card_limits_the_job_another_server_helps_and_a_worker_does_not():
    found = forecast("--workers 12 --parameters 25M --speed 320 --bandwidth server=1Gbit --jitter 1 --steps 50")
    assert found["push_bytes"] == 100_000_000
    assert 0.8 < found["examples_per_second"] / (32 * 1e9 / 8 / 100e6) < 1  # now and then all wait in one direction
    assert found["bottleneck"]["name"] == "server-0"
    assert found["bottleneck"]["part"] in ("incoming", "outgoing")
    assert gains(found) == pytest.approx({"server": 1, "worker": 0}, abs=0.15)


def test_the_slowest_server_is_named():
    found = forecast("--servers 3 --workers 8 --parameters 3M --apply-rate server-1=1e8 --no-what-if --steps 30")
    assert (found["bottleneck"]["name"], found["bottleneck"]["part"]) == ("server-1", "processor")
    assert found["examples_per_second"] == pytest.approx(32 * 1e8 / 4e6, rel=0.03)
    assert found["what_if"] == []


def test_bytes_and_batches_follow_the_cluster_file():
    found = forecast(f"--cluster {LAB} --parameters 7M --batch-size 64 --bandwidth 1Gbit --no-what-if --steps 5")
    assert [(s["push_bytes"], s["bandwidth"]) for s in found["servers"]] == [(20_000_000, 25e9), (8_000_000, 10e9)]
    assert [(w["batch_size"], w["bandwidth"]) for w in found["workers"]] == [(80, 1e9), (72, 1e9), (40, 1e9)]


def test_a_server_that_holds_nothing_does_nothing():
    found = forecast("--servers 2 --workers 2 --parameters 100 --no-what-if --steps 5")
    assert [server["busy"]["processor"] > 0 for server in found["servers"]] == [True, False]


def test_sync_waits_for_the_slowest_unless_batches_follow_measured_speed(cluster):
    def sync(group):
        file = cluster(servers={"server": {}}, workers={"fast": group, "slow": group})
        found = forecast(
            f"{file} --mode sync --batch-size 80 --parameters 1k --speed 300 --speed slow=100 --jitter 0 --no-what-if"
        )
        return found["examples_per_second"], *(worker["batch_size"] for worker in found["workers"])

    assert sync({"speed": 1}) == pytest.approx((200, 40, 40), rel=0.02)
    assert sync({}) == pytest.approx((400, 60, 20), rel=0.02)


def test_a_worker_that_is_far_slower_gets_time_to_be_measured(cluster):
    file = cluster(servers={"server": {}}, workers={"fast": {"replicas": 3}, "slow": {}})
    found = forecast(f"{file} --batch-size 64 --parameters 1k --speed 3000 --speed slow=100 --no-what-if")
    assert found["workers"][-1]["batch_size"] == 8


@pytest.mark.parametrize("mode", ["async", "bounded", "sync"])
def test_the_scale_model_takes_as_long_as_the_job_at_its_real_size(mode):
    job = f"--cluster {LAB} --parameters 70k --batch-size 72 --mode {mode} --steps 20 --no-what-if --jitter 0"
    found = forecast(f"{job} --speed new=45 --speed recent=40 --speed old=22 --bandwidth 3Mbit --apply-rate 1e6")
    speed, weights = {"new": 45, "recent": 40, "old": 22}, {"w": np.zeros(70_000, "float32")}
    whole = SimulatedCluster(LAB, speed=speed, bandwidth="3Mbit", apply_rate=1e6).train(
        lambda weights, rows: weights, weights, 20 * 72 * (1 if mode == "sync" else 3), batch_size=72, mode=mode
    )
    (epoch,) = whole.report["epochs"]
    assert found["examples_per_second"] == pytest.approx(epoch["examples"] / epoch["seconds"], rel=0.01)


def test_a_bound_is_kept_and_costs_speed():
    job = "--workers 6 --parameters 1k --step-seconds 0.1 --no-what-if --steps 20"
    free, bounded = forecast(job), forecast(f"{job} --mode bounded --max-staleness 2")
    assert bounded["staleness_max"] <= 2 < free["staleness_mean"]
    assert bounded["examples_per_second"] < 0.6 * free["examples_per_second"]


def test_a_group_with_no_members_can_be_tried(cluster):
    file = cluster(servers={"server": {}}, workers={"old": {"batch_size": 32}, "new": {"replicas": 0}})
    found = forecast(f"{file} --parameters 1k --speed old=100 --speed new=300")
    assert gains(found)["new"] == pytest.approx(3, rel=0.05)


def test_a_worker_whose_buffers_do_not_fit_is_no_gain(cluster):
    file = cluster(servers={"server": {"memory": "24MB"}})
    cases = forecast(f"{file} --parameters 1M --steps 5")["what_if"]
    assert [case["error"] and case["error"][:22] for case in cases] == [None, "The model does not fit"]
    assert "The model does not fit" in printed(f"{file} --parameters 1M --steps 5").stdout


def test_messages_grow_with_the_steps_and_not_with_their_bytes_or_seconds():
    def messages(arguments):
        return forecast(f"--servers 2 --no-what-if --steps 20 {arguments}")["messages"]

    small = messages("--workers 5 --parameters 1M --step-seconds 1")
    assert messages("--workers 5 --parameters 10B --step-seconds 600") < 1.2 * small
    assert 3 * small < messages("--workers 20 --parameters 1M --step-seconds 1") < 4.2 * small


def test_the_text_gives_the_same_answers_and_says_what_it_assumed():
    found, text = forecast(f"--cluster {LAB} --steps 10"), printed(f"--cluster {LAB} --steps 10")
    assert f"Examples a second: {found['examples_per_second']:,.0f}" in text.stdout
    assert found["bottleneck"]["name"] in text.stdout
    assert f"{gains(found)['old']:+.1%}" in text.stdout
    assert "assuming 1M parameters" in text.stderr
    assert "--step-seconds or --speed" in text.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--parameters many", "--parameters must be a count"),
        ("--parameters 0", "--parameters must be a count"),
        ("model.keras --parameters 1M", "Leave out --parameters"),
        ("absent.keras", "There is no model absent.keras"),
        ("--optimizer adamm", "There is no optimizer"),
        ("--mode synch", "Did you mean 'sync'"),
        ("--max-staleness 2", "needs mode"),
        ("--speed fast", "--speed takes a number"),
        ("--speed 1 --speed 2", "--speed is given twice"),
        ("--speed wroker=2", "Did you mean 'worker'"),
        ("--speed 5 --step-seconds 1", "--step-seconds is for workers with no --speed"),
        ("--workers 2 --speed worker-1=0.001", "worker-1 would take 32000 s"),
        ("--step-seconds 0", "--step-seconds must be"),
        ("--delay nan", "delay must be"),
        ("--bandwidth 25GB", "not clearly bits or bytes"),
        (f"--cluster {LAB} --parameters 1B", "The model does not fit"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(HetepsError, match=message):
        printed(arguments)
