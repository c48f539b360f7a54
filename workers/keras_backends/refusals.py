"""The parts of `heteps.Strategy` and `heteps.Embedding` that need TensorFlow, as they are on the other back ends."""

from collections.abc import Callable
from typing import Any, NoReturn

import keras

from heteps.config.installed import FRAMEWORKS
from heteps.errors import Unsupported


def refusal(what: str, remedy: str) -> Unsupported:
    """The error for something that works on TensorFlow. `remedy` is what else would do, with no full stop."""
    return Unsupported(
        f"{what} on Keras's {FRAMEWORKS[keras.backend.backend()]} back end",
        f"{remedy}, or set KERAS_BACKEND=tensorflow.",
    )


def own_loop(what: str) -> Unsupported:
    return refusal(what, f"Use `fit`, with a custom train_step if need be, or heteps.{keras.backend.backend()}")


def _in_loop(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise own_loop(f"`strategy.{name}`")

    return refuse


class TensorFlowMethods:
    """The methods that the strategy has only on TensorFlow. Each refuses by name."""

    run = _in_loop("run")
    reduce = _in_loop("reduce")
    experimental_distribute_dataset = _in_loop("experimental_distribute_dataset")
    experimental_distribute_values_from_function = _in_loop("experimental_distribute_values_from_function")
    experimental_local_results = _in_loop("experimental_local_results")
    distribute_datasets_from_function = _in_loop("distribute_datasets_from_function")

    def distribute_files(self, files: Any, read: Any) -> NoReturn:
        raise refusal("distribute_files", "Give `fit` a PyDataset or a DataLoader, whose batches are leased by index")

    @property
    def extended(self) -> NoReturn:
        """A tuner reads this as it is made."""
        raise refusal("KerasTuner, or another use of `strategy.extended`,", "Call `fit` for each trial in a loop")


@keras.saving.register_keras_serializable("heteps")
class Embedding(keras.layers.Layer):  # type: ignore[misc]
    """The stand-in for `heteps.Embedding`, which a script or a saved model may ask for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise refusal("heteps.Embedding", "Use keras.layers.Embedding")
