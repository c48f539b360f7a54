"""A strategy's scope on PyTorch and JAX, and the hooks that route the `fit` of models that are made in it."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from heteps.workers.keras import compatibility, private
from heteps.workers.keras_backends.refusals import own_loop

# It is given an optimizer, and the function that makes its update.
Updater = Callable[[Any, Callable[[], None]], None]


class _Current(threading.local):
    """What this thread is within. `torch.compile` can trace a read of this, unlike one of a ContextVar."""

    strategy: Any = None
    updater: Updater | None = None


_current = _Current()
_strategies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by model
_IS_PLAIN = "heteps_is_plain"  # of an optimizer: whether it is known to train no model of a scope
_workers = 1


def entered(strategy: Any) -> AbstractContextManager[None]:
    """Give the models that are made meanwhile to this strategy."""
    return _within("strategy", strategy)


def updating_with(updater: Updater) -> AbstractContextManager[None]:
    """Give every optimizer's update on this thread to `updater`."""
    return _within("updater", updater)


@contextmanager
def _within(name: str, value: Any) -> Iterator[None]:
    before = getattr(_current, name)
    setattr(_current, name, value)
    try:
        yield
    finally:
        setattr(_current, name, before)


def strategy_of(model: Any) -> Any:
    """The strategy in whose scope the model was made, if any."""
    return _strategies.get(model)


def route_keras(workers: int) -> None:
    """Wrap the making of models, their training and optimizers' updates. A model with no strategy is not affected."""
    global _workers
    _workers = workers
    _wrap()


@functools.cache
def _wrap() -> None:
    stock_new, stock_fit, stock_train = keras.Model.__new__, keras.Model.fit, keras.Model.train_on_batch

    @functools.wraps(stock_new)
    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock_new(kind, *args, **kwargs)
        if _current.strategy:
            _strategies[model] = _current.strategy
        return model

    @functools.wraps(stock_fit)
    def fit(model: Any, *args: Any, **kwargs: Any) -> Any:
        if strategy := strategy_of(model):
            return strategy.fit(model, *args, **kwargs)
        if _workers > 1:
            compatibility.warn_outside_scope(model)
        with updating_with(_as_it_is):
            return stock_fit(model, *args, **kwargs)

    @functools.wraps(stock_train)
    def train_on_batch(model: Any, *args: Any, **kwargs: Any) -> Any:
        if strategy_of(model):
            raise own_loop("train_on_batch")
        return stock_train(model, *args, **kwargs)

    keras.Model.__new__, keras.Model.fit, keras.Model.train_on_batch = staticmethod(new), fit, train_on_batch
    private.route_updates(_update)


def _as_it_is(optimizer: Any, apply: Callable[[], None]) -> None:
    apply()


def _update(optimizer: Any, variables: Sequence[Any], apply: Callable[[], None]) -> None:
    """Outside `fit`, an update of a scope's model would change this worker's copy alone."""
    if _current.updater is not None:
        return _current.updater(optimizer, apply)
    if not getattr(optimizer, _IS_PLAIN, False):
        if any(weight is variables[0] for model in list(_strategies) for weight in model.weights):
            raise own_loop("a custom loop")
        setattr(optimizer, _IS_PLAIN, True)
    return apply()
