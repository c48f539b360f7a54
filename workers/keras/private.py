"""Every use of a private name of Keras. A test names the one that has moved."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import array_data_adapter, array_slicing, data_adapter_utils

from heteps.errors import Unsupported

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


def compiled_metrics(model: Any) -> list[Any]:
    """The metrics given to `compile`, once they are built."""
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def raw_iterations(optimizer: Any) -> Any:
    """The variable that counts steps. Under accumulation, `optimizer.iterations` counts only those that update."""
    return optimizer._iterations


def rate_as_given(optimizer: Any) -> Any:
    """The variable, schedule or function behind `optimizer.learning_rate`, which gives only its present value."""
    return optimizer._learning_rate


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
    adapter = array_data_adapter.ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
    return array_slicing.convert_to_sliceable(adapter._inputs, target_backend=_UNWRAPPED)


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
