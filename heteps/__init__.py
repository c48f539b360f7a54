"""An asynchronous parameter server for unequal machines.

The public names are those of `__all__`. Every submodule is internal and may change.
"""

from importlib import import_module
from importlib.util import find_spec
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
    if name == "testing":
        return import_module("heteps.testing")
    if name in ("Strategy", "Embedding"):
        if find_spec("tensorflow") is None:
            raise ImportError(
                f"heteps.{name} needs TensorFlow. Install the extra heteps[tensorflow] "
                "(in a checkout: pip install '.[tensorflow]'), or use heteps.Client, which needs only NumPy."
            )
        module = "heteps.strategy" if name == "Strategy" else "heteps.workers.tensorflow.embedding.layer"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'heteps' has no attribute {name!r}")
