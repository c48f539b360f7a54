"""What heteps says and chooses where Keras, or the back end that it is set to, is not installed."""

import json
import os
import sys

import pytest

import heteps
from heteps.cli.options import check_model
from heteps.config import installed


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def with_only(packages, variable="", in_file=None):
        monkeypatch.setattr(installed, "find_spec", lambda name: name in packages.split() or None)
        monkeypatch.delitem(sys.modules, "keras", raising=False)
        monkeypatch.setenv("KERAS_BACKEND", variable)
        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        if in_file:
            (tmp_path / "keras.json").write_text(json.dumps({"backend": in_file}))

    return with_only


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ([""], r"needs TensorFlow. Install the extra heteps\[tensorflow\] \(.*\)\. "),
        (["keras torch jax"], "needs TensorFlow.*, or set KERAS_BACKEND=torch or KERAS_BACKEND=jax"),
        (["jax"], r"or install heteps\[keras\] and set KERAS_BACKEND=jax"),
        (["torch", "torch"], r"needs Keras. Install the extra heteps\[keras\]"),
        (["", "jax"], r"needs JAX. Install the extra heteps\[keras,jax\]"),
        (["keras jax", "", "torch"], r"needs PyTorch. Install the extra heteps\[torch\].*KERAS_BACKEND=jax"),
        (["keras torch", "jax", "torch"], "needs JAX"),
    ],
)
def test_the_error_says_what_to_install_or_set(machine, setup, advice):
    machine(*setup)
    with pytest.raises(ImportError, match=advice):
        heteps.Strategy  # noqa: B018


@pytest.mark.parametrize(("in_file", "chosen"), [(None, "torch"), ("tensorflow", "torch"), ("jax", "jax")])
def test_a_command_takes_an_installed_back_end(machine, tmp_path, in_file, chosen):
    machine("keras torch jax", "", in_file)
    check_model(tmp_path, "Reading")
    assert installed.configured() == chosen


def test_a_command_obeys_the_variable(machine, tmp_path):
    machine("keras torch", "jax")
    with pytest.raises(heteps.HetepsError, match="Reading a Keras model needs JAX"):
        check_model(tmp_path, "Reading")
    assert os.environ["KERAS_BACKEND"] == "jax"
