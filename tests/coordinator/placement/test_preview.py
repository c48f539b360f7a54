"""`heteps plan`. The oracle is the report of the job that it was asked about."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from heteps.cli.app import app
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.coordinator.placement import plan as plans
from heteps.coordinator.placement.preview import preview
from heteps.errors import HetepsError
from heteps.optimizers.adam import Adam
from heteps.protocol.layout import Variable
from heteps.protocol.messages.training import ModelSignature
from heteps.testing import SimulatedCluster

GIB = 1 << 30
WEIGHTS = {"w": np.zeros(1 << 16, np.float32)}
# The first server is full, and fuller with each further use of its memory.
UNEQUAL = {
    "servers": {
        "fast": {"memory": "1Mi", "bandwidth": "40Gbit"},
        "slow": {"memory": "16Mi", "bandwidth": "1Gbit", "replicas": 2},
    },
    "workers": {"new": {"batch_size": 16, "replicas": 2}, "old": {"batch_size": 8}},
}
SCRIPT = """
import heteps, numpy as np
with heteps.Client() as client:
    client.push(client.declare({"w": np.zeros(1 << 16, np.float32)}, "adam"))
"""


@pytest.fixture
def plan(tmp_path):
    save_file(WEIGHTS, model := tmp_path / "model.safetensors")
    (tmp_path / "cluster.yaml").write_text(json.dumps(UNEQUAL))

    def run(*flags):
        arguments = ["plan", "--cluster", str(tmp_path / "cluster.yaml"), *flags, str(model)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def assert_agree(printed, report):
    planned = json.loads(printed)
    for role in ("servers", "workers"):
        reported = {member["name"]: member for member in report[role]}
        assert planned[role] == [{key: reported[each["name"]][key] for key in each} for each in planned[role]]
        assert len(planned[role]) == len(reported)


@pytest.mark.parametrize("mode", ["async", "local", "bounded", "sync"])
@pytest.mark.parametrize(("copies", "checkpoints"), [(1, False), (1, True), (2, False), (2, True)])
def test_it_is_the_plan_of_a_simulated_job(plan, tmp_path, mode, copies, checkpoints):
    cluster = SimulatedCluster(UNEQUAL, copies=copies, checkpoint_every=60 if checkpoints else None)
    result = cluster.train(lambda weights, _: weights, WEIGHTS, 64, "adam", learning_rate=0.1, mode=mode)
    flags = ["--mode", mode, "--copies", str(copies), *["--checkpoint-dir", str(tmp_path / "saved")] * checkpoints]
    assert_agree(plan("--json", *flags), result.report)
    assert not (tmp_path / "saved").exists()


@pytest.mark.usefixtures("compiled")
def test_it_is_the_plan_of_a_real_job_with_the_same_flags(plan, commands):
    cluster, flags = commands.write("job.yaml", json.dumps(UNEQUAL)), ["--copies", "2", "--checkpoint-dir", "saved"]
    commands.heteps(
        "run", "--cluster", cluster, *flags, "--report=run.json", commands.write("job.py", SCRIPT)
    ).succeed()
    assert_agree(plan("--json", "--mode=async", *flags), json.loads((commands.folder / "run.json").read_text()))
    text = plan("--mode=async", *flags)
    assert text.count("; copy on ") == 2 and "only a copy:" in text


def test_it_refuses_the_flags_that_a_job_would(plan):
    with pytest.raises(HetepsError, match="--copies must be 1 or 2"):
        plan("--copies", "3")


def planned(size, servers, workers, **config):
    """The servers of a job that trains so many bytes of weights with Adam."""
    cluster = Cluster.model_validate({"servers": servers, "workers": {"w": {"replicas": workers}}})
    model = ModelSignature([Variable("w", (size // 4,), "float32", 4, Adam().spec())], reference=32)
    return preview(model, [], JobConfig(cluster, Deadlines(10), **config), GIB).servers


@pytest.mark.parametrize(
    ("workers", "memory"), [(1, "3.4G"), (2, "4.4G"), (3, "5.4G"), (4, "6.4G"), (6, "8.4G"), (7, "9.4G")]
)
def test_a_job_with_backups_fits_where_it_did_in_earlier_releases(workers, memory):
    servers = planned(10**9, {"s": {"memory": memory, "replicas": 3}}, workers, copies=2)
    assert sum(each.bytes for each in servers) == 6 * 10**9


@pytest.mark.parametrize("workers", [64, 1000])
def test_a_gigabyte_fits_two_servers_whatever_the_workers(workers):
    servers = planned(10**9, {"s": {"memory": "32Gi", "replicas": 2}}, workers, folder="saved")
    # Of half a gigabyte: the weights and two slots, a snapshot of them, and 8 gradients with their replies.
    assert [(each.bytes, each.buffer_bytes) for each in servers] == [(15 * 10**8, 95 * 10**8)] * 2


def test_the_buffers_of_a_group_come_before_those_of_the_shell(monkeypatch):
    monkeypatch.setenv("HETEPS_BUFFERS", "3")
    groups = {"few": {"memory": "32Gi", "env": {"HETEPS_BUFFERS": "1"}}, "usual": {"memory": "32Gi"}}
    assert [each.buffer_bytes for each in planned(GIB, groups, 64)] == [GIB, 3 * GIB]


@pytest.mark.parametrize("count", [3, 4, 5, 7])
def test_equal_servers_hold_one_backup_each(count):
    servers = planned(GIB, {"s": {"memory": "32Gi", "replicas": count}}, 8, copies=2)
    assert sorted(each.copy_on for each in servers) == [each.name for each in servers]


@pytest.mark.parametrize(("gigabytes", "fits"), [(100, True), (225, True), (260, False)])
def test_a_hundred_unequal_servers_with_copies_are_placed_in_few_attempts(monkeypatch, gigabytes, fits):
    attempts, place = [], plans.place
    monkeypatch.setattr(plans, "place", lambda *arguments: attempts.append(1) or place(*arguments))
    groups = {f"s{n}": {"memory": f"{20 + n}Gi", "bandwidth": f"{1 + n % 7}Gbit"} for n in range(100)}
    if fits:
        servers = planned(gigabytes * GIB, groups, 1000, copies=2)
        assert all(each.copy_on and each.bytes + each.buffer_bytes <= each.memory for each in servers)
    else:
        with pytest.raises(HetepsError, match="but not with a copy"):
            planned(gigabytes * GIB, groups, 1000, copies=2)
    assert len(attempts) < 50
