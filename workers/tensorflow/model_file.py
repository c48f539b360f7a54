"""The variables and the embedding tables of the model in a `.keras` file."""

from pathlib import Path

from heteps.protocol.layout import Variable
from heteps.tables.spec import Table
from heteps.workers.keras.model_file import read
from heteps.workers.tensorflow.embedding import layer  # noqa: F401 (Keras must know it to load it)
from heteps.workers.tensorflow.embedding.tables import table_specs


def variables_in(path: Path, *, local: bool = False) -> tuple[list[Variable], list[Table], bool]:
    """Variables, tables, and whether they are counted with the file's optimizer. If not, that is Adam."""
    shared, optimizer, is_own = read(path, local=local)
    return [each.described for each in shared], table_specs(shared, [optimizer], 0, path), is_own
