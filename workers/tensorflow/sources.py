"""TensorFlow's sources of training data: a `tf.data.Dataset`, and the files of `distribute_files`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from heteps.errors import HetepsError, Unsupported
from heteps.workers import randomness
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.reader import Arrays, BatchReader
from heteps.workers.keras.sources import KERAS_BATCH_SIZE, SequentialSource, View, batch_checksum
from heteps.workers.order import Permutation
from heteps.workers.tensorflow import private, private_random
from heteps.workers.tensorflow.shuffles import Shuffles

_FILE_POSITIONS = 1 << 40  # more than any file has


@dataclass(frozen=True)
class Files:
    """Training data that is leased a file at a time, as `strategy.distribute_files` returns it."""

    paths: Sequence[str]
    read: Callable[[str], Any]


class _TensorSource(SequentialSource):
    """The base class of data that is read through tf.data."""

    def _arrays(self, dataset: Any) -> Iterator[Arrays]:
        """Most batches are other workers', so only the first is checked, unless each needs its classes' weights."""
        standard, weighs = self._standard, self._class_weight is not None
        for number, batch in enumerate(dataset):
            if weighs or not number:
                yield standard(batch)
            else:
                yield [private.view(leaf) for leaf in keras.tree.flatten(batch) if leaf is not None]


class DatasetSource(_TensorSource):
    """A tf.data.Dataset of batches. Each pass has one order, on every worker and however often it is opened."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        self._shuffles = Shuffles(self._data)
        # Such a generator runs in TensorFlow's threads, ahead of the batch that is wanted.
        self.draws_from = randomness.SCRIPTS if private_random.runs_a_generator(self._data) else ()
        self._open()
        self._begin_with(self.peek(0))
        count = int(self._data.cardinality())
        self.length = count * self.reference if count > 0 else None
        self.cut = "given" if _has_fixed_shapes(self._data) else "whole"

    def order_checksum(self) -> int | None:
        first = self.peek(0)
        return batch_checksum(first) if first else None

    def prepare(self) -> int:
        if self._started:  # the iterator that gave the sample also serves the first pass
            self.close(0)
            self._open()
        self._started = True
        self.peek(0)  # even a worker that replays this pass must start it, since a generator may count its passes
        return 0

    def close(self, position: int) -> None:
        """Stop the iterator's threads. Workers have read on for different lengths, so their streams must agree anew."""
        self._reader.close()
        self._shuffles.advance()
        if not self.alone:
            randomness.restore(self._streams)
            randomness.branch("after a pass", self._streams)

    def _open(self) -> None:
        self._streams = randomness.states(self.draws_from)
        self._reader = BatchReader(self._batches(), self._batches, self.kept_bytes)

    def _batches(self) -> Iterator[Arrays]:
        randomness.restore(self._streams)
        self._shuffles.rewind()
        return self._arrays(self._data)


class FileSource(_TensorSource):
    """The files of `distribute_files`. A lease is one file, so a worker opens only its own."""

    cut, unit = "free", _FILE_POSITIONS

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        if arguments.steps_per_epoch:
            raise Unsupported("steps_per_epoch with distribute_files", "Leave it out: an epoch reads every file.")
        self.reference = size = arguments.batch_size or KERAS_BATCH_SIZE
        self.files = self._data.paths
        self.length = len(self._data.paths) * _FILE_POSITIONS
        self._seed = 0
        first = self._dataset(0)  # for its shapes: nothing is read
        if not _has_fixed_shapes(first):
            raise HetepsError("The examples of distribute_files must have a fixed shape. Use tf.ensure_shape.")
        zeros = tf.nest.map_structure(lambda spec: tf.zeros((size, *spec.shape[1:]), spec.dtype), first.element_spec)
        self.sample = self._standard(zeros)

    def restart(self, seed: int, *, listed: bool = False) -> None:
        self._seed, self._order = seed, Permutation(len(self._data.paths), seed, shuffle=self._shuffle, listed=listed)
        self._file: int | None = None

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        file, first = divmod(start, _FILE_POSITIONS)
        if file != self._file:
            self._file, batches = file, partial(self._batches, self._order.at(file))
            self._reader = BatchReader(batches(), batches, self.kept_bytes)
        return super().take(first, first + stop - start, 0)

    def _batches(self, index: int) -> Iterator[Arrays]:
        return self._arrays(self._dataset(index))

    def _dataset(self, index: int) -> Any:
        with randomness.seeded((self._seed, index)):  # a worker that takes the file over must find its order
            examples = self._data.read(self._data.paths[index])
        if not isinstance(examples, tf.data.Dataset):
            raise HetepsError("The function given to distribute_files must return a tf.data.Dataset of examples.")
        return examples.batch(self.reference).prefetch(2)


def sampled(dataset: Any) -> Iterator[Any]:
    """A pass through a dataset, in the same order each time.

    It is empty for a dataset that reading would harm: a generator may lose batches, and a cache locks its file.
    """
    if private_random.runs_a_generator(dataset) or any(map(private_random.cache_file, private_random.stages(dataset))):
        return
    Shuffles(dataset).rewind()
    yield from dataset


def _has_fixed_shapes(dataset: Any) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return all(spec.shape[1:].is_fully_defined() for spec in specs if isinstance(spec, tf.TensorSpec))
