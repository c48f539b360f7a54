"""The variables of the model in a `.keras` file, where Keras does not run on TensorFlow."""

from pathlib import Path

from heteps.protocol.layout import Variable
from heteps.tables.spec import Table
from heteps.workers.keras.model_file import read
from heteps.workers.keras_backends import refusals  # noqa: F401 (it has Keras refuse a heteps.Embedding by name)


def variables_in(path: Path, *, local: bool = False) -> tuple[list[Variable], list[Table], bool]:
    """Variables, no tables, and whether they are counted with the file's optimizer. If not, that is Adam."""
    shared, _, is_own = read(path, local=local)
    return [each.described for each in shared], [], is_own
