"""Sources of training data: each offers numbered positions, from which a batch can be taken.

Data that comes in batches is given `reference` positions for each, so that leases, batch sizes and sync rounds
mean the same as they do for arrays. The examples of a shorter batch are spread evenly over its positions.
"""

import random
import time
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.training import Batching
from heteps.transport.threads import DaemonExecutor
from heteps.workers import randomness
from heteps.workers.keras import private
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.converted import Converted
from heteps.workers.keras.reader import Arrays as Arrays
from heteps.workers.keras.reader import BatchReader, checksum
from heteps.workers.order import Permutation

View = Callable[[Any], NDArray[Any] | None]  # `Backend.view`

KERAS_BATCH_SIZE = 32


class Source:
    """The base class of training data."""

    reference: int  # the batch size that the learning rate was chosen for
    length: int | None = None  # positions, if they are known in advance
    cut: Batching = "given"
    nominal = True  # positions are not examples one for one
    unit: int | None = None  # positions of one file
    files: Sequence[str] | None = None  # their paths, if the data is leased by file
    taken = 0  # how many positions of the last `take` lay before the end of the data
    inexact = 0  # and how many of its examples stood in for others, or were missing
    sample: Arrays  # a batch to trace the step on
    draws_from: Collection[str] = ()  # the libraries whose global streams decide its order at any moment
    indexed: Any = None  # if its batches can be loaded in any order: all of them, as a PyDataset offers them
    alone = False  # whether those are to go on as they would on one machine
    _nested: Any
    _view: View

    def prepare(self) -> int:
        """Get ready for the next pass through the data, and propose a seed for its order."""
        return random.getrandbits(32)

    def restart(self, seed: int, *, listed: bool = False) -> None:
        """Start that pass, with the chief's seed. `listed` is as in `Permutation`."""

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        """The batch at these positions, or None after the data's end. This worker's lease goes on to `until`."""
        raise NotImplementedError

    def order_checksum(self) -> int | None:
        """A number, taken once a pass is prepared, that differs between workers if their orders do."""
        return None

    def pause(self) -> None:
        """Wait for what is being loaded ahead, at the end of this worker's part in an epoch."""

    def close(self, position: int) -> None:
        """Note that `fit` has ended, and that another epoch would have started at this position."""

    def on_epoch(self, hook: str) -> None:
        """Tell the user's object that an epoch begins or ends."""

    def nest(self, tensors: Sequence[Any]) -> Any:
        """Leaves in the structure that `train_step` expects."""
        if type(self._nested) is tuple and self._nested == (0,) * len(tensors):  # the usual batch, at every step
            return tuple(tensors)
        rest = iter(tensors)
        leaves = [None if leaf is None else next(rest) for leaf in keras.tree.flatten(self._nested)]
        return keras.tree.pack_sequence_as(self._nested, leaves)

    def _leaves(self, nested: Any) -> Arrays:
        nested = keras.tree.lists_to_tuples(nested)
        self._nested = keras.tree.map_structure(lambda leaf: None if leaf is None else 0, nested)
        arrays: list[Any] = []
        for leaf in (leaf for leaf in keras.tree.flatten(nested) if leaf is not None):
            if (array := leaf if isinstance(leaf, np.ndarray | np.generic | Converted) else self._view(leaf)) is None:
                raise Unsupported("sparse or ragged training data", "Give `fit` dense arrays.")
            arrays.append(array if isinstance(array, Converted) else np.asarray(array))
        if not all(array.ndim and len(array) == len(arrays[0]) for array in arrays):
            raise HetepsError("The training data is not in batches. Call `batch` on the dataset.")
        return arrays


class ArraySource(Source):
    """Arrays in memory, with one position for each example."""

    cut, nominal = "free", False

    def __init__(self, view: View, nested: Any, reference: Callable[[int], int], shuffle: bool) -> None:
        self._view, self._shuffle = view, shuffle
        self.arrays = self._leaves(nested)
        self.length = len(self.arrays[0])
        if not self.length:
            raise HetepsError("The training data has no examples.")
        self.reference = reference(self.length)
        self.sample = [array[: self.reference].copy() for array in self.arrays]

    def restart(self, seed: int, *, listed: bool = False) -> None:
        self._order = Permutation(len(self.arrays[0]), seed, shuffle=self._shuffle, listed=listed)

    def take(self, start: int, stop: int, until: int) -> Arrays:
        self.taken = stop - start
        return self.select(self._order[start:stop])

    def select(self, indices: NDArray[np.intp]) -> Arrays:
        return [array[indices] for array in self.arrays]


class BatchedSource(Source):
    """The base class of data that comes in batches, which are cut and joined to fit a lease."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        self._view, self._data = view, arguments.x
        self._class_weight, self._shuffle = arguments.class_weight, bool(arguments.shuffle)
        for name in ("y", "sample_weight"):
            if getattr(arguments, name) is not None:
                raise HetepsError(f"Leave out `{name}`: with a {type(self._data).__name__} it is part of the data.")

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        size, parts, self.inexact = self.reference, [], 0
        for number in range(start // size, -(-stop // size)):
            if (found := self._batch(number, -(-until // size))) is None:
                break
            batch, exact = found
            edges = (max(start - number * size, 0), min(stop - number * size, size))
            first, last = (edge * len(batch[0]) // size for edge in edges)
            parts.append([leaf[first:last] for leaf in batch])
            self.inexact += 0 if exact else last - first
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

    def _batch(self, number: int, until: int) -> tuple[Arrays, bool] | None:
        """A batch, and whether it is that one and does not stand in for it."""
        raise NotImplementedError

    def _standard(self, batch: Any) -> Arrays:
        return self._leaves(private.standard_batch(batch, self._class_weight))

    def _begin_with(self, sample: Arrays | None) -> None:
        if sample is None or not len(sample[0]):
            raise HetepsError("The training data has no examples.")
        self.sample, self.reference = sample, len(sample[0])


def batch_checksum(batch: Arrays) -> int:
    """A checksum of the batch's last array, which is mostly the labels: random augmentation leaves those alone."""
    return checksum(batch[-1])


class IndexedSource(BatchedSource):
    """A PyDataset. A worker loads only the batches that it has leased."""

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        self.indexed = dataset = self._data
        if dataset.use_multiprocessing:
            raise Unsupported("use_multiprocessing=True in a PyDataset", "Use threads, or more heteps workers.")
        self._count = dataset.num_batches
        self._begin_with(self._load(0) if self._count != 0 else None)
        dataset.on_epoch_end()  # as Keras does before the first epoch, which many datasets rely on to shuffle
        self.length = None if self._count is None else self._count * self.reference
        self._ahead = min(dataset.workers, dataset.max_queue_size) if dataset.workers > 1 else 0
        self._loading: dict[int, Future[Arrays]] = {}
        self._unwanted: list[Future[Arrays]] = []  # of leases that were lost
        self._order: Permutation | None = None

    def order_checksum(self) -> int | None:
        hooks = ("on_epoch_begin", "on_epoch_end")
        if all(getattr(type(self._data), hook) is getattr(keras.utils.PyDataset, hook) for hook in hooks):
            return None  # it does not shuffle itself
        with randomness.seeded(0):
            return batch_checksum(self._load(0))

    def restart(self, seed: int, *, listed: bool = False) -> None:
        if self._count is not None:
            self._order = Permutation(self._count, seed, shuffle=self._shuffle, listed=listed)

    def pause(self) -> None:
        futures.wait([*self._loading.values(), *self._unwanted])
        self._loading, self._unwanted = {}, []

    def on_epoch(self, hook: str) -> None:
        getattr(self._data, hook)()
        if self._data.num_batches != self._count:
            raise Unsupported("a PyDataset whose length changes", "Keep its length, or call `fit` for each length.")

    def _load(self, index: int) -> Arrays:
        return self._standard(self._data[index])

    def _batch(self, number: int, until: int) -> tuple[Arrays, bool]:
        loading = {}
        for wanted in range(number, min(until, number + 1 + self._ahead)):
            if (future := self._loading.pop(wanted, None)) is None:
                index = wanted if self._order is None else self._order.at(wanted)
                if self._ahead:
                    future = DaemonExecutor().submit(self._load, index)
                else:
                    future = Future()
                    future.set_result(self._load(index))
            loading[wanted] = future
        self._unwanted += [future for future in self._loading.values() if not future.done()]
        self._loading = loading
        return loading[number].result(), True


class SequentialSource(BatchedSource):
    """The base class of data that has no index. Every worker reads all of it, and keeps its own batches."""

    kept_bytes = 64 << 20  # of the latest batches, for a lease that another worker did not finish
    first_seconds = 0.0  # that the first batch took
    _reader: BatchReader
    _started = False  # whether its first pass has

    def peek(self, number: int) -> Arrays | None:
        """A batch of the open pass, with no lease. None after its end."""
        started, found = time.monotonic(), self._reader.batch(number)
        self.first_seconds = self.first_seconds or time.monotonic() - started
        return found[0] if found else None

    def _batch(self, number: int, until: int) -> tuple[Arrays, bool] | None:
        return self._reader.batch(number)


_Generator = Generator[Any, None, None]
# For a later `fit`: how many batches of each generator other workers may have read beyond this one, and its streams.
_BEHIND: WeakKeyDictionary[_Generator, tuple[int, randomness.States]] = WeakKeyDictionary()


class GeneratorSource(SequentialSource):
    """A Python generator, which gives one pass. It draws from random streams of its own, which all workers share."""

    kept_bytes = 256 << 20  # since it cannot be opened again

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        behind, self._streams = _BEHIND.pop(self._data, (0, randomness.states(randomness.SCRIPTS)))
        with randomness.continued(self._streams):
            before = randomness.checksums(self._streams)
            for _ in range(behind):
                next(self._data, None)
            self._reader = BatchReader(map(self._copied, self._data), None, self.kept_bytes)
            self._begin_with(super().peek(0))
            drawn = {name for name, _ in randomness.checksums(self._streams).items() - before.items()}
        randomness.branch("after a generator", drawn)  # or the next one would draw the same batches

    def prepare(self) -> int:
        if self._started:  # it has run out, even if this worker has not read that far
            self._reader.close()
        self._started = True
        return 0

    def peek(self, number: int) -> Arrays | None:
        with randomness.continued(self._streams):
            return super().peek(number)

    def take(self, start: int, stop: int, until: int) -> Arrays | None:
        with randomness.continued(self._streams):
            return super().take(start, stop, until)

    def close(self, position: int) -> None:
        _BEHIND[self._data] = max(position // self.reference - self._reader.furthest, 0), self._streams

    def _copied(self, batch: Any) -> Arrays:
        """A generator may fill the same arrays for every batch."""
        return [array.copy() for array in self._standard(batch)]
