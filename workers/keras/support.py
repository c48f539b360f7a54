"""The Keras settings that heteps cannot honour, refused by name before the first step."""

from collections.abc import Sequence
from typing import Any

import keras

from heteps.errors import HetepsError, Unsupported
from heteps.workers.keras import private


def check_compiled(model: Any) -> None:
    if not model.compiled or model.optimizer is None:
        raise HetepsError(f"The model '{model.name}' has no optimizer. Call `compile` before `fit`.")
    if model.run_eagerly:
        raise Unsupported("run_eagerly=True", "Leave it out of `compile`.")
    if model.steps_per_execution != 1:
        raise Unsupported(f"steps_per_execution={model.steps_per_execution}", "Leave it out of `compile`.")


def check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise Unsupported(
            "loss scaling (LossScaleOptimizer, which mixed_float16 adds)", "Use float32 or mixed_bfloat16."
        )
    for setting in ("use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, setting, None):
            raise Unsupported(f"the optimizer's {setting}", "Leave it out.")


def check_built(model: Any) -> None:
    for layer in private.layers(model):
        for setting in ("synchronized", "stateful"):
            if getattr(layer, setting, False) is True:
                raise Unsupported(f"{setting}=True on the layer '{layer.name}'", "Leave it out.")
    for variable in model.trainable_weights:
        if variable.constraint is not None:
            raise Unsupported(f"the constraint on {variable.path}", "Remove it, or use a regularizer.")
        if variable.overwrite_with_gradient:
            raise Unsupported(f"overwrite_with_gradient (float8) on {variable.path}", "Train in float32.")
    for variable in model.metrics_variables:
        if variable.aggregation != "sum":
            raise Unsupported(
                f"the metric variable {variable.path} with aggregation='{variable.aggregation}'",
                "Workers' metrics are merged by adding their variables.",
            )


def check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise Unsupported("BackupAndRestore", "Use ModelCheckpoint, and resume with `initial_epoch`.")
        if isinstance(callback, keras.callbacks.ProgbarLogger):
            raise Unsupported("a ProgbarLogger among the callbacks", "Use `verbose` in `fit`.")
        for setting in ("save_freq", "update_freq"):
            if is_writer(callback) and getattr(callback, setting, "epoch") != "epoch":
                raise Unsupported(
                    f"{type(callback).__name__} with {setting}={getattr(callback, setting)!r}",
                    f'Use {setting}="epoch".',
                )


def is_writer(callback: Any) -> bool:
    """Whether it writes outside the process, and so must run once a job."""
    names = ("ModelCheckpoint", "OrbaxCheckpoint", "CSVLogger", "TensorBoard", "RemoteMonitor")
    return isinstance(callback, tuple(getattr(keras.callbacks, name) for name in names))
