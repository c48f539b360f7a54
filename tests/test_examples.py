"""Each example learns, on the cluster that its docstring names."""

import gzip
import re
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.support.keras_jobs import EXAMPLES, run

pytestmark = pytest.mark.long


def accuracy(job):
    assert all(worker["pushes"] for worker in job.report["workers"])
    (found,) = re.findall(r"accuracy ([\d.]+)%", job.output)
    return float(found)


def test_cnn_with_callbacks(tmp_path):
    assert accuracy(run(tmp_path, EXAMPLES / "cnn_callbacks.py", tmp_path)) > 90
    assert (tmp_path / "best.keras").exists()


def test_custom_loop(tmp_path):
    assert accuracy(run(tmp_path, EXAMPLES / "custom_loop.py")) > 85


def test_tfrecords(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "tfrecords.py", "write", tmp_path], check=True, timeout=120)
    job = run(tmp_path, EXAMPLES / "tfrecords.py", "train", tmp_path)
    assert accuracy(job) > 90
    assert {epoch["examples"] for epoch in job.report["epochs"]} == {1797}


def test_movielens_on_ratings_that_biases_cannot_explain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    tastes, pairs = random.choice([-1, 1], (2, 100)), random.integers(100, size=(8000, 2))
    lines = (f"{user}::{film}::{3 + tastes[0, user] * tastes[1, film]}::0\r\n" for user, film in pairs)
    (tmp_path / "ratings.dat").write_text("".join(lines))
    job = run(tmp_path, EXAMPLES / "movielens.py", tmp_path)
    assert float(re.findall(r"Test RMSE ([\d.]+) on 1,600", job.output)[0]) < 0.3  # biases alone give 1
    assert [table["rows"] for table in job.report["tables"]] == [100] * 4
    assert all(server["table_bytes"] for server in job.report["servers"])


def test_torch_cnn_on_digits_in_the_files_of_fashion_mnist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = load_digits(return_X_y=True)
    images = np.pad(np.kron(15 * images.reshape(-1, 8, 8), np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    for part, rows in ("train", slice(300, None)), ("t10k", slice(300)):
        for name, header, values in ("images-idx3", 16, images), ("labels-idx1", 8, labels):
            content = bytes(header) + values[rows].astype(np.uint8).tobytes()
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    job = run(tmp_path, EXAMPLES / "torch_cnn.py", tmp_path, "--epochs=8")
    assert accuracy(job) > 88
    assert all("loss" in epoch["logs"] for epoch in job.report["epochs"])
    assert (tmp_path / "cnn.pt").exists()


def test_jax_optax(tmp_path):
    assert accuracy(run(tmp_path, EXAMPLES / "jax_optax.py")) > 92
