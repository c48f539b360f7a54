"""An epoch that a release has begun goes on in that release's order, which it had listed at any length."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file

from heteps.workers.order import MOST_LISTED
from tests.compatibility import ADAPTERS, RELEASED, jobs
from tests.compatibility.long_job import BATCH, EXAMPLES, PASSES, STEPS, counts_of

pytestmark = pytest.mark.usefixtures("compiled")

STORED = {kind: RELEASED / "long" / kind for kind in ("client", "fit")}
STORED |= {kind: ADAPTERS / "long" / kind for kind in ("loader", "torch", "jax")}


def saved_steps(folder):
    """The batches in the newest checkpoint, or 0 if that is being replaced."""
    with suppress(FileNotFoundError):
        (counts,) = load_file(max(folder.glob("checkpoint-" + "[0-9]" * 8)) / "weights.F32.safetensors").values()
        return round(float(counts.sum(dtype=np.float64)) / BATCH)
    return 0


def finish(commands, kind, *arguments):
    """Resume the job to its end. Returns the batches that it was given, and those that the release's was."""
    done = saved_steps(commands.folder / "saved")
    assert EXAMPLES > MOST_LISTED and STEPS < done < 2 * STEPS
    jobs.finish(commands, jobs.start_long(commands, kind, *arguments))
    found = (commands.folder / "batches.txt").read_text().split()
    assert len(found) == PASSES * STEPS - done
    np.testing.assert_array_equal(np.load(commands.folder / "counts.npy"), PASSES * counts_of(np.arange(EXAMPLES)))
    expected = STORED[kind].with_suffix(".txt").read_text().split()[done : 2 * STEPS]
    return found[: len(expected)], expected


@pytest.mark.parametrize("kind", ["client", *(pytest.param(kind, marks=pytest.mark.long) for kind in list(STORED)[1:])])
def test_it_resumes_in_that_order_also_from_a_later_checkpoint(commands, kind):
    saved = shutil.copytree(STORED[kind], commands.folder / "saved")
    first, batches, is_local = saved_steps(saved), commands.folder / "batches.txt", kind not in ("client", "fit")
    # A worker in local mode pushes only once a second. `fit` goes on into the next epoch of the pass.
    commands.write("hold", "6 0.4" if is_local else "6 0")
    job = jobs.start_long(commands, kind)
    least = first + (1 if is_local else 6)
    job.until(lambda: (commands.folder / "held").exists() and saved_steps(saved) >= least, "a checkpoint", jobs.SECONDS)
    commands.kill()
    assert batches.read_text().split() == STORED[kind].with_suffix(".txt").read_text().split()[first : first + 6]
    for leftover in (batches, commands.folder / "hold", *(commands.folder / "temporary").iterdir()):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    found, expected = finish(commands, kind)
    assert found == expected


@pytest.mark.parametrize("kind", ["torch", pytest.param("jax", marks=pytest.mark.long)])
def test_several_workers_resume_in_that_order(commands, kind):
    shutil.copytree(STORED[kind], commands.folder / "saved")
    found, expected = finish(commands, kind, "--workers=2")
    assert sorted(found) == sorted(expected)
