"""Jobs of `heteps run --on ray` on a real cluster. `make ray-check` runs them; `make test` does not."""

import json
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import yaml

from checks.ray import cluster
from checks.ray.cluster import Nodes
from heteps.config.address import Address
from heteps.protocol.status import to_dict
from heteps.transport.admin_client import AdminClient
from tests.support import commands as running
from tests.support import counting, counting_loops
from tests.support.commands import ROOT, TRAIN, Command, Commands, until

Json = dict[str, Any]

COUNT = counting.SCRIPT
DIGITS = str(ROOT / "examples" / "digits.py")


@pytest.fixture(scope="module")
def ray_cluster() -> Iterator[Nodes]:
    with cluster.started() as started, pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "DEADLINE", 150.0)  # two dozen processes start at once
        yield started


@pytest.fixture
def nodes(ray_cluster: Nodes) -> Iterator[Nodes]:
    yield ray_cluster
    for name in list(ray_cluster.by_name):
        ray_cluster.remove(name)


@pytest.fixture
def commands(tmp_path: Path) -> Iterator[Commands]:
    started = Commands(tmp_path)
    yield started
    started.kill()


def run(commands: Commands, nodes: Nodes, servers: Json, workers: Json, *arguments: str) -> Command:
    """Real nodes share no memory, so these must not either."""
    commands.write("lab.yaml", yaml.safe_dump({"servers": servers, "workers": workers}, sort_keys=False))
    flags = "--on", "ray", "--cluster", "lab.yaml", "--report", "run.json"
    return commands.heteps("run", *flags, *arguments, env={"RAY_ADDRESS": nodes.address, "HETEPS_LINK": "socket"})


def report(commands: Commands) -> Json:
    return dict(json.loads((commands.folder / "run.json").read_text()))


def training(job: Command) -> Json:
    """The status, once every worker has pushed."""
    with closing(AdminClient("The check", [Address.parse(job.address)], 30)) as admin:

        def pushed() -> Json | None:
            status = to_dict(admin.status())
            return status if status["state"] == "running" and all(w["pushes"] for w in status["workers"]) else None

        return until(pushed, job.__repr__)


def named(status: Json) -> dict[str, Json]:
    return {member["name"]: member for member in (*status["servers"], *status["workers"])}


def slow_down(commands: Commands, epochs: int) -> None:
    """Until `release`, steps are slow and the last epoch makes none."""
    commands.write("pace", "0.3")
    commands.write("hold", str(epochs))


def release(commands: Commands) -> None:
    commands.write("pace", "0")
    (commands.folder / "hold").unlink()


def introductions(commands: Commands) -> dict[str, list[Json]]:
    """By worker, the ranks and variables that it had at each of its starts."""
    keys = ("rank", "local_rank", "node_rank")
    return {
        name: [{key: start[key] for key in keys} | start["variables"] for start in starts]
        for name, starts in counting.starts(commands.folder).items()
    }


def assert_counted(commands: Commands, job: Command, epochs: int) -> None:
    assert job.wait() == 0, job
    assert re.search(r"(?m)^\S+ has counted", job.out), job  # a worker's output reaches the user
    counting.assert_counted(counting.final_counts(commands.folder), epochs)


def assert_gone(status: Json) -> None:
    pids = [member["pid"] for member in named(status).values()]
    until(lambda: not any(map(alive, pids)), lambda: f"Still running: {list(filter(alive, pids))}")


def alive(pid: int) -> bool:
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_unequal_groups_get_their_nodes_devices_and_ranks(commands: Commands, nodes: Nodes) -> None:
    nodes.add("gpus", cpus=4, gpus=4, pool="gpus")
    nodes.add("neuron", cpus=3, neuron_cores=4, pool="neuron")
    nodes.add("large", cpus=3, memory=8 * cluster.GIB)
    servers = {
        "big": {"cpu": 2, "memory": "6Gi", "share": 3},
        "small": {"cpu": 0.5, "memory": "256Mi", "share": 1, "node_selector": {"pool": "neuron"}},
    }
    workers = {
        "cpu": {"batch_size": 10, "cpu": 0.5, "node_selector": {"pool": "gpus"}},
        "pair": {"batch_size": 40, "gpu": 2, "cpu": 2},
        "single": {"replicas": 2, "batch_size": 20, "gpu": 1, "cpu": 0.5, "share_devices": True},
        "inf": {"replicas": 2, "batch_size": 20, "accelerators": {"neuron": 2}},
    }
    job = run(commands, nodes, servers, workers, COUNT, "3")
    assert_counted(commands, job, 3)
    members, said = named(report(commands)), {name: each for name, (each,) in introductions(commands).items()}
    assert {name: nodes.name_of(member) for name, member in members.items()} == {
        "big-0": "large",
        **dict.fromkeys(("cpu-0", "pair-0", "single-0", "single-1"), "gpus"),
        **dict.fromkeys(("small-0", "inf-0", "inf-1"), "neuron"),
    }
    assert members["big-0"]["weight_bytes"] == pytest.approx(3 * members["small-0"]["weight_bytes"], rel=0.05)
    assert [members[name]["batch_size"] for name in ("cpu-0", "pair-0", "inf-0")] == [10, 40, 20]
    assert {link for name in said for link in members[name]["links"].values()} == {"socket"}
    assert (said["pair-0"]["OMP_NUM_THREADS"], said["cpu-0"]["OMP_NUM_THREADS"]) == ("2", "1")

    gpus = {name: members[name]["devices"].pop("nvidia") for name in ("pair-0", "single-0", "single-1")}
    cores = {name: members[name]["devices"].pop("neuron") for name in ("inf-0", "inf-1")}
    assert not any(members[name]["devices"] for name in said)
    assert [len(ids) for ids in (*gpus.values(), *cores.values())] == [2, 1, 1, 2, 2]
    assert all(sorted(i for ids in kind.values() for i in ids) == list("0123") for kind in (gpus, cores))
    shared = ",".join(sorted(gpus["single-0"] + gpus["single-1"]))
    assert {name: (each["CUDA_VISIBLE_DEVICES"], each["NEURON_RT_VISIBLE_CORES"]) for name, each in said.items()} == {
        "cpu-0": ("", ""),
        "pair-0": (",".join(gpus["pair-0"]), ""),
        **dict.fromkeys(("single-0", "single-1"), (shared, "")),
        **dict.fromkeys(cores, ("", "0,1,2,3")),
    }
    order = [*sorted(gpus, key=gpus.__getitem__), "cpu-0", *sorted(cores, key=cores.__getitem__)]
    places = [(said[name]["rank"], said[name]["local_rank"], said[name]["node_rank"]) for name in order]
    assert places == [(0, 0, 0), (1, 1, 0), (2, 2, 0), (3, 3, 0), (4, 0, 1), (5, 1, 1)]
    assert_gone(report(commands))


def test_keras_trains(commands: Commands, nodes: Nodes) -> None:
    nodes.add("a", cpus=2)
    nodes.add("b", cpus=1)
    job = run(commands, nodes, {"s": {}}, {"fast": {"speed": 2}, "slow": {"speed": 1}}, DIGITS)
    assert job.wait() == 0, job
    status = report(commands)
    assert all(epoch["examples"] == epoch["size"] for epoch in status["epochs"])
    assert float(job.expect(r"Test accuracy (\S+)%")[1]) > 90
    assert (commands.folder / "digits.keras").exists()


@pytest.mark.parametrize("framework", counting_loops.FRAMEWORKS)
def test_other_frameworks_train(commands: Commands, nodes: Nodes, framework: str) -> None:
    nodes.add("a", cpus=2)
    nodes.add("b", cpus=1)
    job = run(commands, nodes, {"s": {}}, {"w": {"replicas": 2}}, counting_loops.SCRIPT, framework, ".")
    assert job.wait() == 0, job
    counting_loops.assert_counted(commands.folder, 2)


@pytest.mark.parametrize(
    ("workers", "why"),
    [
        ({"gpu": 3}, "each member of w needs 1 CPU, 3 GPU, and no node has that"),
        ({"replicas": 3, "gpu": 1}, "the members need 3 GPU in all, and the cluster has 2 GPU"),
    ],
)
def test_what_cannot_fit_is_refused(commands: Commands, nodes: Nodes, workers: Json, why: str) -> None:
    nodes.add("only", cpus=4, gpus=2)
    job = run(commands, nodes, {"s": {}}, {"w": workers}, "--timeout", "20", COUNT, "1")
    assert job.wait() == 1
    waiting, refusal = job.err.splitlines()
    assert waiting == f"heteps: the Ray cluster cannot fit the job: {why}. It waits up to 20 s for room."
    assert refusal.startswith(f"heteps: After 20 s the Ray cluster cannot fit the job: {why}.")


def test_a_node_that_comes_in_time(commands: Commands, nodes: Nodes) -> None:
    job = run(commands, nodes, {"s": {}}, {"w": {}}, COUNT, "1")
    job.expect("cannot fit the job")
    nodes.add("late", cpus=2)
    assert_counted(commands, job, 1)


def test_the_loss_of_the_coordinators_node_with_copies(commands: Commands, nodes: Nodes) -> None:
    """Each node holds a server and a worker, and nothing more. The spare one comes after the loss."""
    for name in "abc":
        nodes.add(name, cpus=3, gpus=1)
    servers = {"big": {"cpu": 2, "share": 2}, "small": {"replicas": 2, "cpu": 2, "share": 1}}
    workers = {"new": {"gpu": 1, "batch_size": 40}, "old": {"replicas": 2, "gpu": 1, "batch_size": 10}}
    slow_down(commands, 4)
    job = run(commands, nodes, servers, workers, "--copies", "2", "--silence", "15", COUNT, "4")
    before = named(training(job))
    lost = nodes.name_of(before["big-0"])
    (worker,) = (name for name in ("new-0", "old-0", "old-1") if nodes.name_of(before[name]) == lost)
    nodes.remove(lost)
    job.expect(f"{worker} was lost with its Ray actor on .*, and starts again")
    job.expect(f"{worker} waits for a Ray node that has room for 1 CPU, 1 GPU")
    nodes.add("spare", cpus=3, gpus=1)
    for name in ("big-0", worker):
        job.expect(f"{name} has started again")
    release(commands)
    assert_counted(commands, job, 4)
    status = report(commands)
    assert (status["lost_updates"], status["copies"]) == (0, 2)
    assert {nodes.name_of(named(status)[name]) for name in ("big-0", worker)} == {"spare"}
    first, second = introductions(commands)[worker]
    assert first == second
    assert_gone({"servers": before.values(), "workers": []})


def test_the_loss_of_a_node_that_nothing_replaces(commands: Commands, nodes: Nodes) -> None:
    nodes.add("stays", cpus=2, pool="stays")
    nodes.add("goes", cpus=1, gpus=1)
    workers = {"cpu": {"batch_size": 10}, "gpu": {"gpu": 1, "batch_size": 40}}
    slow_down(commands, 3)
    job = run(commands, nodes, {"s": {}}, workers, COUNT, "3")
    training(job)
    nodes.remove("goes")
    job.expect("gpu-0 waits for a Ray node")
    release(commands)
    assert_counted(commands, job, 3)
    assert [worker["state"] for worker in report(commands)["workers"]] == ["left", "lost"]
    assert not any("has not started again" in event["text"] for event in report(commands)["events"])


def test_the_loss_of_the_first_servers_node_with_checkpoints(commands: Commands, nodes: Nodes) -> None:
    nodes.add("first", cpus=1, pool="servers")
    nodes.add("workers", cpus=2, pool="workers")
    servers = {"s": {"node_selector": {"pool": "servers"}}}
    workers = {"w": {"replicas": 2, "node_selector": {"pool": "workers"}}}
    slow_down(commands, 3)
    job = run(commands, nodes, servers, workers, "--checkpoint-dir=saved", "--checkpoint-every=2", COUNT, "3")
    training(job)
    job.expect("Epoch 1 +2,048/2,048")
    nodes.add("second", cpus=1, pool="servers")
    nodes.remove("first")
    job.expect("the first server has a new address")
    release(commands)
    assert_counted(commands, job, 3)
    status = report(commands)
    assert status["checkpoints"]["resumed_from"]
    assert nodes.name_of(status["servers"][0]) == "second"
    assert sum(worker["examples"] for worker in status["workers"]) < 3 * counting.EXAMPLES


def test_a_killed_worker_starts_again_as_often_as_allowed(commands: Commands, nodes: Nodes) -> None:
    nodes.add("only", cpus=3, gpus=2)
    slow_down(commands, 3)
    job = run(commands, nodes, {"s": {}}, {"w": {"replicas": 2, "gpu": 1}}, "--max-restarts=1", COUNT, "3")
    os.kill(named(training(job))["w-1"]["pid"], signal.SIGKILL)
    job.expect("w-1 has started again")
    until(lambda: len(introductions(commands)["w-1"]) == 2)
    os.kill(named(training(job))["w-1"]["pid"], signal.SIGKILL)
    job.expect(r"w-1 was ended by signal 9 .*, and stays away")
    release(commands)
    assert_counted(commands, job, 3)
    first, second = introductions(commands)["w-1"]
    assert first == second


def test_a_scripts_error_is_shown_once(commands: Commands, nodes: Nodes) -> None:
    nodes.add("only", cpus=3)
    job = run(commands, nodes, {"s": {}}, {"w": {"replicas": 2}}, TRAIN, "1000000", "if client.rank: 1 / 0")
    assert job.wait() == 1
    assert "heteps: w-1 raised an exception" in job.err
    assert job.err.count("Traceback") == 1
    assert report(commands)["state"] == "failed"
    assert_gone(report(commands))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_member_outlives_the_command(commands: Commands, nodes: Nodes, number: signal.Signals) -> None:
    nodes.add("only", cpus=2)
    slow_down(commands, 3)
    job = run(commands, nodes, {"s": {}}, {"w": {}}, "--checkpoint-dir=saved", COUNT, "3")
    status = training(job)
    job.process.send_signal(number)
    assert job.wait() == (-number if number == signal.SIGKILL else 128 + number), job
    assert_gone(status)
    release(commands)
    assert_counted(commands, run(commands, nodes, {"s": {}}, {"w": {}}, "--checkpoint-dir=saved", COUNT, "3"), 3)
    assert report(commands)["checkpoints"]["resumed_from"]


@pytest.mark.usefixtures("ray_cluster")
def test_no_cluster_at_that_address(commands: Commands) -> None:
    with socket.socket() as deaf:  # bound, so that nothing else can listen there
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        job = commands.heteps("run", "--on", "ray", "--timeout", "10", COUNT, "1", env={"RAY_ADDRESS": address})
        assert job.wait() == 1
    assert f"heteps: Cannot join a Ray cluster at {address}" in job.err
