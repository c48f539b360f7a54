"""What scripts do around `fit`, on workers that share no disk, through a lost chief and a resume."""

import json
from pathlib import Path

import pytest

from tests.support.commands import temporary_commands

pytestmark = pytest.mark.long
STEPS = 4  # in an epoch


@pytest.fixture(scope="module")
def runs():
    """The first loses its chief after the best epoch. The second has another rate and more epochs."""
    found = []
    with temporary_commands() as commands:
        script = str(Path(__file__).with_name("two_models.py"))
        for arguments in (["0.5", "3", "kill"], ["0.25", "5"]):
            (run := commands.heteps("run", "--workers=2", "--checkpoint-dir=saved", script, *arguments)).succeed(500)
            found.append(([json.loads((commands.folder / f"{n}.json").read_text()) for n in range(2)], run.err))
        (export := commands.heteps("export", "saved")).succeed()
        return found, export.out


def every(runs, key):
    return [worker[key] for workers, _ in runs[0] for worker in workers]


def test_every_worker_loads_the_best_model_even_if_its_chief_is_gone(runs):
    assert "is now the chief" in runs[0][0][1]
    assert every(runs, "best") == [2 * STEPS * 0.5] * 4


def test_a_restarted_or_resumed_worker_has_the_earlier_model_trained(runs):
    assert every(runs, "first") == [2 * STEPS * 1.0] * 4


def test_more_epochs_use_the_new_rate_and_say_so(runs):
    assert every(runs, "second") == [3 * STEPS * 0.5] * 2 + [3 * STEPS * 0.5 + 2 * STEPS * 0.25] * 2
    assert [err.count("whose learning rate was 0.5, and the script now has 0.25") for _, err in runs[0]] == [0, 1]


def test_shared_values_last_through_restarts_and_resumes(runs):
    assert len(set(every(runs, "words"))) == 1 and every(runs, "ranks") == [[0, 1]] * 4


def test_export_says_how_far_its_checkpoint_is(runs):
    assert f"They are those of step {5 * STEPS}, at the end of epoch 5 of 5." in runs[1]
