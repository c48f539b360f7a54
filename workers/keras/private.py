"""Every use of a private name of TensorFlow or Keras. A test names the one that has moved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import tensorflow as tf
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing
from numpy.typing import NDArray
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps_utils, ops

from heteps.errors import Unsupported

_SLOTS = {
    "momentum": ("momentums", "_momentums"),
    "velocity": ("_velocities",),
    "velocity_hat": ("_velocity_hats",),
}


class Update(NamedTuple):
    """What an optimizer was about to apply: clipped gradients with their variables, and the evaluated rate."""

    optimizer: Any
    pairs: Sequence[tuple[Any, Any]]
    rate: Any


class _Replica(tf.distribute.ReplicaContext):  # type: ignore[misc]
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def merge_call(self, merge_fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        """A stock optimizer hands over its update here. The servers make it, and the decay, in its place."""
        updates, name = self.strategy.extended.updates, getattr(merge_fn, "__name__", "")
        if updates is not None and name == "_distributed_tf_update_step":
            return updates.append(Update(merge_fn.__self__, *args))  # type: ignore[attr-defined]
        if updates is not None and name == "distributed_apply_weight_decay":
            return None
        return super().merge_call(merge_fn, args, kwargs)


class Extended(tf.distribute.StrategyExtended):  # type: ignore[misc]
    """To TensorFlow each worker is one replica, with ordinary variables."""

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self.updates: list[Update] | None = None

    @contextmanager
    def taking_updates(self) -> Iterator[list[Update]]:
        self.updates = []
        try:
            yield self.updates
        finally:
            self.updates = None

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        # Every optimizer step that was not taken above ends here, and would change this worker's copy alone.
        raise Unsupported(
            "applying an optimizer outside `fit`, as a custom training loop does",
            "Move the step into the model's `train_step`, and call `model.fit`.",
        )

    def _distribute_datasets_from_function(self, dataset_fn: Any, options: Any) -> Any:
        raise Unsupported("distribute_datasets_from_function", "Give arrays to `model.fit`.")

    def _experimental_distribute_dataset(self, dataset: Any, options: Any) -> Any:
        return dataset  # for `evaluate` and `predict`, which each worker runs whole

    def _experimental_distribute_values_from_function(self, value_fn: Any) -> Any:
        return value_fn(tf.distribute.experimental.ValueContext())

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        return next_creator(**kwargs)

    def colocate_vars_with(self, colocate_with_variable: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def call_for_each_replica(self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        with _Replica(self._container_strategy(), replica_id_in_sync_group=0):
            return fn(*args, **(kwargs or {}))

    def _use_merge_call(self) -> bool:
        return True

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return value

    def _gather_to_implementation(self, value: Any, destinations: Any, axis: Any, options: Any) -> Any:
        return value

    def _local_results(self, value: Any) -> tuple[Any]:
        return (value,)

    def value_container(self, value: Any) -> Any:
        return value

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return replica_id_in_sync_group

    def _in_multi_worker_mode(self) -> bool:
        return False

    @property
    def _num_replicas_in_sync(self) -> int:
        return 1

    @property
    def worker_devices(self) -> tuple[str]:
        return ((tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU"))[0].name,)

    parameter_devices = worker_devices


def strategy_of(model: Any) -> Any:
    """The strategy in whose scope the model was made, if any."""
    return model._distribute_strategy


def adopt(optimizer: Any, strategy: Any) -> None:
    """Let an optimizer that was made outside the scope work inside it."""
    optimizer._distribution_strategy = strategy


def set_iterations(optimizer: Any, count: Any) -> None:
    optimizer._iterations.assign(count)


def decays(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def slot(optimizer: Any, variable: Any, name: str) -> Any:
    """The Keras variable that holds a slot, or None for a slot that only heteps has."""
    for attribute in _SLOTS.get(name, ()):
        if hasattr(optimizer, attribute):
            return getattr(optimizer, attribute)[optimizer._get_variable_index(variable)]
    return None


def layers(model: Any) -> list[Any]:
    """The model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def own_state(layer: Any) -> list[Any]:
    """A layer's weights that no gradient trains, without those of the layers in it."""
    return list(layer._non_trainable_variables)


def are_arrays(data: Any) -> bool:
    return bool(array_data_adapter.can_convert_arrays(data))


def packed_arrays(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """The arrays checked, cast and nested as `train_step` expects a batch."""
    adapter = array_data_adapter.ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
    return array_slicing.convert_to_sliceable(adapter._inputs, target_backend="tensorflow")


def split_for_validation(arrays: Any, fraction: float) -> Any:
    return array_slicing.train_validation_split(arrays, validation_split=fraction)


def written_handles(function: Any) -> set[int]:
    """The ids of the variable handles that a concrete function may write."""
    graph = function.graph
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    written = {id(tensor) for index, tensor in enumerate(graph.inputs) if index not in read_only}
    return {id(handle) for handle, inside in graph.captures if id(inside) in written}


def flat_caller(function: Any) -> Callable[[list[Any]], Any]:
    """A concrete function as one eager operation. Its Python wrapper costs a quarter of a small model's step."""
    eager, captured, outputs = context.context(), function.captured_inputs, len(function.outputs)
    attributes = tuple(chain(*eager.function_call_options.as_attrs().items()))
    # The closure holds `function`: TensorFlow forgets its name once it is collected.
    return lambda tensors: execute.execute(function.name, outputs, tensors + captured, attributes, eager)


def tensor(array: NDArray[Any]) -> Any:
    """`tf.constant` without its dispatch."""
    return ops.EagerTensor(array, "")


def view(tensor: Any) -> NDArray[Any]:
    """A tensor as an array, with no copy if it is in main memory."""
    array: NDArray[Any] = tensor._numpy()
    return array
