"""The interface between `fit` and the framework that Keras runs on, such as TensorFlow."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from heteps.optimizers.kernels import Floats
from heteps.tables.spec import Table
from heteps.workers.buffers import Buffers
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator
from heteps.workers.exchange import PushedRows
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.binding import VariableBinding
from heteps.workers.keras.own_optimizers import CountedOptimizers
from heteps.workers.keras.sources import Arrays, Source
from heteps.workers.keras.variables import SharedVariable
from heteps.workers.rows import FirstRows


class StepResult(NamedTuple):
    """What one training step has computed."""

    gradients: list[Floats]  # one for each of `TrainStep.trained`
    rate: float | None  # None if the step made no update, as under accumulation or after an overflow
    counts: bool  # whether it added to `optimizer.iterations`
    metrics: NDArray[np.float64]  # this worker's metric variables, end to end
    logs: dict[str, Any]  # tensors


class TrainStep(Protocol):
    """A model's `train_step` as a function that returns the optimizer's update and does not apply it."""

    trained: list[int]  # the positions in `model.weights` of those that get a gradient
    written: set[int]  # of those that the step may assign
    only_read: set[int]  # of those that can safely live in the worker's buffer

    def __call__(self, iteration: int, arrays: Arrays, *, usual: bool) -> StepResult:
        """Run on one batch. A `usual` batch has a size that will come again, and is worth compiling for."""

    def time(self, steps: int) -> float:
        """The seconds of the shortest of so many trial steps, which leave no trace in the model."""


class LocalStep(Protocol):
    """A model's `train_step` as it is, which updates the variables itself."""

    written: set[int]  # the positions in `model.weights` of those that it may change
    trained: set[int]  # of those that an optimizer updates

    @property
    def optimizers(self) -> CountedOptimizers: ...

    def __call__(self, arrays: Arrays, *, usual: bool) -> tuple[NDArray[np.float64], dict[str, Any]]:
        """Run on one batch. Returns the metrics and the logs, as in `StepResult`."""

    def in_epoch(self) -> AbstractContextManager[None]:
        """The context of an epoch's steps."""


class EmbeddingTables(Protocol):
    """The embedding tables of a model. Among its variables, a small *anchor* weight stands for each."""

    declared: list[Table]  # with those of earlier models that are still in use. The chief's count
    signature: list[list[int | None]]  # what must be equal on all workers
    anchors: Collection[int]  # positions among the variables
    trained: bool  # whether an optimizer trains any table

    def first_rows(self, declared: list[Table]) -> Iterator[FirstRows]:
        """The rows that the script has given to new tables, for the chief to upload."""

    def adopt(self, declared: list[Table]) -> bool:
        """Read rows from the declared tables. Returns whether this worker's may have differed from the chief's."""

    def replaced(self) -> str | None:
        """The name of a table that the script has given new weights since the declaration."""

    def take_rows(self, gradients: Sequence[tuple[int, Floats]]) -> PushedRows:
        """The rows' gradients that the anchors among these variables' gradients stand for."""

    def restart_norms(self) -> None:
        """Note that the gradients so far will not be accumulated with those that follow."""


class Backend(Protocol):
    """A framework that Keras runs on."""

    kinds_of_data: str  # that `fit` takes on it, in words

    @property
    def only_local(self) -> str | None:
        """If it has no other mode than local, the words that say so after "since"."""

    def view(self, value: Any) -> NDArray[Any] | None:
        """A dense tensor or a variable as an array, with no copy if it is in main memory. None for anything else."""

    def source(self, arguments: FitArguments) -> Source | None:
        """The training data, if it is one of the framework's own datasets."""

    def batches(self, data: Any) -> Callable[[], Iterator[Any]] | None:
        """For one of the framework's datasets, a function that starts the same pass through it each time."""

    def lookup_checksum(self, value: Any) -> int | None:
        """A checksum of all entries, in any order, if the value is one of the framework's lookup tables."""

    def compile(self, model: Any, source: Source) -> TrainStep:
        """The model's step. This builds whatever of the model, its metrics and its optimizer is not built yet."""

    def compile_local(self, model: Any, source: Source) -> LocalStep:
        """Likewise for local mode."""

    def uses_tables(self, connection: Connection, variables: Sequence[Any]) -> bool:
        """Whether a model with these variables has embedding tables, or the job holds those of an earlier one."""

    def bind(self, shared: Sequence[SharedVariable], buffers: Buffers) -> VariableBinding: ...

    def tables(
        self, connection: Connection, shared: Sequence[SharedVariable], optimizers: Sequence[Any]
    ) -> EmbeddingTables: ...

    def attach_tables(self, evaluator: Evaluator, model: Any) -> None:
        """Make the tables of an evaluator's model read their rows from the job's servers."""
