"""Real jobs as a user runs them, through the command line alone."""

import json
from pathlib import Path

import numpy as np

from tests.support import counting

KERAS_SCRIPT = str(Path(__file__).with_name("keras_job.py"))
LONG_SCRIPT = str(Path(__file__).with_name("long_job.py"))
COUNTING = (counting.SCRIPT, str(counting.EPOCHS), "8")
SAVING = ("--checkpoint-dir=saved", "--checkpoint-every=0.3", "--report=report.json", "--silence=30")
SECONDS = 300  # of a job, which may have to import TensorFlow on a busy machine
MACHINE = {"HETEPS_NODE": "lab-1"}


def start(commands, *arguments):
    return commands.heteps("run", *SAVING, *arguments, env=MACHINE)


def start_long(commands, kind, *arguments, **variables):
    """The job of `long_job.py`."""
    variables["KERAS_BACKEND"] = "torch" if kind == "loader" else "tensorflow"
    return commands.heteps("run", *SAVING, *arguments, LONG_SCRIPT, kind, env=MACHINE | variables)


def finish(commands, job):
    """Wait for a job to succeed, and return its report."""
    assert job.wait(SECONDS) == 0, job
    return json.loads((commands.folder / "report.json").read_text())


def printed(commands, *arguments):
    """The standard output of a command, which must succeed."""
    command = commands.heteps(*map(str, arguments))
    assert command.wait() == 0, command
    return command.out


def status(commands, job):
    return json.loads(printed(commands, "status", job.address, "--json"))


def arrays(path):
    with np.load(path) as file:
        return dict(file)


def assert_same_arrays(found, expected):
    """The tolerance allows for another processor's rounding."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
