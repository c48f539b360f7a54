"""The speed-up, the warnings and the advice of `heteps simulate`."""

import pytest

from tests.prediction.commands import forecast, printed

SLOW = "--servers 3 --workers 3 --parameters 25M --bandwidth 1Gbit --step-seconds 0.1 --steps 10"
FAST = "--workers 3 --parameters 10k --step-seconds 0.1 --steps 10"


def test_the_speedup_is_over_the_fastest_worker_with_its_overhead():
    found = forecast("--workers 2 --parameters 1k --speed 160 --speed worker-1=320 --overhead 0.1 --no-what-if")
    assert found["speedup"] == pytest.approx(found["examples_per_second"] / 160)


def test_a_slow_network_brings_a_warning_and_points_to_local_mode_and_not_to_more_workers():
    text = printed(SLOW).stdout
    assert "Speed-up: 0.17 times" in text
    assert "Warning: the job would be slower" in text
    assert "--mode local" in text
    assert "Another worker would not help" in text


def test_a_healthy_job_gets_no_advice():
    text = printed(FAST).stdout
    assert [words for words in ("Warning", "--mode local", "would not help", "equal quality") if words in text] == []


@pytest.mark.parametrize(
    "job",
    [
        "--workers 4 --parameters 3M --apply-rate 1e8 --steps 10",
        "--workers 6 --parameters 1k --step-seconds 0.1 --mode bounded --max-staleness 0 --steps 10",
    ],
)
def test_local_mode_is_not_advised_where_the_network_is_not_the_limit(job):
    found = forecast(f"{job} --no-what-if")
    assert found["speedup"] < found["local_speedup_limit"] / 2
    assert "--mode local" not in printed(f"{job} --no-what-if").stdout


def test_auto_mode_says_what_it_chose_and_why():
    text = printed(f"{SLOW} --mode auto --no-what-if").stdout
    assert "local mode\nTraining in local mode, since an exchange of the 95.37 MiB" in text
    assert "--mode local" not in text
