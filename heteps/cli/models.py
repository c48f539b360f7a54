"""The model that `heteps plan` or `heteps simulate` is given, and what they assume about it."""

import os
import sys
from pathlib import Path

from heteps import optimizers
from heteps.cli import options
from heteps.config import installed
from heteps.errors import HetepsError, Unsupported, listed
from heteps.prediction import safetensors_file
from heteps.protocol.layout import Variable
from heteps.tables.spec import Table

_PICKLES = (".pt", ".pth", ".bin", ".ckpt")


def assume(what: str) -> None:
    print(f"heteps: assuming {what}.", file=sys.stderr)


def chosen_mode(model: Path | None, given: str | None) -> str:
    """The mode to predict. By default it is async, unless the model seems to be for PyTorch or JAX."""
    if model is None:
        return "async" if given is None else given
    if _is_safetensors(model):
        seems = "PyTorch and JAX always train in local mode"
    else:
        options.check_model(model, "Reading")
        if (backend := installed.configured()) == "tensorflow":
            return "async" if given is None else given
        seems = f"Keras runs on {installed.FRAMEWORKS.get(backend, backend)} here, and then always trains in local mode"
    if given is None:
        assume(f"local mode, since {seems}. For a job on TensorFlow, give --mode")
    elif given != "local":
        assume(f"a job on TensorFlow or the NumPy client, since {seems}")
    return "local" if given is None else given


def saved_variables(model: Path, mode: str, optimizer: str | None) -> tuple[list[Variable], list[Table]]:
    """The model's variables with the rules of the servers' optimizer, which local mode replaces, and its tables."""
    if _is_safetensors(model):
        return _of_safetensors(model, mode, optimizer), []
    if optimizer is not None:
        raise HetepsError(f"{model} already has an optimizer. Leave out --optimizer.")
    if installed.configured() == "tensorflow":
        from heteps.workers.tensorflow.model_file import variables_in
    else:
        from heteps.workers.keras_backends.model_file import variables_in

    variables, tables, compiled = variables_in(model, local=mode == "local")
    if tables and mode == "local":
        raise Unsupported(f"the table '{tables[0].name}' in local mode", "Give --mode async.")
    if not compiled and mode != "local":
        print(f"heteps: {model} is not compiled, so it is counted with the state of Adam.", file=sys.stderr)
    return variables, tables


def _of_safetensors(model: Path, mode: str, optimizer: str | None) -> list[Variable]:
    variables = safetensors_file.variables_in(model, optimizers.named("adam" if optimizer is None else optimizer, {}))
    count = sum(variable.nbytes // 4 for variable in variables if variable.rule.pushed)
    assume(
        f"that all {count:,} floating-point weights of {model} are trained, and exchanged as float32. "
        "If most are frozen, as with LoRA, give a file of the others"
    )
    if mode == "local" and optimizer is not None:
        print("heteps: --optimizer changes nothing in local mode, where the servers run none.", file=sys.stderr)
    elif mode != "local" and optimizer is None:
        assume("Adam on the servers. Give --optimizer")
    return variables


def _is_safetensors(model: Path) -> bool:
    """Whether it is that or a Keras model. What is neither, by its name, is refused."""
    if os.path.isdir(model) and not os.path.exists(model / "metadata.json"):  # which Keras's own folders have
        files = sorted(str(file) for pattern in ("*.safetensors", "*.keras") for file in model.glob(pattern))
        such = f", such as {listed(files, 3)}" if files else ""
        raise HetepsError(f"{model} is a folder. Give one .safetensors or .keras file{such}.")
    if model.suffix in _PICKLES:
        raise Unsupported(
            f"reading {model}, since a pickle can run code",
            "Save it with safetensors.torch.save_model(model, 'model.safetensors').",
        )
    if model.name.endswith(".safetensors.index.json"):
        raise Unsupported("a model in several files", "Save it as one, or give `heteps simulate` --parameters.")
    if model.suffix == ".safetensors" and not os.path.exists(model):
        raise HetepsError(f"There is no model {model}. Save one with safetensors.torch.save_model.")
    return model.suffix == ".safetensors"
