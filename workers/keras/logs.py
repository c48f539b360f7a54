"""The whole job's logs, computed from the metric state that the servers have added up."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray


def flattened(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of nested logs on one level."""
    flat = {}
    for name, value in logs.items():
        flat.update(flattened(value) if isinstance(value, dict) else {name: value})
    return flat


def plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors as floats, or as lists where a metric has several values."""
    return {name: np.asarray(_on_host(value), float).tolist() for name, value in logs.items()}


def _on_host(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value


def for_callbacks(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.array(value, np.float32) if isinstance(value, list) else value for name, value in logs.items()}


def metric_state(model: Any) -> NDArray[np.float64]:
    return np.concatenate([np.zeros(0), *(np.ravel(variable.numpy()) for variable in model.metrics_variables)])


def set_metric_state(model: Any, state: NDArray[Any]) -> None:
    for variable in model.metrics_variables:
        size = int(np.prod(variable.shape))
        variable.assign(state[:size].reshape(variable.shape).astype(variable.dtype))
        state = state[size:]


def merged(model: Any, start: NDArray[Any], added: bytes | None, last: Mapping[str, Any]) -> dict[str, Any]:
    """Give the model's metrics the job's state, and return the epoch's logs.

    If a custom `train_step` returns other names than the metrics have, the epoch's logs are this worker's `last`
    ones, as in Keras. Even then, each of them that is a metric's result becomes the job's.
    """
    own = plain(model.get_metrics_result())
    set_metric_state(model, start + np.frombuffer(added, "<f8") if added else start)
    job, last = plain(model.get_metrics_result()), plain(last)
    if not last or last.keys() == job.keys():
        return job
    return {name: job[name] if own.get(name) == value else value for name, value in last.items()}


def may_differ(model: Any) -> bool:
    """Whether `merged` may give each worker other logs, since the model computes them with code of its own."""
    methods = model.train_step, model.compute_metrics, model.get_metrics_result
    return not all(getattr(method, "__module__", "").startswith("keras.") for method in methods)


def of_job(model: Any, added: bytes | None, last: Mapping[str, Any]) -> tuple[dict[str, Any], NDArray[np.float64]]:
    """For a model that stands in for all workers: an epoch's logs, and the state of its metrics, which it resets."""
    model.reset_metrics()
    start = metric_state(model)
    found = merged(model, start, added, {}) or plain(last)
    model.reset_metrics()
    return found, start
