"""The environment of a process that has no TensorFlow. Keras keeps one back end for the life of a process."""

import os
from pathlib import Path

from tests.support.commands import ROOT

HERE = Path(__file__).parent
BACKENDS = ("torch", "jax")


def without_tensorflow(folder, backend="", hidden=""):
    """Keras's file of settings is in `folder`, so the user's own does not count."""
    return {
        "PYTHONPATH": os.pathsep.join([str(HERE / "no_tensorflow"), str(ROOT)]),
        "HIDDEN_PACKAGES": f"tensorflow {hidden}",
        "KERAS_BACKEND": backend,
        "KERAS_HOME": str(folder),
        "OMP_NUM_THREADS": "1",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # compiling would take most of the time
    }
