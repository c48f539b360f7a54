"""Members as Kubernetes starts and stops them, as processes. `make kubernetes-check` has the real controller."""

import signal

import numpy as np
import pytest

from heteps import Client
from heteps.errors import HetepsError
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.files import DeliverFile
from heteps.servers.checkpoints.deliveries import Deliveries
from tests.schedulers.test_detection import tf_config
from tests.schedulers.test_whole_jobs import free_addresses
from tests.support import counting
from tests.support.commands import until

EVALUATING = """
import pathlib, heteps
with heteps.Client() as client:
    client.declare({"w": [0.0]})
    pathlib.Path("own/score").write_text("0.9")
    print("scored", flush=True)
    list(client.batches(3))
"""


class Pods:
    def __init__(self, commands, *flags, servers):
        self.addresses = ",".join(free_addresses(servers))
        self.commands, self.flags = commands, ("--servers", str(servers), "--workers", "1", "--linger", "60", *flags)

    def start(self, name, folder, *script, **variables):
        variables |= {"HETEPS_NAME": name, "HETEPS_ADDRESS": self.addresses, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        return self.commands.heteps("node", *self.flags, "--checkpoint-dir", folder, *(script or ["-"]), env=variables)


@pytest.mark.long
def test_after_the_first_server_is_evicted_the_one_that_took_over_resumes(commands, compiled):
    pods = Pods(commands, servers=2)
    commands.write("hold", "2")
    commands.write("pace", "0")
    first, second = (pods.start(f"server-{index}", "saved") for index in range(2))
    worker = pods.start("worker-0", "saved", counting.SCRIPT)
    worker.until((commands.folder / "worker-0.held").exists, "the second epoch")
    first.process.send_signal(signal.SIGTERM)
    assert first.wait() == 143, first  # with 0 Kubernetes would never replace it
    second.process.send_signal(signal.SIGTERM)  # it has nobody to drain to, and writes a checkpoint
    assert second.wait() == 143, second
    pods.start("server-1", "saved").expect("goes back")
    (commands.folder / "hold").unlink()
    worker.succeed()
    counting.assert_counted(counting.final_counts(commands.folder), counting.EPOCHS)


def test_what_a_worker_saves_reaches_the_first_servers_own_folder(commands, compiled):
    pods = Pods(commands, "--unshared", servers=1)
    commands.write("own/pace", "0")
    commands.write("own/deep/empty", "")
    (commands.folder / "own/large").write_bytes(content := np.random.default_rng(0).bytes(20_000_001))
    pods.start("server-0", "claim")
    pods.start("worker-0", "own", counting.SCRIPT, "1", "16", "own").succeed()
    counting.assert_counted(counting.final_counts(claim := commands.folder / "claim"), 1)
    assert (claim / "large").read_bytes() == content and (claim / "deep/empty").read_bytes() == b""
    until(lambda: list(claim.glob("checkpoint-*")))


def test_what_an_evaluator_saves_reaches_it_too(commands, compiled):
    pods = Pods(commands, "--unshared", servers=1)
    commands.write("own/score", "")
    pods.start("server-0", "claim")
    task = tf_config({"ps": [pods.addresses], "worker": ["w:1"]}, "evaluator", 0)
    with Client(pods.addresses, name="worker-0") as client:
        client.declare({"w": [0.0]})
        evaluator = pods.start("", "own", commands.write("evaluate.py", EVALUATING), **task)
        evaluator.expect("scored")
    evaluator.succeed()
    assert (commands.folder / "claim/score").read_text() == "0.9"


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "warns"), [("aab", True), ("abc", False)])
def test_copies_whose_servers_are_mostly_on_one_node_get_a_warning(nodes, warns, commands, compiled):
    pods = Pods(commands, "--copies", "2", "--linger", "0", servers=3)
    servers = [pods.start(f"server-{index}", "saved", HETEPS_NODE=node) for index, node in enumerate(nodes)]
    commands.write("pace", "0.05")
    pods.start("worker-0", "saved", counting.SCRIPT, "1", HETEPS_NODE="b").succeed()
    servers[0].succeed()
    assert ("server-0, server-1 are on one node, a," in servers[0].err) == warns, servers[0]


@pytest.mark.parametrize("path", ["../out", "/out", "", "checkpoint-00000001/manifest.json", "heteps.journal"])
def test_a_delivery_stays_within_the_folder_and_off_the_checkpoints(path, tmp_path):
    with pytest.raises(HetepsError):
        Deliveries(tmp_path).put(Request(DeliverFile(path, "u", 0, 0)))
    assert not list(tmp_path.iterdir())
