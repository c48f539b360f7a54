"""`fit`, with Keras's arguments, callbacks and History, across the job."""

import math
from typing import Any

import keras

from heteps.errors import HetepsError, Unsupported
from heteps.workers.client import whole
from heteps.workers.connection import Connection
from heteps.workers.keras import logs, private, support
from heteps.workers.keras.callbacks import Callbacks, listed
from heteps.workers.keras.feed import ArrayFeed, check_arrays
from heteps.workers.keras.training import Training
from heteps.workers.keras.variables import rule_of

_KERAS_BATCH_SIZE = 32


def fit(
    strategy: Any,
    connection: Connection,
    model: Any,
    /,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
) -> Any:
    given = listed(callbacks)
    support.check_compiled(model)
    support.check_callbacks(given)
    support.check_built(model)
    rule_of(model.optimizer)
    check_arrays(x)
    if steps_per_epoch is not None or keras.config.max_steps_per_epoch():
        raise Unsupported("steps_per_epoch", "Leave it out: an epoch is one pass over the arrays.")
    if shuffle == "batch":
        raise Unsupported('shuffle="batch"', "Use True or False.")
    reference = whole("batch_size", _KERAS_BATCH_SIZE if batch_size is None else batch_size)
    epochs = min(whole("epochs", epochs, 0), keras.config.max_epochs() or epochs)
    numbers = range(whole("initial_epoch", initial_epoch, 0), epochs)
    validated = _validated_epochs(validation_freq, epochs)
    if validation_split and validation_data is None:
        (x, y, sample_weight), validation_data = private.split_for_validation((x, y, sample_weight), validation_split)
    validation = None if validation_data is None else keras.utils.unpack_x_y_sample_weight(validation_data)

    feed = ArrayFeed(x, y, sample_weight, class_weight)
    same = {
        "examples": feed.size,
        "shapes": [spec.shape.as_list()[1:] for spec in feed.specs],
        "epochs": numbers.stop,
        "first_epoch": numbers.start,
    }
    training = Training(strategy, connection, model, feed, reference, same)

    def beat() -> None:
        connection.statistics["activity"] += 1

    steps = math.ceil(feed.size / reference)
    hooks = Callbacks(given, model, strategy.is_chief, beat, verbose=verbose, epochs=epochs, steps=steps)
    model.stop_training = False
    hooks.all.on_train_begin()
    epoch_logs = None
    for epoch in numbers:
        model.reset_metrics()
        hooks.all.on_epoch_begin(epoch)
        training.synchronize()
        found = training.epoch({"epoch": epoch, "epochs": numbers.stop, "shuffle": bool(shuffle)}, hooks)
        if validation and strategy.is_chief and epoch + 1 in validated:
            results = model.evaluate(
                *validation[:2],
                sample_weight=validation[2],
                batch_size=validation_batch_size or batch_size,
                steps=validation_steps,
                callbacks=hooks.all,
                return_dict=True,
            )
            found |= {f"val_{name}": value for name, value in logs.plain(results).items()}
        if given:  # one of them may save the model
            training.fetch_slots()
        epoch_logs = logs.for_callbacks(connection.run(connection.protocol.share({"logs": found}))["logs"])
        hooks.all.on_epoch_end(epoch, epoch_logs)
        training.synchronize()
        if model.stop_training:
            break
    training.fetch_slots()
    hooks.all.on_train_end(epoch_logs)
    training.synchronize()
    return model.history


def _validated_epochs(frequency: object, epochs: int) -> range | list[int]:
    if isinstance(frequency, list):
        return frequency
    if not isinstance(frequency, int) or frequency < 1:
        raise HetepsError(f"validation_freq must be a whole number from 1 up, or a list of epochs, not {frequency!r}.")
    return range(frequency, epochs + 1, frequency)
