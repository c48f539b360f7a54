"""`heteps.Strategy`: the Keras strategy, on this process's client."""

import functools

from heteps import settings
from heteps.client import Client
from heteps.errors import HetepsError, Unsupported, suggestion
from heteps.workers.keras.strategy import KerasStrategy

_MODES = ("async", "bounded", "sync")


@functools.cache
def _client(address: str | None) -> Client:
    """A process is one worker, however many strategies its script makes."""
    return Client(address)


class Strategy(KerasStrategy):
    """A `tf.distribute.Strategy` that trains on the job at HETEPS_ADDRESS, or alone on an embedded server.

    Build and compile a Keras model under `scope()`, and call its `fit` as usual.
    """

    def __init__(self, mode: str = "async") -> None:
        if mode not in _MODES:
            raise HetepsError(f"There is no mode '{mode}'. {suggestion(str(mode), _MODES)}")
        if mode != "async":
            raise Unsupported(f'mode="{mode}"', 'Use mode="async".')
        super().__init__(lambda: _client(settings.text(settings.ADDRESS)))
