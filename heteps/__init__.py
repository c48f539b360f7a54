"""An asynchronous parameter server for unequal machines.

The public names are those of `__all__`, and the modules `torch` and `jax`. Every other submodule is internal
and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from heteps.config import restart as _restart  # noqa: F401 (it notes how the process has started)
from heteps.errors import HetepsError

if TYPE_CHECKING:
    from heteps import testing
    from heteps.client import Client
    from heteps.strategy import Strategy
    from heteps.workers.tensorflow.embedding.layer import Embedding

__all__ = ["Client", "Embedding", "HetepsError", "Strategy", "testing"]


def __getattr__(name: str) -> object:
    """Import on first use, so that a server never loads TensorFlow."""
    if name == "Client":
        return import_module("heteps.client").Client
    if name in ("testing", "torch", "jax"):  # the last two are not in `__all__`, since each needs its framework
        return import_module(f"heteps.{name}")
    if name in ("Strategy", "Embedding"):
        installed = import_module("heteps.config.installed")
        if lacking := installed.lacking():
            raise ImportError(f"heteps.{name} needs {lacking} heteps.Client needs only NumPy.")
        return getattr(import_module("heteps.strategy" if name == "Strategy" else installed.embedding_module()), name)
    raise AttributeError(f"module 'heteps' has no attribute {name!r}")
