"""The variables that a script has made under a strategy's scope, which a custom loop shares among its workers."""

import gc
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.protocol.messages.training import ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.fingerprint import check, sampling
from heteps.workers.keras.fingerprint.comparison import Fingerprint
from heteps.workers.keras.model_state import ModelState
from heteps.workers.keras.variables import SharedVariable

MetricState = dict[str, NDArray[np.float64]]


class ScopeVariables:
    """A weak record of the variables that were made under a strategy's scope."""

    def __init__(self) -> None:
        self.new_weights = False  # whether any has been made since the last `in_use`
        self._created: list[weakref.ref[Any]] = []

    def track(self, variable: Any) -> None:
        self._created.append(weakref.ref(variable))
        self.new_weights |= variable.trainable

    def in_use(self) -> list[Any]:
        """The variables that are still in use, in the order that they were made."""
        gc.collect()  # so that all workers agree on which are left
        alive = self._alive()
        self._created, self.new_weights = [weakref.ref(variable) for variable in alive], False
        return alive

    def metric_state(self) -> MetricState:
        return {key: np.asarray(variable.numpy(), float) for key, variable in self._metrics().items()}

    def added_to_metrics(self, start: MetricState) -> dict[str, list[float]]:
        return {key: np.ravel(state - start.get(key, 0)).tolist() for key, state in self.metric_state().items()}

    def merge_metrics(self, start: MetricState, sums: dict[str, list[float]]) -> None:
        """Give the metrics what all workers have added to them since `start`."""
        for key, variable in self._metrics().items():
            total = start.get(key, 0) + np.reshape(sums.get(key, np.zeros(variable.shape)), variable.shape)
            variable.assign(np.asarray(total, variable.dtype.as_numpy_dtype))

    def _alive(self) -> list[Any]:
        return [variable for reference in self._created if (variable := reference()) is not None]

    def _metrics(self) -> dict[str, Any]:
        """The metrics' variables, by a key on which workers agree. Repeated names are numbered from the newest."""
        found, counts = {}, Counter[str]()
        for variable in reversed(self._alive()):
            if variable.aggregation == tf.VariableAggregation.SUM:
                counts[variable.name] += 1
                found[f"{variable.name} {variable.shape} {counts[variable.name]}"] = variable
        return found


def is_shared(variable: Any) -> bool:
    """Whether workers share a variable: weights and statistics, but no metric, rate, loss scale or seed."""
    state = variable.trainable or variable.aggregation in (tf.VariableAggregation.NONE, tf.VariableAggregation.MEAN)
    return bool(state and variable.dtype == tf.float32 and "dynamic_scale" not in variable.name)


def declare_scope(
    backend: Backend,
    connection: Connection,
    shared: Sequence[SharedVariable],
    optimizers: Sequence[Any],
    signature: ModelSignature,
) -> ModelState:
    """Declare a loop's variables, and compare this worker's lookup tables with the chief's."""
    tables = check.DataCheck(connection, _fingerprint(backend) if check.is_on() else None)
    state = ModelState(backend, connection, shared, optimizers, signature, tables.encoded)
    tables.compare(state.chiefs_sample)
    return state


def _fingerprint(backend: Backend) -> Fingerprint:
    """That of all layers in this process. One that looks words up has no variable, by which the scope could know it."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if keras.Layer in kind.__mro__}
    tables = sampling.of_layers(backend, [each for each in objects if type(each) in kinds and "name" in vars(each)])
    return Fingerprint(sorted(tables, key=lambda table: (table.holds, len(table.layer), table.layer)))
