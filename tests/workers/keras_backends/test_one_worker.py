"""Runs the tests of one_worker.py on each back end, in a process that has no TensorFlow."""

from tempfile import TemporaryDirectory

import pytest

from tests.workers.keras_backends.processes import BACKENDS, HERE, without_tensorflow


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_worker_equals_plain_keras(commands, backend):
    env = without_tensorflow(commands.folder, backend)
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--basetemp", "inner"]
    with TemporaryDirectory() as short:  # a DataLoader's processes open a socket there, and its path has a limit
        commands.python("-m", "pytest", *options, str(HERE / "one_worker.py"), env=env | {"TMPDIR": short}).succeed(560)
