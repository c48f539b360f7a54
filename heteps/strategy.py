"""`heteps.Strategy`: the Keras strategy, on this process's client."""

import functools
from numbers import Real

from heteps import settings
from heteps.client import Client
from heteps.errors import HetepsError, suggestion
from heteps.message import Header
from heteps.optimizers.policy import known_correction
from heteps.workers.keras.strategy import KerasStrategy

_MODES = ("async", "bounded", "sync")
_DEFAULT_STALENESS = 4


@functools.cache
def _client(address: str | None) -> Client:
    """A process is one worker, however many strategies its script makes."""
    return Client(address)


class Strategy(KerasStrategy):
    """A `tf.distribute.Strategy` that trains on the job at HETEPS_ADDRESS, or alone on an embedded server.

    Build and compile a Keras model under `scope()`, and call its `fit` as usual. In mode "async" no worker waits
    for another within an epoch. In mode "bounded" they wait so that no push is staler than `max_staleness`
    reference batches. In mode "sync" they share each batch, and the result is that of one machine.

    `correction` is what the servers do about staleness: "full", or for comparison "divide" (the step, by the
    staleness) or "none".
    """

    def __init__(self, mode: str = "async", *, max_staleness: float | None = None, correction: str = "full") -> None:
        if mode not in _MODES:
            raise HetepsError(f"There is no mode '{mode}'. {suggestion(str(mode), _MODES)}")
        terms: Header = {"mode": mode, "correction": known_correction(correction, mode)}
        if mode == "bounded":
            bound = _DEFAULT_STALENESS if max_staleness is None else max_staleness
            if isinstance(bound, bool) or not isinstance(bound, Real) or not 0 <= float(bound) <= 1e9:
                raise HetepsError(f"max_staleness must be a number of reference batches from 0 up, not {bound!r}.")
            terms["max_staleness"] = float(bound)
        elif max_staleness is not None:
            raise HetepsError(f'max_staleness needs mode="bounded", and the mode is "{mode}".')
        super().__init__(lambda: _client(settings.text(settings.ADDRESS)), terms)
