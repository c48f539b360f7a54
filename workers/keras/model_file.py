"""The model in a `.keras` file, for `heteps plan`, `heteps simulate` and `heteps export`."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import keras

from heteps.errors import HetepsError
from heteps.workers.keras.variables import SharedVariable, inner_optimizer, of_model


class SavedModel(NamedTuple):
    """A saved model's variables, with their rules under its optimizer."""

    shared: list[SharedVariable]
    optimizer: Any
    is_own: bool  # whether that is the file's optimizer. Otherwise it is Adam


def load(path: Path) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")  # it was saved before fit
            return keras.saving.load_model(path.absolute())
    except Exception as error:  # Keras raises many kinds, by what is wrong with the file
        cause: BaseException | None = error
        while cause and not isinstance(cause, HetepsError):
            cause = cause.__cause__ or cause.__context__
        reason = str(cause or error).strip().partition("\n")[0][:300]
        raise HetepsError(f"Keras cannot load {path}: {reason}") from None


def read(path: Path, *, local: bool = False) -> SavedModel:
    """For `local` mode its optimizer is left aside, since that need not be one which the servers can run."""
    model = load(path)
    if not model.trainable_weights:
        raise HetepsError(f"The model in {path} has no trainable weights. Build it before saving it.")
    own = None if local else getattr(model, "optimizer", None)
    optimizer = inner_optimizer(own) if own else keras.optimizers.Adam()
    if optimizer.weight_decay and not optimizer.built:  # only then does it know its exclusions
        optimizer.build(model.trainable_weights)
    trainable = {id(weight) for weight in model.trainable_weights}
    trained = {index for index, weight in enumerate(model.weights) if id(weight) in trainable}
    return SavedModel(of_model(model, optimizer, trained), optimizer, own is not None)
