"""Real workers agree on what an unseeded script draws, draw apart while they train, and stop if their data differs."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import temporary_commands
from tests.support.counting import assert_counted

pytestmark = pytest.mark.long
EPOCHS, SECONDS = 2, 500


@pytest.fixture(scope="module")
def workers():
    with temporary_commands() as commands:
        commands.heteps("run", "--workers=2", str(Path(__file__).with_name("unseeded_workers.py"))).succeed(SECONDS)
        return [json.loads((commands.folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("script", ["unseeded", "seeded"])
def test_workers_draw_alike_before_and_after_a_fit(workers, script):
    one, other = ([*worker[f"{script} before"], *worker[f"{script} after"]] for worker in workers)
    assert one == other and len(set(one)) == 8


@pytest.mark.parametrize(
    "where", ["unseeded", "seeded", "unseeded in hooks", "seeded in hooks", "loop in steps", "own part"]
)
def test_no_number_is_drawn_twice_in_training(workers, where):
    assert all(worker[where] for worker in workers)
    drawn = np.concatenate([worker[where] for worker in workers])
    assert [len(set(column)) for column in drawn.T] == [len(drawn)] * drawn.shape[1]


@pytest.mark.parametrize("kind", ["PyDataset", "generator", "Dataset", "loop"])
def test_an_unseeded_shuffle_gives_each_example_once(workers, kind):
    assert_counted([worker[kind] for worker in workers], EPOCHS)
    assert [worker["log before sampling"] for worker in workers] == [[], []]


def test_the_jobs_seed_does_not_repeat_a_datasets_augmentation(workers):
    first, second = workers[0]["augmented"]
    assert first != second


def test_sampled_examples_are_warned_of_at_the_start_and_at_the_end(workers):
    start, end = workers[1]["log of sampling"]
    assert all("the training examples differ in their inputs" in line for line in (start, end))
    assert "strategy.broadcast" in start and "training has ended" in end


def test_a_custom_loops_vocabulary_is_compared(workers):
    assert "the layer 'words' differs in its vocabulary" in workers[1]["vocabulary"]


SPLIT = """
import os, sys, time, numpy as np, keras, heteps
strategy = heteps.Strategy()
rows = np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else None).permutation(64).astype("float32")[:, None]
with strategy.scope():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")

def hold(epoch, logs):
    print("epoch", epoch, "ends", flush=True)
    while epoch == 1 and os.path.exists("hold"):
        time.sleep(0.1)

hook = keras.callbacks.LambdaCallback(on_epoch_end=hold)
model.fit(rows[:48], rows[:48], epochs=3, validation_data=(rows[48:], rows[48:]), callbacks=[hook], verbose=0)
"""


def test_a_split_that_differs_stops_the_job_until_it_is_mended(commands):
    run = ("run", "--checkpoint-dir=saved", "--workers=2", commands.write("train.py", SPLIT))
    failed = commands.heteps(*run)
    assert failed.wait(SECONDS) == 1
    assert failed.err.count("Between worker-1 and the chief, the validation data differ") == 1
    assert "epoch" not in failed.out and "Traceback" not in failed.err
    again = commands.heteps(*run)
    assert again.wait(SECONDS) == 1 and "and another worker, the validation data differ" in again.err
    commands.heteps(*run, "0").succeed(SECONDS)


def test_a_late_worker_that_differs_leaves_alone_and_a_resume_is_refused(commands):
    script, hold = commands.write("train.py", SPLIT), commands.folder / commands.write("hold", "")
    run = ("run", "--checkpoint-dir=saved", "--workers=1", script)
    job = commands.heteps(*run, "0")
    job.until(lambda: "epoch 1 ends" in job.out, "its second epoch", SECONDS)
    late = commands.python(script, "1", env={"HETEPS_ADDRESS": job.address})
    assert late.wait(SECONDS) == 1 and "the validation data differ" in late.err
    hold.unlink()
    job.succeed(SECONDS)
    refused = commands.heteps(*run, "1")
    assert refused.wait(SECONDS) == 1
    assert "the run that wrote the checkpoint, the validation data differ" in refused.err
