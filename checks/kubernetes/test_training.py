"""Checks that the rendered commands train, in pods that the real Job controller makes and the real scheduler places."""

import base64
import signal
from collections import Counter
from pathlib import Path

import pytest
import trustme

from checks.kubernetes.oracle import CLUSTER, MEMBERS, assert_spread, assert_trained, has_saved_first_epoch, script
from checks.kubernetes.training import Training
from tests.schedulers.rendering import KINDS, render
from tests.support import counting_loops

SCRIPT = script("/checkpoints")
PATIENT = ("--silence", "15", "--report", "/checkpoints/run.json")  # eleven members may have to share two cores


def held(training: Training, to: str, *flags: str) -> None:
    """Start the job, and return when every worker is in the middle of the second epoch."""
    (training.folder / "hold").write_text("2")
    training.submit(to, render(to, *PATIENT, *flags, script=SCRIPT).stdout)
    training.until(lambda: all((training.folder / f"{name}.held").exists() for name in CLUSTER.worker_members))


def started_again(training: Training) -> dict[str, int]:
    return {member: count - 1 for member, count in Counter(run.member for run in training.runs).items() if count > 1}


@pytest.mark.parametrize("to", KINDS)
def test_a_job_outlives_a_worker_and_its_end_removes_the_servers(training: Training, to: str) -> None:
    held(training, to)
    nodes = {run.member: run.node for run in training.runs}
    assert sorted(nodes) == sorted(MEMBERS)
    # How they spread over those nodes depends on which workers had been placed by then.
    assert {nodes[f"beside-gpu-{n}"] for n in range(3)} <= {nodes["new-0"], nodes["new-1"]}
    assert sorted(nodes[f"cpu-node-{n}"] for n in range(5)) == [f"cpu-{n}" for n in range(5)]

    _, victim = training.pod_of("new-0")
    victim.container.signal(signal.SIGKILL)
    training.until(lambda: victim.reported)
    (training.folder / "new-0.held").unlink()
    training.until((training.folder / "new-0.held").exists)
    (training.folder / "hold").unlink()

    assert training.finish() == "succeeded", training.describe()
    assert started_again(training) == {"new-0": 1}
    assert [run.container.code for run in training.runs if run is not victim] == [0] * len(MEMBERS), training.describe()
    assert_trained(training.folder)
    assert_spread(training.folder / "run.json")
    assert list(training.folder.glob("checkpoint-*/manifest.json"))


def test_a_worker_that_is_replaced_only_after_the_end_fails_nothing(training: Training) -> None:
    held(training, "jobset")
    training.namespace.kubectl("kubectl cordon --selector=kubernetes.io/hostname").check_returncode()
    try:
        training.pod_of("old-0")[1].container.signal(signal.SIGKILL)
        (training.folder / "hold").unlink()
        training.until(lambda: sum(run.reported for run in training.runs) == len(MEMBERS) - 1)  # one lingers
    finally:
        training.namespace.kubectl("kubectl uncordon --selector=kubernetes.io/hostname").check_returncode()
    assert training.finish() == "succeeded", training.describe()
    assert "has nothing to do" in training.runs[-1].container.log.read_text()
    assert_trained(training.folder)


@pytest.mark.parametrize("flags", [(), ("--copies", "2")], ids=["checkpoints", "copies"])
@pytest.mark.parametrize("to", ["jobset", "tfjob"])
def test_a_killed_first_server_comes_back_at_another_address(
    training: Training, to: str, flags: tuple[str, ...]
) -> None:
    held(training, to, "--checkpoint-every", "2", *flags)
    folder = training.folder
    training.until(lambda: has_saved_first_epoch(folder))  # so the server's death loses no update
    training.pod_of("beside-gpu-0")[1].container.signal(signal.SIGKILL)
    training.until(lambda: started_again(training) and training.runs[-1].ready)
    if not flags:
        training.until(lambda: "The job goes back" in training.runs[-1].container.log.read_text())
    (folder / "hold").unlink()
    assert training.finish() == "succeeded", training.describe()
    assert started_again(training) == {"beside-gpu-0": 1}
    assert_trained(folder)


def test_under_tls_an_evicted_server_drains(training: Training) -> None:
    authority = trustme.CA()
    issued = authority.issue_cert("lab")
    files = {"ca.crt": authority.cert_pem, "tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    data = {name: base64.b64encode(blob.bytes()).decode() for name, blob in files.items()}
    training.namespace.call("POST", "secrets", body={"metadata": {"name": "keys"}, "data": data})
    held(training, "jobset", "--tls-secret", "keys")
    pod, victim = training.pod_of("cpu-node-1")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    training.namespace.call("POST", "pods", f"{pod}/eviction", eviction)
    training.until(lambda: victim.reported)
    (training.folder / "hold").unlink()
    assert (training.finish(), victim.container.code) == ("succeeded", 0), training.describe()
    assert_trained(training.folder)


@pytest.mark.parametrize("to", ["jobset", "tfjob"])
def test_an_error_of_the_script_fails_the_job_and_restarts_nobody(training: Training, to: str) -> None:
    (training.folder / "raise").touch()
    training.submit(to, render(to, *PATIENT, script=SCRIPT).stdout)
    assert training.finish() == "failed", training.describe()
    assert not started_again(training)
    assert any("ValueError: a mistake in the script" in run.container.log.read_text() for run in training.runs)


@pytest.mark.parametrize("framework", counting_loops.FRAMEWORKS)
def test_other_frameworks_train(training: Training, framework: str, tmp_path: Path) -> None:
    (cluster := tmp_path / "two.yaml").write_text("name: lab\nservers: {s: {}}\nworkers: {w: {replicas: 2}}\n")
    script = ["counting_loops.py", framework, "/checkpoints"]
    training.submit(KINDS[0], render(KINDS[0], *PATIENT, cluster=cluster, script=script).stdout)
    assert training.finish() == "succeeded", training.describe()
    counting_loops.assert_counted(training.folder, 2)
