"""Every use of a private name of TensorFlow or Keras. A test names the one that has moved."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils
from numpy.typing import NDArray
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import auto_control_deps_utils, ops
from tensorflow.python.ops import control_flow_util

from heteps.errors import Unsupported


class Update(NamedTuple):
    """What an optimizer was about to apply: clipped gradients with their variables, and the evaluated rate."""

    optimizer: Any
    pairs: Sequence[tuple[Any, Any]]
    rate: Any


class CustomLoop(Protocol):
    def step(self, function: Callable[[], Any]) -> Any: ...
    def take(self, update: Update) -> None: ...


class _Replica(tf.distribute.ReplicaContext):  # type: ignore[misc]
    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def merge_call(self, merge_fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        """A stock optimizer hands over its update here. The servers make it, with the decay and the average."""
        name, take = getattr(merge_fn, "__name__", ""), self.strategy.extended.take
        if take and name == "_distributed_tf_update_step":
            return take(Update(merge_fn.__self__, *args))  # type: ignore[attr-defined]
        if take and name in ("distributed_apply_weight_decay", "_distributed_maybe_overwrite"):
            return None
        return super().merge_call(merge_fn, args, kwargs)


class Extended(tf.distribute.StrategyExtended):  # type: ignore[misc]
    """To TensorFlow each worker is one replica, with ordinary variables."""

    def __init__(self, strategy: Any, loop: CustomLoop, track: Callable[[Any], None]) -> None:
        super().__init__(strategy)
        self.take: Callable[[Update], None] | None = loop.take
        self.alone = False  # inside `fit`, `evaluate` or `predict`, so that this is no custom loop
        self._loop, self._track = loop, track

    @contextmanager
    def taking_updates(self, take: Callable[[Update], None] | None) -> Iterator[None]:
        before = self.take, self.alone
        self.take, self.alone = take, True
        try:
            yield
        finally:
            self.take, self.alone = before

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        # Every optimizer step that was not taken above ends here, and would change this worker's copy alone.
        if getattr(getattr(fn, "__wrapped__", fn), "__name__", "") in ("apply_grad_to_update_var", "weight_decay_fn"):
            raise Unsupported("applying an optimizer outside `strategy.run`", "Pass the step to `strategy.run`.")
        result = fn(var, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _experimental_distribute_values_from_function(self, value_fn: Any) -> Any:
        return value_fn(tf.distribute.experimental.ValueContext())

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        variable = next_creator(**kwargs)
        self._track(variable)
        return variable

    def colocate_vars_with(self, colocate_with_variable: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def call_for_each_replica(self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
        def call() -> Any:
            with _Replica(self._container_strategy(), replica_id_in_sync_group=0):
                return fn(*args, **(kwargs or {}))

        if self.alone:
            return call()
        with self.taking_updates(self.take):  # loss scaling comes here again from within the step
            return self._loop.step(call)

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


def strategy_of_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "_distribution_strategy", None)


def compiled_metrics(model: Any) -> list[Any]:
    """Those given to `compile`, once they are built."""
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def adopt(optimizer: Any, strategy: Any) -> None:
    """Let an optimizer that was made outside the scope work inside it."""
    optimizer._distribution_strategy = strategy


def set_iterations(optimizer: Any, count: Any) -> None:
    optimizer._iterations.assign(count)


def raw_iterations(optimizer: Any) -> Any:
    """Steps, where `optimizer.iterations` under accumulation counts only those that update."""
    return optimizer._iterations.value.read_value()


def inner(optimizer: Any) -> Any:
    """The optimizer that makes the updates, inside a stock loss-scaling one."""
    return optimizer.inner_optimizer if type(optimizer) is keras.optimizers.LossScaleOptimizer else optimizer


def is_loss_scale(variable: Any) -> bool:
    return "dynamic_scale" in variable.name


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def dense(gradient: Any, variable: Any) -> Any:
    """Rows of a sparse gradient that repeat are summed."""
    gradient = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
    static = gradient.shape.is_fully_defined() and gradient.shape == variable.shape
    return gradient if static else tf.broadcast_to(gradient, variable.shape)


def local_variable(shape: Any) -> Any:
    """One that a custom loop does not take for shared state."""
    return tf.Variable(tf.zeros(shape), trainable=False, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


@contextmanager
def saving_within(checkpoint: Any, state: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Have a ModelCheckpoint enter `state` whenever it saves."""
    save = checkpoint._save_model

    def save_within(*args: Any, **kwargs: Any) -> None:
        with state():
            save(*args, **kwargs)

    checkpoint._save_model = save_within
    try:
        yield
    finally:
        del checkpoint._save_model


def note_best(checkpoint: Any, logs: Any) -> None:
    """Have a ModelCheckpoint remember an epoch's result without saving, so that it never saves a worse one later."""
    current = (logs or {}).get(checkpoint.monitor)
    if checkpoint.save_best_only and isinstance(current, float):
        if checkpoint.monitor_op is None:
            checkpoint._set_monitor_op()
        if checkpoint._is_improvement(current, checkpoint.best):
            checkpoint.best = current


def decays(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def slots(optimizer: Any, name: str) -> dict[int, Any]:
    """The Keras variables of one slot, by the id of the weight that each belongs to. Paths may repeat."""
    by_name = defaultdict(list)
    for variable in reversed(optimizer.variables):
        by_name[variable.name].append(variable)
    found = {}
    for weight in optimizer._trainable_variables:
        path = weight.path if hasattr(weight, "path") else weight.name.replace(":", "_")
        if candidates := by_name[f"{path.replace('/', '_')}_{name}"]:
            found[id(plain(weight))] = candidates.pop()
    return found


def plain(variable: Any) -> Any:
    """The tf.Variable inside a Keras variable."""
    return variable if isinstance(variable, tf.Variable) else variable.value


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


def standard_batch(batch: Any, class_weight: Any) -> Any:
    """A dataset's batch as `train_step` expects it."""
    if not all(leaf is None or tf.is_tensor(leaf) for leaf in keras.tree.flatten(batch)):
        batch = array_slicing.convert_to_sliceable(batch, target_backend="tensorflow")
    if class_weight is None:
        return batch
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if sample_weight is not None or y is None or keras.tree.is_nested(y):
        raise Unsupported("class_weight on data with sample weights, or without exactly one target", "Leave it out.")
    return x, y, data_adapter_utils.class_weight_to_sample_weights(y, class_weight)


def split_for_validation(arrays: Any, fraction: float) -> Any:
    return array_slicing.train_validation_split(arrays, validation_split=fraction)


def written_handles(function: Any) -> set[int]:
    """The ids of the variable handles that a concrete function may write."""
    graph = function.graph
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    written = {id(tensor) for index, tensor in enumerate(graph.inputs) if index not in read_only}
    return {id(handle) for handle, inside in graph.captures if id(inside) in written}


def in_xla() -> bool:
    return not tf.executing_eagerly() and bool(control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph()))


def in_own_scope() -> bool:
    """Whether the current strategy is one of heteps."""
    return isinstance(tf.distribute.get_strategy().extended, Extended)


def rewire(operation: Any, source: Any) -> None:
    """Give an operation of a graph that is being built another first input."""
    operation._update_input(0, source)


def flat_caller(function: Any) -> Callable[[list[Any]], Any]:
    """A concrete function as one eager operation. Its Python wrapper costs a quarter of a small model's step."""
    eager, captured, outputs = context.context(), function.captured_inputs, len(function.outputs)
    attributes = tuple(chain(*eager.function_call_options.as_attrs().items()))
    # The closure holds `function`: TensorFlow forgets its name once it is collected.
    return lambda tensors: execute.execute(function.name, outputs, tensors + captured, attributes, eager)


def tensor(array: NDArray[Any]) -> Any:
    """`tf.constant` without its dispatch. Naming a device, even an empty one, would take four times as long."""
    return ops.EagerTensor(array, None)


def view(tensor: Any) -> NDArray[Any]:
    """A tensor as an array, with no copy if it is in main memory."""
    array: NDArray[Any] = tensor._numpy()
    return array
