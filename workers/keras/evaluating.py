"""`fit` on an evaluator: it trains nothing, and validates the job's weights whenever an epoch has ended."""

import inspect
from typing import Any, NoReturn

import keras

from heteps.tables.spec import Table
from heteps.workers.evaluator import Evaluator, give_up
from heteps.workers.keras import logs, private, support
from heteps.workers.keras.callbacks import listed
from heteps.workers.keras.datasets import undistributed
from heteps.workers.keras.fit import fit
from heteps.workers.keras.tables.handle import BY_ANCHOR


def follow(evaluator: Evaluator, model: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    """It exits at the job's end. So the rest of the script never saves or judges weights that are out of date."""
    bound = inspect.signature(fit).bind(None, None, None, model, *args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    data = undistributed(given["validation_data"])
    if data is None and given["validation_split"]:
        arrays = given["x"], given["y"], given["sample_weight"]
        _, data = private.split_for_validation(arrays, given["validation_split"])
    if data is None:
        give_up("`fit` has no validation_data, so there is nothing to evaluate.")
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    options = {"sample_weight": sample_weight, "batch_size": given["validation_batch_size"] or given["batch_size"]}
    model.evaluate(x, y, steps=1, verbose=0, **options)  # builds a model that is not built yet
    callbacks = [callback for callback in listed(given["callbacks"]) if not support.is_writer(callback)]
    options |= {"steps": given["validation_steps"], "callbacks": callbacks, "return_dict": True, "verbose": 0}
    epochs = 0
    while True:
        epochs = evaluator.run(evaluator.protocol.epochs(epochs + 1))
        values = evaluator.run(evaluator.protocol.weights([tuple(weight.shape) for weight in model.weights]))
        model.set_weights([value.copy() for value in values])
        _attach(evaluator, model)
        for layer in private.layers(model):
            if isinstance(layer, keras.layers.Normalization):  # it computes with a copy of its weights
                layer.finalize_state()
                model.test_function = None
        results = logs.plain(model.evaluate(x, y, **options))
        shown = (f"val_{name}: {f'{v:.4f}' if isinstance(v, float) else v}" for name, v in results.items())
        print(f"After epoch {epochs}: {' - '.join(shown)}", flush=True)


def _attach(evaluator: Evaluator, model: Any) -> None:
    """Make each `heteps.Embedding` look its rows up on the job's servers."""
    handles = {at: handle for at, weight in enumerate(model.weights) if (handle := BY_ANCHOR.get(id(weight.value)))}
    tables = {table.anchor: table for table in evaluator.protocol.tables if table.anchor is not None}
    own, theirs = _shapes({at: handle.table for at, handle in handles.items()}), _shapes(tables)
    if own != theirs:
        give_up(f"its heteps.Embedding tables have the shapes {[*own.values()]}, and the job's {[*theirs.values()]}.")
    for at, handle in handles.items():
        handle.table, handle.connection, handle.given = tables[at], evaluator, None


def _shapes(tables: dict[int, Table]) -> dict[int, tuple[int | None, int]]:
    return {at: (table.size, table.width) for at, table in tables.items()}
