"""Files that the release wrote still open, and its checkpoints resume to the result of an uninterrupted job."""

import html
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import heteps
from heteps.coordinator import saved_job
from heteps.optimizers.staleness import Step
from tests.compatibility import RELEASED, jobs, surface
from tests.support import counting

CHECKPOINTS = RELEASED / "checkpoints"


def resumed(commands, kind, *arguments):
    shutil.copytree(CHECKPOINTS / kind, commands.folder / "saved")
    report = jobs.finish(commands, jobs.start(commands, *arguments))
    assert report["checkpoints"]["resumed_from"] == max((CHECKPOINTS / kind).glob("checkpoint-*")).name
    return report


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(("servers", "workers"), [(2, 2), pytest.param(1, 3, marks=pytest.mark.long)])
def test_a_client_job_resumes_in_mid_epoch(commands, servers, workers):
    jobs.printed(commands, "export", CHECKPOINTS / "client")
    (before,) = load_file(commands.folder / "weights.safetensors").values()
    assert set(before.round().flat) == {1, 2}
    commands.write("pace", "0")
    report = resumed(commands, "client", f"--servers={servers}", f"--workers={workers}", *jobs.COUNTING)
    counting.assert_counted(counting.final_counts(commands.folder), counting.EPOCHS)
    left = counting.EPOCHS * counting.EXAMPLES - before[0].round().sum()
    assert sum(worker["examples"] for worker in report["workers"]) == left


@pytest.mark.parametrize("kind", ["fit", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("loop", "tables"))])
def test_a_keras_job_resumes_in_mid_epoch(commands, kind):
    report = resumed(commands, kind, jobs.KERAS_SCRIPT, kind)
    jobs.assert_same_arrays(jobs.arrays(commands.folder / "result.npz"), jobs.arrays(CHECKPOINTS / f"{kind}.npz"))
    assert 2 * 8 < report["workers"][0]["pushes"] < 3 * 8  # two epochs of 8 steps, and the rest of the third


@pytest.mark.long
def test_a_keras_job_resumes_on_a_fleet(commands):
    resumed(commands, "fit", "--workers=2", jobs.KERAS_SCRIPT, "fit")
    found, alone = (jobs.arrays(path)["loss"] for path in (commands.folder / "result.npz", CHECKPOINTS / "fit.npz"))
    np.testing.assert_allclose(found[:2], alone[:2], rtol=1e-5)
    assert found[-1] < alone[1]


def test_a_fleets_clock_resumes_with_the_memory_that_its_momentum_had():
    (state,) = (CHECKPOINTS / "client").glob("*/state.msgpack")
    (clock,) = saved_job.load("It", state.read_bytes()).shard.clocks
    step = Step(0.1, 1.0, 0.0, clock.lag, grown=clock.grown)
    assert clock.lag > 0.5
    assert 1 / (1 - step.keep(0.9)) == pytest.approx(10 + 10 * clock.lag)


def test_a_saved_model_with_a_table_predicts_the_same():
    import keras

    expected = jobs.arrays(CHECKPOINTS / "tables.npz")
    model = keras.saving.load_model(RELEASED / "tables.keras", custom_objects={"heteps>Embedding": heteps.Embedding})
    np.testing.assert_allclose(model.predict(expected["keys"], verbose=0), expected["predictions"], atol=1e-5)


def test_a_cluster_file_gives_the_same_plan():
    found, expected = json.loads(surface.plan()), json.loads((RELEASED / "plan.json").read_text())
    for role in ("servers", "workers"):
        for member, before in zip(found[role], expected[role], strict=True):
            figures = {key: value for key, value in before.items() if key != "reason"}  # whose words may change
            assert {key: member[key] for key in figures} == figures


def test_a_report_opens(commands):
    report = json.loads((RELEASED / "report.json").read_text())
    page = html.unescape(jobs.printed(commands, "report", RELEASED / "report.json", "-o", "-"))
    assert report["bottleneck"]["text"] in page and "<svg" in page
    assert all(member["name"] in page for member in (*report["servers"], *report["workers"]))
