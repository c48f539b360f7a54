"""Among shared GPUs, a PyTorch or JAX worker takes its own. The frameworks' GPUs are stand-ins."""

import jax
import pytest
import torch

from heteps.workers.jax import gpu as jax_gpu
from heteps.workers.torch import gpu as torch_gpu

# What the worker is marked to have of the GPUs 4, 5 and 6, the script's own choice, and the device afterwards
CASES = pytest.mark.parametrize(("own", "chosen", "expected"), [("6", None, 2), ("6", 1, 1), (None, None, None)])


@pytest.fixture(autouse=True)
def shared(monkeypatch, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    if own:
        monkeypatch.setenv("HETEPS_DEVICES", f"nvidia={own}")


@CASES
def test_pytorch(monkeypatch, chosen, expected):
    current = [chosen]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current[-1] is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    torch_gpu.keep_to_own_gpu()
    assert current[-1] == expected


@CASES
def test_jax(monkeypatch, chosen, expected):
    current = [chosen]
    monkeypatch.setattr(jax, "local_devices", lambda: [0, 1, 2])
    monkeypatch.setattr(jax.config, "update", lambda name, device: current.append(device))
    with jax.default_device(chosen and "cpu"):
        jax_gpu.keep_to_own_gpu()
    assert current[-1] == expected
