"""The strategy, and the one hook that routes `model.fit` to it."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from heteps.errors import HetepsError, Unsupported
from heteps.workers.client import NumpyClient, Position
from heteps.workers.keras import private
from heteps.workers.keras.fit import fit


class KerasStrategy(Position, tf.distribute.Strategy):  # type: ignore[misc]
    def __init__(self, connect: Callable[[], NumpyClient]) -> None:
        if keras.backend.backend() != "tensorflow":
            raise Unsupported(f"the Keras backend '{keras.backend.backend()}'", "Set KERAS_BACKEND=tensorflow.")
        super().__init__(private.Extended(self))
        self._connection = connect()._connection
        _route_fit()

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """What `model.fit` runs for a model made in the scope. It has the same arguments and result."""
        if private.strategy_of(model) is not self:
            raise HetepsError(
                f"The model '{model.name}' was made outside the strategy's scope. "
                "Build it under `with strategy.scope():`."
            )
        return fit(self, self._connection, model, *args, **kwargs)


@functools.cache
def _route_fit() -> None:
    """Replace `keras.Model.fit`, once. A model that has no heteps strategy keeps the stock loop.

    The stock loop cannot be used: it caps every epoch at the length of the first, drops a batch when it
    starts, and knows no chief.
    """
    stock = keras.Model.fit

    @functools.wraps(stock)
    def routed(model: Any, *args: Any, **kwargs: Any) -> Any:
        strategy = model.distribute_strategy
        return (strategy.fit if isinstance(strategy, KerasStrategy) else stock)(model, *args, **kwargs)

    keras.Model.fit = routed
