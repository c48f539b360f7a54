"""`heteps plan` and `heteps simulate` on a safetensors file. The oracle is a model given by its size."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from heteps.cli.app import app
from heteps.errors import HetepsError
from tests.prediction.commands import LAB, forecast, printed

WEIGHTS = 3 * 4096


def with_header(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def tensor(dtype, shape, size):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", "--json", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout), result.stderr


@pytest.fixture
def model(tmp_path):
    floats = {name: np.zeros((64, 64), name) for name in ("float16", "float32", "float64")}
    others = {"positions": np.zeros(512, "int64"), "mask": np.zeros(1024, bool)}
    save_file(floats | others, path := tmp_path / "model.safetensors", metadata={"format": "pt"})
    return path


@pytest.mark.parametrize(("given", "mode"), [("", "local"), ("--mode async --optimizer sgd", "async")])
def test_floats_are_exchanged_as_float32_and_other_tensors_not_at_all(model, given, mode):
    found = forecast(f"{model} {given} --workers 2 --steps 20 --no-what-if")
    assert (found["mode"], found["push_bytes"]) == (mode, 4 * WEIGHTS)
    assert found == forecast(f"--parameters {WEIGHTS} --mode {mode} --workers 2 --steps 20 --no-what-if")


@pytest.mark.parametrize(
    ("given", "arrays", "said"),
    [
        ("", 2, "assuming local mode, since PyTorch and JAX always train in local mode"),
        ("--mode local --optimizer adam", 2, "--optimizer changes nothing in local mode"),
        ("--mode async", 3, "assuming Adam on the servers"),
        ("--mode async --optimizer sgd", 2, "assuming a job on TensorFlow or the NumPy client"),
    ],
)
def test_the_plan_counts_the_servers_state_and_says_what_it_assumes(model, given, arrays, said):
    found, notes = plan(model, *given.split())
    assert found["servers"][0]["bytes"] == arrays * 4 * WEIGHTS + 8 * 512 + 1024
    assert said in notes and "all 12,288 floating-point weights" in notes


def test_in_local_mode_a_workers_speed_sizes_no_batch(model, cluster):
    given = cluster(servers={"s": {}}, workers={"a": {"speed": 3}, "b": {"speed": 1}}).split()
    local, for_servers = (plan(model, *given, "--mode", mode)[0]["workers"] for mode in ("local", "async"))
    assert [each["batch_size"] for each in local] == [32, 32] != [each["batch_size"] for each in for_servers]


def test_the_header_is_enough(tmp_path):
    (path := tmp_path / "large.safetensors").write_bytes(with_header({"w": tensor("BF16", [1 << 24], 2 << 24)}))
    assert sum(server["weight_bytes"] for server in plan(path, "--cluster", LAB)[0]["servers"]) == 4 << 24


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "it is empty"),
        (b"\x10\0\0", "ends inside its header"),
        (with_header({"w": tensor("F32", [2], 8)})[:-3], "ends inside its header"),
        (b"\xff" * 64, "its header would have"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (with_header(b"{\xff"), "header is not valid"),
        (with_header(b'{"w":' + b"[" * 100_000), "header is not valid"),
        (with_header([]), "header is not valid"),
        (with_header({"w": tensor("F32", [-2], 8)}), "header is not valid"),
        (with_header({"w": tensor("F32", [3], 8)}), "does not fit its 8 bytes"),
        (with_header({"w": tensor("F32", [1 << 50], 4 << 50)}), "'w' would have"),
        (with_header({}), "no floating-point weights"),
        (with_header({"w": tensor("I8", [8], 8), "x": tensor("F32", [0], 0)}), "no floating-point weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused(tmp_path, content, error):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(HetepsError, match=error):
        plan(path)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (".", "is a folder. Give one .* such as model.safetensors"),
        ("absent.safetensors", "There is no model absent.safetensors"),
        ("model.pt", "safetensors.torch.save_model"),
        ("model.safetensors.index.json", "a model in several files"),
        ("model.safetensors --parameters 1M", "Leave out --parameters"),
        ("model.safetensors --optimizer adan", "Did you mean 'adam'"),
    ],
)
def test_other_mistakes(model, monkeypatch, given, error):
    monkeypatch.chdir(model.parent)
    with pytest.raises(HetepsError, match=error):
        printed(given)


def test_a_plan_needs_a_mode_that_does_not_depend_on_the_links(model):
    with pytest.raises(HetepsError, match="Choose from: async, local"):
        plan(model, "--mode", "auto")
