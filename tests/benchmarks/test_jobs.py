"""The benchmarks can start their jobs: in namespaces, behind slow cards, with forks as workers. Nothing is timed."""

import tempfile

import pytest

from tests.support.commands import ROOT


@pytest.mark.long
@pytest.mark.parametrize("benchmark", ["speed", "keras_speed", "prediction"])
def test_a_tiny_job_runs_to_its_end(commands, benchmark):
    # The fork server's socket lies in TMPDIR, and a test's own folder makes too long a path for a socket.
    env = {"PYTHONPATH": str(ROOT), "TMPDIR": tempfile.gettempdir()}
    program = commands.python("-m", "tests.benchmarks.small_jobs", benchmark, env=env)
    if program.wait(300) and "none could be made" in program.err:
        pytest.skip(program.err.splitlines()[-1])
    assert program.wait() == 0, program
