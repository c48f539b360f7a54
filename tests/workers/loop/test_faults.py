"""Real processes under `heteps run`, of which a worker, a server and then all are killed."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.counting_loops import BATCH, EPOCHS, EXAMPLES, SCRIPT, STEPS, computed, results
from tests.support.keras_jobs import heteps

pytestmark = pytest.mark.long

RUN = ("run", "--checkpoint-dir=saved", "--checkpoint-every=0.2", "--report=report.json")


@pytest.mark.parametrize(
    ("framework", "workers", "disasters"),
    [("torch", 2, ("worker", "server", "job")), ("jax", 1, ("job",))],
)
def test_a_resumed_job_skips_what_is_done(framework, workers, disasters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two.yaml").write_text(
        f"servers: {{server: {{replicas: 2, share: 1}}}}\nworkers: {{w: {{replicas: {workers}}}}}"
    )
    first = heteps(*RUN, "--cluster=two.yaml", SCRIPT, framework, ".", *disasters, check=False)
    assert first.returncode == -signal.SIGKILL, first.stderr
    assert all(Path(disaster).exists() for disaster in disasters)
    assert ("The job goes back" in first.stderr) == ("server" in disasters)
    before = computed()
    assert [epoch for epoch, _ in before].count(0) == EXAMPLES // BATCH  # a restarted worker has computed none again
    assert len({process for _, process in before}) >= workers + ("worker" in disasters)
    assert "resumes from checkpoint-" in heteps(*RUN, "--workers=2", SCRIPT, framework, ".").stderr

    one, other = results(tmp_path)
    assert one == other
    assert (one["steps"], one["mean"]) == ([STEPS, STEPS], EPOCHS - 1)
    report, extra = json.loads(Path("report.json").read_text()), np.array(one["counts"]) - EPOCHS
    again = [epoch for epoch, _ in computed()[len(before) :]]
    assert min(again) > 0 and BATCH * len(again) == sum(worker["examples"] for worker in report["workers"])
    assert [epoch["examples"] for epoch in report["epochs"]] == [EXAMPLES] * EPOCHS
    assert extra.min() >= 0 and extra.sum() <= 2 * report["inexact_examples"]
    assert report["inexact_examples"] <= (EXAMPLES // 2 if "worker" in disasters else 0)

    heteps("export", "saved")
    (exported,) = load_file("weights.safetensors").values()
    assert exported.tolist() == one["counts"]
