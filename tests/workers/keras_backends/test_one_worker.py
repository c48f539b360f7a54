"""Runs the tests of one_worker.py on each back end, in a process that has no TensorFlow."""

import pytest

from tests.workers.keras_backends.processes import BACKENDS, HERE, without_tensorflow


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_worker_equals_plain_keras(commands, backend):
    env = without_tensorflow(commands.folder, backend)
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--basetemp", "inner"]
    commands.python("-m", "pytest", *options, str(HERE / "one_worker.py"), env=env).succeed(560)
