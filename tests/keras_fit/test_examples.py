"""Each example learns, on the cluster that its docstring names."""

import re
import subprocess
import sys

from tests.keras_fit.cluster import EXAMPLES, run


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
