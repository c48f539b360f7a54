"""`heteps simulate` in local and auto mode, against the simulator with a model of the full size."""

import numpy as np
import pytest

from heteps import HetepsError
from heteps.optimizers.outer import Outer
from heteps.testing import SimulatedCluster
from tests.prediction.commands import LAB, forecast, gains, printed

PARAMETERS = 60_000


def both(mode, crossing, step=0.1, steps=40, cards=None):
    """The forecast for workers at 10:9:5, the real job's report, and the examples a second of its second epoch.

    The model crosses a link in `crossing` steps of the fastest worker, or so many times faster as `cards` says.
    """
    speed = {f"worker-{index}": 32 / step * part for index, part in enumerate([1, 0.9, 0.5])}
    rate = 32 * PARAMETERS / (crossing * step)
    bandwidth = {name: f"{rate * times:.0f}bit" for name, times in {"*": 1, **(cards or {})}.items()}
    flags = [
        f"--{flag} {n}={v}" for flag, by in {"speed": speed, "bandwidth": bandwidth}.items() for n, v in by.items()
    ]
    job = f"--servers 2 --workers 3 --parameters {PARAMETERS} --mode {mode} --steps {steps} --no-what-if"
    found, ends = forecast(" ".join([job, *flags])), []
    examples = found["epoch"]["examples"]
    whole = SimulatedCluster(servers=2, workers=3, speed=speed, bandwidth=bandwidth, jitter=0.1).train(
        lambda weights, rows: weights,
        {"w": np.ones(PARAMETERS, "float32")},
        examples,
        epochs=2,
        mode=mode,
        observe=lambda weights, examples, seconds: ends.append(seconds),
    )
    return found, whole.report, examples / (ends[1] - ends[0])


@pytest.mark.parametrize(("crossing", "step"), [(0.1, 0.1), (10, 0.1), (50, 0.1), (10, 0.003), (10, 1)])
def test_the_scale_model_takes_as_long_as_the_job_at_its_real_size(crossing, step):
    found, report, rate = both("local", crossing, step)
    assert found["examples_per_second"] == pytest.approx(rate, rel=0.05)
    assert found["speedup"] == pytest.approx(report["speedup"], rel=0.1)


def test_bytes_follow_the_measured_links():
    found, report, rate = both("local", 10, cards={"server-1": 0.25})
    sizes = [server["push_bytes"] for server in found["servers"]]
    assert sizes == [server["weight_bytes"] for server in report["servers"]]
    assert sizes[0] > 2 * sizes[1]
    assert found["examples_per_second"] == pytest.approx(rate, rel=0.05)


@pytest.mark.parametrize(("crossing", "mode"), [(0.1, "async"), (2, "local")])
def test_auto_mode_chooses_as_the_job_does_and_for_its_reason(crossing, mode):
    found, report, _ = both("auto", crossing, steps=5)
    assert (found["mode"], found["mode_reason"]) == (mode, report["mode_reason"])


def test_servers_need_room_for_the_outer_rule_and_the_bases_and_not_for_the_optimizer(cluster):
    """The weights are 4 MB, and each of two workers has a base, and three fragments on their way.

    A fragment has at most 3/16 of the model. It takes a change and a reply, and all may be unpacked at once.
    """
    needed = 4 * (1 + len(Outer().slots) + 2 + 2 * 3 * 2 * 3 / 16 + 1)

    def fits(memory, mode):
        file = cluster(servers={"server": {"memory": f"{memory}MB"}}, workers={"worker": {"replicas": 2}})
        return forecast(f"{file} --parameters 1M --optimizer sgd --mode {mode} --steps 1 --no-what-if")["mode"]

    assert (fits(needed - 1, "async"), fits(needed + 1, "local")) == ("async", "local")
    with pytest.raises(HetepsError, match="does not fit"):
        fits(needed - 1, "local")


def test_every_worker_takes_the_reference_batch_and_its_speed_shows_in_its_steps():
    found = forecast(f"--cluster {LAB} --batch-size 64 --step-seconds 0.5 --mode local --steps 20 --no-what-if")
    assert [worker["batch_size"] for worker in found["workers"]] == [64, 64, 64]
    assert [w["examples_per_second"] for w in found["workers"]] == pytest.approx([160, 144, 80], rel=0.1)


def test_a_longer_epoch_spreads_the_cost_of_its_end():
    job = "--workers 2 --parameters 25M --bandwidth 1Gbit --step-seconds 0.1 --jitter 0 --mode local --no-what-if"
    short, long = forecast(f"{job} --steps 20"), forecast(f"{job} --steps 80")
    assert long["epoch"]["examples"] == 80 * 2 * 32
    assert long["epoch"]["end_seconds"] == pytest.approx(short["epoch"]["end_seconds"], rel=0.1)
    assert 1.6 < short["epoch"]["end_seconds"] < 2.2  # two workers pull 100 MB through one card
    text = printed(f"{job} --steps 20").stdout
    assert "assumed to be 1,280 examples (set by --steps)" in text
    assert "longer epochs would help" in text
    assert "examples a second overstate" in text


def test_messages_do_not_grow_with_the_bytes_or_the_seconds():
    def messages(arguments):
        return forecast(f"--servers 2 --workers 3 --mode auto --no-what-if --steps 10 {arguments}")["messages"]

    small = messages("--parameters 1M --step-seconds 1 --bandwidth 1Mbit")
    assert messages("--parameters 10B --step-seconds 600 --bandwidth 20Mbit") < 1.5 * small
    assert messages("--parameters 10B --step-seconds 0.01 --bandwidth 1Mbit") < 3 * small


def test_another_worker_shares_the_same_epoch_and_may_only_lengthen_its_end():
    job = "--workers 4 --parameters 25M --bandwidth 1Gbit --step-seconds 0.1 --mode local --steps 10"
    found = forecast(job)
    assert gains(found)["worker"] < -0.05 and gains(found)["server"] > 0.3
    assert "Another worker would not help" in printed(job).stdout


def test_a_ninth_worker_is_not_advised_in_local_mode():
    job = "--workers 8 --servers 4 --parameters 1M --bandwidth 1Gbit --step-seconds 0.1 --mode local --steps 30"
    assert gains(forecast(job))["worker"] > 0.08
    assert "Another worker would not help at equal quality" in printed(job).stdout


def test_a_worker_that_adds_examples_and_no_quality_is_not_advised():
    job = "--workers 3 --parameters 25M --bandwidth 6Gbit --step-seconds 0.1 --jitter 0 --mode local --steps 12"
    assert gains(forecast(job))["worker"] > 0.03
    assert "Another worker would not help at equal quality" in printed(job).stdout
