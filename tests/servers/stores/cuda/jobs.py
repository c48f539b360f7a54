"""Real jobs of GPU and CPU servers. `make gpu-test` runs these on hardware, and test_simulated.py without."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from heteps import Client
from heteps.config.address import Address
from heteps.optimizers import named
from heteps.optimizers.staleness import Step
from heteps.transport.admin_client import AdminClient
from tests.support.commands import DEADLINE, until

pytestmark = pytest.mark.usefixtures("simulated")

SIZE = 192
CLUSTER = "servers: {host: {share: 1}, card: {gpu: 1, share: 1}}"
SERVER = ("server", "--listen=127.0.0.1:0", "--linger=0")


class Training:
    """Adam through a job, beside Adam in this process."""

    def __init__(self):
        self.rule, self.random, self.steps = named("adam", {}), np.random.default_rng(0), 0
        self.scalars, self.state = self.rule.scalars(0), np.zeros((4, SIZE), np.float32)

    def join(self, address):
        self.admin = AdminClient("The test", [Address.parse(address)], DEADLINE)
        self.client = Client(address, timeout=DEADLINE)
        self.client.declare({"w": np.zeros(SIZE)}, "adam", learning_rate=0.1)

    def train(self):
        for gradient in self.random.normal(size=(2, SIZE)).astype(np.float32):
            step = Step(0.1, 1.0, 0.0, 0.0, self.steps)
            self.rule.apply(step, self.scalars, self.state[0], self.state[1:3], gradient, self.state[3])
            np.testing.assert_allclose(self.client.push({"w": gradient})["w"], self.state[0], rtol=2e-5, atol=2e-6)
            self.steps += 1

    def save(self, key):
        until(lambda: self.admin.save(key))

    def holders(self, **devices):
        """Wait until just these servers hold bytes."""

        def found():
            servers = status.servers if (status := self.admin.poll_status()) else ()
            return {s.name.split("-")[0]: s.device for s in servers if s.state == "joined" and s.bytes}

        until(lambda: found() == devices, lambda: str(self.admin.poll_status()))

    def close(self):
        self.client.close()
        self.admin.close()


def test_shards_move_between_gpu_and_cpu_servers_and_through_a_checkpoint(commands):
    cluster = commands.write("cluster.yaml", CLUSTER)
    saved = ("--checkpoint-dir=saved", "--report=report.json")
    first = commands.heteps(*SERVER, f"--cluster={cluster}", "--name=host-0", *saved)
    card = commands.heteps(*SERVER, f"--join={first.address}")  # it learns of its group, and its GPU, on joining
    job = Training()
    job.join(first.address)
    job.train()
    job.holders(host="cpu", card="cuda:0")
    assert "cuda:0" in commands.heteps("status", first.address).expect(r"card-0 .*\n")[0]

    assert commands.heteps("drain", first.address, "card-0").wait() == card.wait() == 0
    job.holders(host="cpu")
    job.train()

    late = commands.heteps(*SERVER, f"--join={first.address}", "--device=cuda:0", "--name=card-1")
    job.holders(host="cpu", card="cuda:0")
    job.train()
    job.save("before")
    late.process.kill()
    late = commands.heteps(*SERVER, f"--join={first.address}", "--device=cuda:0", "--name=card-1")
    until(lambda: (status := job.admin.poll_status()) and any("goes back" in event.text for event in status.events))
    job.train()
    job.holders(host="cpu", card="cuda:0")
    job.save("after")
    job.close()
    assert first.wait() == late.wait() == 0

    assert commands.heteps("export", "saved", "--output=weights.safetensors").wait() == 0
    (weights,) = load_file(commands.folder / "weights.safetensors").values()
    np.testing.assert_allclose(weights, job.state[0], rtol=2e-5, atol=2e-6)
    servers = json.loads((commands.folder / "report.json").read_text())["servers"]
    assert [(s["device"], bool(s["gpu_memory"])) for s in servers if "reason" in s] == [
        ("cpu", False),
        ("cuda:0", True),
    ]


def test_a_checkpoint_resumes_on_the_other_device(commands):
    job = Training()
    for device in ("cuda:0", "cpu", "cuda:0"):
        server = commands.heteps(*SERVER, f"--device={device}", "--name=only-0", "--checkpoint-dir=saved")
        job.join(server.address)
        job.train()
        job.holders(only=device)
        job.save(f"after {job.steps}")
        job.close()
        assert server.wait() == 0
