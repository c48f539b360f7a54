"""`heteps export`, which turns a checkpoint into a file of weights or a Keras model."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from heteps.cli.options import check_model
from heteps.config import installed
from heteps.coordinator import saved_job
from heteps.errors import HetepsError
from heteps.servers.checkpoints import disk, series
from heteps.servers.checkpoints.checkpoint import Checkpoint
from heteps.servers.checkpoints.weights import write_weights


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A job's checkpoint folder, or one checkpoint in it.")],
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="A new file (default weights.safetensors, or trained.keras with --model)."),
    ] = None,
    model: Annotated[
        Path | None, Option(metavar="MODEL.keras", help="Write this Keras model, with the checkpoint's weights.")
    ] = None,
) -> None:
    """Write the weights of the newest good checkpoint to a file, with no cluster."""
    output = output or Path("trained.keras" if model else "weights.safetensors")
    if model and output.suffix != ".keras":
        raise HetepsError(f"With --model the output is a Keras model, so its name must end in .keras, unlike {output}.")
    if model:
        check_model(model, "Writing")
    elif output.suffix == ".keras":
        raise HetepsError("A checkpoint holds no architecture, so a .keras file needs --model MODEL.keras.")
    try:
        with _new_file(output, folder) as partial, closing(_chosen(folder)) as saved:
            if model:
                _write_model(saved, model, partial)
            else:
                write_weights(saved, partial)
    except OSError as error:
        raise HetepsError(f"{output} cannot be written: {error.strerror or error}. Choose another --output.") from None
    print(f"Wrote the {len(saved.entries)} variable(s) of {saved.path} to {output}.")
    with suppress(HetepsError):  # the weights are good even if a later release has changed the job's part
        print(f"They are those of {saved_job.progress(saved_job.load(saved.name, saved.state))}.")


def _chosen(folder: Path) -> Checkpoint:
    try:
        saved = series.only(folder) if series.is_checkpoint(folder) else series.newest(folder)
    except OSError as error:
        raise HetepsError(f"{folder} cannot be read: {error.strerror}. Give the job's --checkpoint-dir.") from None
    if saved is None:
        raise HetepsError(f"There is no checkpoint in {folder}. Give the job's --checkpoint-dir, once it has one.")
    return saved


@contextmanager
def _new_file(output: Path, folder: Path) -> Iterator[Path]:
    """A path to write to, which then becomes `output` in one step."""
    taken = HetepsError(f"{output} exists already. Remove it, or choose another --output.")
    if os.path.lexists(output):
        raise taken
    beside, source = (Path(os.path.realpath(path)) for path in (output.parent, folder))
    if beside == source or (beside.parent == source and series.is_checkpoint(beside)):
        raise HetepsError(f"{output} would lie among the checkpoints. Choose an --output outside {folder}.")
    with tempfile.TemporaryDirectory(prefix=".heteps-export-", dir=beside) as scratch:
        partial = Path(scratch, output.name)
        yield partial
        disk.sync(partial)
        try:
            os.link(partial, output)  # unlike a rename, it never replaces a file that has appeared meanwhile
        except OSError:  # that, or the file system has no hard links
            if os.path.lexists(output):
                raise taken from None
            partial.rename(output)


def _write_model(saved: Checkpoint, path: Path, output: Path) -> None:
    from heteps.workers.keras.model_file import load

    on_tensorflow = installed.configured() == "tensorflow"
    import_module(installed.embedding_module())  # Keras must know heteps.Embedding to load it, or to refuse it
    model = load(path)
    pairs = list(zip_longest(model.weights, saved.entries))
    for position, (weight, entry) in enumerate(pairs):
        if weight is None or entry is None or (tuple(weight.shape), weight.dtype) != (entry.shape, entry.dtype):
            ours = "missing" if weight is None else f"{weight.path} ({weight.dtype} {list(weight.shape)})"
            theirs = "missing" if entry is None else f"{entry.name} ({entry.dtype} {list(entry.shape)})"
            raise HetepsError(
                f"{saved.path} is of another model: variable {position} is {theirs} there, but {ours} in {path}. "
                "Give the model that the job trained, built."
            )
    for weight, entry in pairs:
        data = np.empty(entry.nbytes, np.uint8)
        saved.read_variable(entry.position, 0, data)
        weight.assign(data.view(entry.dtype).reshape(entry.shape))  # Keras has taught NumPy bfloat16 and its kin
    (_with_tables(saved, model, path) if on_tensorflow else model).save(output)


def _with_tables(saved: Checkpoint, model: Any, path: Path) -> Any:
    """The model in stock layers, with the checkpoint's rows."""
    from heteps.workers.tensorflow.embedding import conversion

    layers = {id(layer.weights[0]): layer for layer in conversion.tables_in(model) if layer.built}
    for each in (each for each in saved.tables if each.table.anchor is not None):
        if not (layer := layers.get(id(model.weights[each.table.anchor]))):
            raise HetepsError(f"{saved.path} is of another model: it has a table '{each.table.name}', unlike {path}.")
        layer.restore(*each.whole(), each.table.initial.seed)
    return conversion.to_keras(model)
