"""Sources of training data: each offers numbered positions, from which a batch can be taken.

Data that comes in batches is given `reference` positions for each, so that leases, batch sizes and sync rounds
mean the same as they do for arrays. The examples of a shorter batch are spread evenly over its positions.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.training import Batching
from heteps.transport.threads import DaemonExecutor
from heteps.workers.keras import private
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.leases import order

Arrays = list[NDArray[Any]]  # the leaves of one batch
View = Callable[[Any], NDArray[Any] | None]  # `Backend.view`

KERAS_BATCH_SIZE = 32


class Source:
    """The base class of training data."""

    reference: int  # the batch size that the learning rate was chosen for
    length: int | None = None  # positions, if they are known in advance
    cut: Batching = "given"
    nominal = True  # positions are not examples one for one
    unit: int | None = None  # positions of one file
    files: int | None = None  # how many there are, if the data is leased by file
    taken = 0  # how many positions of the last `take` lay before the end of the data
    inexact = 0  # and how many of its examples stood in for others, or were missing
    sample: Arrays  # a batch to trace the step on
    _nested: Any
    _view: View

    def restart(self, seed: int) -> None:
        """Start going through the data again."""
        raise NotImplementedError

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        """The batch at these positions, or None after the data's end. This worker's lease goes on to `until`."""
        raise NotImplementedError

    def fingerprint(self) -> int | None:
        """A number, taken before a restart, that differs between workers if their orders will."""
        return None

    def on_epoch(self, hook: str) -> None:
        """Tell the user's object that an epoch begins or ends."""

    def nest(self, tensors: Sequence[Any]) -> Any:
        """Leaves in the structure that `train_step` expects."""
        rest = iter(tensors)
        leaves = [None if leaf is None else next(rest) for leaf in keras.tree.flatten(self._nested)]
        return keras.tree.pack_sequence_as(self._nested, leaves)

    def _leaves(self, nested: Any) -> Arrays:
        nested = keras.tree.lists_to_tuples(nested)
        self._nested = keras.tree.map_structure(lambda leaf: None if leaf is None else 0, nested)
        arrays = []
        for leaf in (leaf for leaf in keras.tree.flatten(nested) if leaf is not None):
            if (array := leaf if isinstance(leaf, np.ndarray | np.generic) else self._view(leaf)) is None:
                raise Unsupported("sparse or ragged training data", "Give `fit` dense arrays.")
            arrays.append(np.asarray(array))
        if not all(array.ndim and len(array) == len(arrays[0]) for array in arrays):
            raise HetepsError("The training data is not in batches. Call `batch` on the dataset.")
        return arrays


class ArraySource(Source):
    """Arrays in memory, with one position for each example."""

    cut, nominal = "free", False

    def __init__(self, view: View, nested: Any, reference: Callable[[int], int], shuffle: bool) -> None:
        self._view, self._shuffle = view, shuffle
        self._arrays = self._leaves(nested)
        self.length = len(self._arrays[0])
        if not self.length:
            raise HetepsError("The training data has no examples.")
        self.reference = reference(self.length)
        self.sample = [array[: self.reference].copy() for array in self._arrays]

    def restart(self, seed: int) -> None:
        self._order = order(len(self._arrays[0]), seed, shuffle=self._shuffle)

    def take(self, start: int, stop: int, until: int) -> Arrays:
        self.taken = stop - start
        return self.select(self._order[start:stop])

    def select(self, indices: NDArray[np.intp]) -> Arrays:
        return [array[indices] for array in self._arrays]


class BatchedSource(Source):
    """The base class of data that comes in batches, which are cut and joined to fit a lease."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        self._view, self._data = view, arguments.x
        self._class_weight, self._shuffle = arguments.class_weight, bool(arguments.shuffle)
        for name in ("y", "sample_weight"):
            if getattr(arguments, name) is not None:
                raise HetepsError(f"Leave out `{name}`: with a {type(self._data).__name__} it is part of the data.")

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        size, parts = self.reference, []
        for number in range(start // size, -(-stop // size)):
            batch = self._batch(number, -(-until // size))
            if batch is None:
                break
            edges = (max(start - number * size, 0), min(stop - number * size, size))
            first, last = (edge * len(batch[0]) // size for edge in edges)
            parts.append([leaf[first:last] for leaf in batch])
            self.taken = min(stop, (number + 1) * size) - start
        if len(parts) < 2:
            return parts[0] if parts else None
        try:
            return [np.concatenate(leaves) for leaves in zip(*parts, strict=True)]
        except ValueError:
            raise Unsupported(
                "batch_size or speed on a worker when the dataset's batches differ in shape",
                "Remove the key from the cluster file: a faster worker takes more batches.",
            ) from None

    def _batch(self, number: int, until: int) -> Arrays | None:
        raise NotImplementedError

    def _standard(self, batch: Any) -> Arrays:
        return self._leaves(private.standard_batch(batch, self._class_weight))

    def _begin_with(self, sample: Arrays | None) -> None:
        if sample is None or not len(sample[0]):
            raise HetepsError("The training data has no examples.")
        self.sample, self.reference = sample, len(sample[0])


def batch_fingerprint(batch: Arrays | None) -> int:
    """A checksum of the batch's last array, which is mostly the labels: random augmentation leaves those alone."""
    return zlib.crc32(repr(batch[-1].reshape(len(batch[-1]), -1)[:, :8].tolist()).encode()) if batch else 0


class IndexedSource(BatchedSource):
    """A PyDataset. A worker loads only the batches that it has leased."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        dataset = self._data
        if dataset.use_multiprocessing:
            raise Unsupported("use_multiprocessing=True in a PyDataset", "Use threads, or more heteps workers.")
        self._count = dataset.num_batches
        self._begin_with(self._load(0) if self._count != 0 else None)
        dataset.on_epoch_end()  # as Keras does before the first epoch, which many datasets rely on to shuffle
        self.length = None if self._count is None else self._count * self.reference
        self._ahead = min(dataset.workers, dataset.max_queue_size) if dataset.workers > 1 else 0
        self._loading: dict[int, Future[Arrays]] = {}
        self._order: NDArray[np.intp] | None = None

    def fingerprint(self) -> int | None:
        hooks = ("on_epoch_begin", "on_epoch_end")
        if any(getattr(type(self._data), hook) is not getattr(keras.utils.PyDataset, hook) for hook in hooks):
            return batch_fingerprint(self._load(0))  # it may have shuffled itself
        return batch_fingerprint(self.sample)

    def restart(self, seed: int) -> None:
        self._loading = {}
        self._order = None if self._count is None else order(self._count, seed, shuffle=self._shuffle)

    def on_epoch(self, hook: str) -> None:
        getattr(self._data, hook)()
        if self._data.num_batches != self._count:
            raise Unsupported("a PyDataset whose length changes", "Keep its length, or call `fit` for each length.")

    def _load(self, index: int) -> Arrays:
        return self._standard(self._data[index])

    def _batch(self, number: int, until: int) -> Arrays:
        loading = {}
        for wanted in range(number, min(until, number + 1 + self._ahead)):
            if (future := self._loading.get(wanted)) is None:
                index = wanted if self._order is None else int(self._order[wanted])
                if self._ahead:
                    future = DaemonExecutor().submit(self._load, index)
                else:
                    future = Future()
                    future.set_result(self._load(index))
            loading[wanted] = future
        self._loading = loading
        return loading[number].result()


class SequentialSource(BatchedSource):
    """A generator or another iterable of batches. With no index, every worker reads it all and keeps its own."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        self._open(self._data)
        self._begin_with(self._batch(0, 0))
        self._fresh = True  # the iterator that gave the sample also serves the first epoch

    def fingerprint(self) -> int | None:
        self._rewind()
        return batch_fingerprint(self._batch(0, 0))

    def restart(self, seed: int) -> None:
        self._rewind()
        self._fresh = False

    def _rewind(self) -> None:
        if not self._fresh:
            self._open(self._batches)
            self._fresh = True

    def _open(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._iterator: Iterator[Any] = iter(batches)
        self._number = -1
        self._current: Arrays | None = None

    def _batch(self, number: int, until: int) -> Arrays | None:
        if number < self._number:  # a lease that another worker did not finish
            self._open(self._batches)
        while self._number < number:
            batch = next(self._iterator, None)
            if batch is None:
                return None
            self._number += 1
            self._current = self._standard(batch) if self._number == number else None
        return self._current
