"""Every use of a private name of Keras. A test names the one that has moved."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils

from heteps.errors import Unsupported
from heteps.workers.keras.converted import Converted, is_long

are_arrays = array_data_adapter.can_convert_arrays
train_validation_split = array_slicing.train_validation_split
_UNWRAPPED = "tensorflow"  # the one `target_backend` for which Keras, on any framework, returns arrays with no wrapper


def layers(model: Any) -> list[Any]:
    """The model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def own_state(layer: Any) -> list[Any]:
    """A layer's weights that no gradient trains, without those of the layers in it."""
    return list(layer._non_trainable_variables)


def global_seed_state() -> Any:
    """The variable from which `keras.random` draws where it is given no seed. None until it first has."""
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return generator and generator.state


def set_global_seed(seed: int) -> None:
    """Set that variable, or make it. One that exists is kept, since functions that were traced use it."""
    if (state := global_seed_state()) is None:
        global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, keras.random.SeedGenerator(seed))
    else:
        state.assign([seed, 0])


def renew_global_seed() -> None:
    """Make that variable anew from Python's stream, as the first draw of `keras.random` does."""
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, keras.random.SeedGenerator())


def compiled_metrics(model: Any) -> list[Any]:
    """The metrics given to `compile`, once they are built."""
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def raw_iterations(optimizer: Any) -> Any:
    """The variable that counts steps. Under accumulation, `optimizer.iterations` counts only those that update."""
    return optimizer._iterations


def rate_as_given(optimizer: Any) -> Any:
    """The variable, schedule or function behind `optimizer.learning_rate`, which gives only its present value."""
    return optimizer._learning_rate


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object other attributes for a while, past Keras's tracking of them."""
    before = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextmanager  # PyTorch 2.9 cannot compile a step if this returns the context of `replaced` itself
def at_rate(optimizer: Any, factor: Any) -> Iterator[None]:
    """Hold an optimizer's rate for a while at `factor` times what it is now, whatever becomes of its `iterations`."""
    rate = keras.ops.convert_to_tensor(keras.optimizers.Optimizer._get_current_learning_rate(optimizer))
    rate = rate * keras.ops.cast(factor, rate.dtype)
    given = (lambda: rate) if callable(optimizer._learning_rate) else rate  # Adafactor tells the two apart
    with replaced(optimizer, _learning_rate=given):
        yield


def route_updates(updater: Callable[[Any, Any, Callable[[], None]], None]) -> None:
    """Give `updater` each optimizer that is about to update, with the variables and the function that does it."""
    stock = keras.optimizers.Optimizer._backend_apply_gradients

    def update(optimizer: Any, gradients: Any, variables: Any) -> None:
        updater(optimizer, variables, lambda: stock(optimizer, gradients, variables))

    keras.optimizers.Optimizer._backend_apply_gradients = update


def build(model: Any, batch: Any) -> bool:
    """Build what is not built yet of a model, its metrics, its loss and its optimizer, as Keras's `fit` does.

    Returns whether that needed the batch, as all but the optimizer do.
    """
    parts = [*layers(model), model._compile_metrics, model._compile_loss]
    needs_batch = not all(part.built for part in parts if part is not None)
    model._symbolic_build(data_batch=batch)
    return needs_batch


def held_values(variables: Sequence[Any]) -> list[Any]:
    """The `value` of each variable, in a fraction of the time that it takes for its checks."""
    return [variable._value for variable in variables]


def hold_values(variables: Sequence[Any], values: Sequence[Any]) -> None:
    """`assign` to each variable likewise, where Keras runs on JAX."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


def trained_by(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def decays(optimizer: Any, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def slot_finder(optimizer: Any) -> Callable[[Any, str], Any]:
    """A function from a weight and a slot's name to the optimizer's variable for that slot, or None."""

    @cache
    def slots(name: str) -> dict[object, Any]:
        by_name, found = defaultdict(list), {}  # paths may repeat, so equal names are matched up in order
        for variable in reversed(optimizer.variables):
            by_name[variable.name].append(variable)
        for weight in trained_by(optimizer):
            path = weight.path if hasattr(weight, "path") else weight.name.replace(":", "_")
            if candidates := by_name[f"{path.replace('/', '_')}_{name}"]:
                found[optimizer._var_key(weight)] = candidates.pop()
        return found

    return lambda weight, name: slots(name).get(optimizer._var_key(weight))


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


@contextmanager
def noting_saves(checkpoint: Any, note: Callable[[int, int | None, dict[str, Any]], None]) -> Iterator[None]:
    """Have a ModelCheckpoint call `note` with the epoch, the batch and the logs whenever it is about to save."""
    should_save = checkpoint._should_save_model

    def should_save_and_note(epoch: int, batch: int | None, logs: Any, path: str) -> bool:
        if saves := bool(should_save(epoch, batch, logs, path)):
            note(epoch, batch, logs or {})
        return saves

    checkpoint._should_save_model = should_save_and_note
    try:
        yield
    finally:
        del checkpoint._should_save_model


def note_best(checkpoint: Any, logs: Any) -> None:
    """Have a ModelCheckpoint remember an epoch's result without saving, so that it never saves a worse one later."""
    current = (logs or {}).get(checkpoint.monitor)
    if checkpoint.save_best_only and isinstance(current, float):
        if checkpoint.monitor_op is None:
            checkpoint._set_monitor_op()
        if checkpoint._is_improvement(current, checkpoint.best):
            checkpoint.best = current


def packed_arrays(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """The arrays checked, cast and nested as `train_step` expects a batch."""
    if is_long(y) and class_weight is not None and sample_weight is None:
        weigh = partial(data_adapter_utils.class_weight_to_sample_weights, class_weight=class_weight)
        sample_weight, class_weight = Converted(y, weigh), None
    adapter = array_data_adapter.ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
    return keras.tree.map_structure(_sliceable, adapter._inputs)


def _sliceable(leaf: Any) -> Any:
    if is_long(leaf) and leaf.dtype.kind == "f" and leaf.dtype != keras.config.floatx():
        return Converted(leaf, lambda rows: rows.astype(keras.config.floatx()))
    return leaf if isinstance(leaf, Converted) else array_slicing.convert_to_sliceable(leaf, target_backend=_UNWRAPPED)


def standard_batch(batch: Any, class_weight: Any) -> Any:
    """A dataset's batch as `train_step` expects it."""
    if not all(leaf is None or keras.ops.is_tensor(leaf) for leaf in keras.tree.flatten(batch)):
        batch = array_slicing.convert_to_sliceable(batch, target_backend=_UNWRAPPED)
    if class_weight is None:
        return batch
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if sample_weight is not None or y is None or keras.tree.is_nested(y):
        raise Unsupported("class_weight on data with sample weights, or without exactly one target", "Leave it out.")
    return x, y, data_adapter_utils.class_weight_to_sample_weights(y, class_weight)
