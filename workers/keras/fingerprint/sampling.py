"""Taking a fingerprint. Data that must be loaded is read for a fixed time, so slow data gives a smaller sample."""

import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from types import GeneratorType
from typing import Any

import keras
import numpy as np

from heteps.transport.threads import spawn
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.converted import Converted
from heteps.workers.keras.fingerprint.comparison import TableSample
from heteps.workers.keras.fingerprint.samples import Batch, DataSample, Field, Role, Sampler, of_arrays
from heteps.workers.keras.reader import size
from heteps.workers.keras.sources import ArraySource, SequentialSource, Source

SECONDS = 0.8
_TRAINING_SHARE = 0.3  # of those. The validation data has the rest: only that can show a wrong split
_READ_AGAIN = 8  # batches, which show the fields that are random
_MOST_BATCHES, _MOST_KEPT_BYTES = 4096, 64 << 20
_ROLES: tuple[Role, ...] = ("inputs", "labels", "sample weights")
_FLOAT_STATE = {"bin_boundaries": "bin boundaries", "idf_weights_const": "idf weights"}  # by a layer's attribute
_MOST_FLOATS = 256

_Numbered = Iterable[tuple[int, Any]]


def of_layers(backend: Backend, layers: Sequence[Any]) -> list[TableSample]:
    """The state of these layers that is no weight. A TextVectorization lends its name to the layer inside it."""
    texts = (layer for layer in layers if isinstance(layer, keras.layers.TextVectorization))
    names, found = {id(inner): layer.name for layer in texts for inner in vars(layer).values()}, []
    for layer in layers:
        name = names.get(id(layer), layer.name)
        for attribute, value in list(vars(layer).items()):
            if (checksum := backend.lookup_checksum(value)) is not None:
                found.append(TableSample(name, "vocabulary", checksum))
            elif attribute in _FLOAT_STATE and value is not None:
                floats = np.asarray(value, np.float64).ravel()
                some = floats[:: len(floats) // _MOST_FLOATS + 1].tolist()
                found.append(TableSample(name, _FLOAT_STATE[attribute], len(floats), some))
    return found


def of_files(paths: Sequence[str]) -> int:
    """The folder is left out, since machines may have the same files in different places."""
    return zlib.crc32(os.fsencode("/".join(map(os.path.basename, paths))))


def of_data(
    backend: Backend, arguments: FitArguments, source: Source, *, loads: bool
) -> tuple[DataSample | None, DataSample | None]:
    """Samples of the training and the validation data. Unless it `loads`, of what is in memory already."""
    now = time.monotonic()
    training = _of_training(backend, arguments, source, now + SECONDS * _TRAINING_SHARE if loads else None)
    return training, _of_validation(backend, arguments, now + SECONDS if loads else None)


def _of_training(backend: Backend, arguments: FitArguments, source: Source, until: float | None) -> DataSample | None:
    if isinstance(source, ArraySource):
        return of_arrays(_fields(backend, source.nest(source.arrays)))
    if isinstance(source, SequentialSource):
        return None if source.files else _of_sequence(backend, source, arguments.steps_per_epoch, until or 0.0)
    return _of_indexed(backend, source.indexed, until) if until else None


def _of_validation(backend: Backend, arguments: FitArguments, until: float | None) -> DataSample | None:
    """This replaces a generator in `arguments` with one that has the batches which were read, and then the rest."""
    if arguments.validation_data is None:
        return None
    data = keras.utils.unpack_x_y_sample_weight(arguments.validation_data)[0]
    if isinstance(data, keras.utils.PyDataset):
        return _of_indexed(backend, data, until) if until else None
    if isinstance(data, GeneratorType):
        if not until:
            return None
        ahead = _ReadAhead(data)
        arguments.validation_data = ahead.from_start()
        return _read(backend, enumerate(ahead.read()), None, until)
    if batches := backend.batches(data):
        return _read(backend, enumerate(batches()), lambda: enumerate(batches()), until) if until else None
    return of_arrays(_fields(backend, arguments.validation_data))


class _ReadAhead:
    """A generator whose first batches another thread reads, without their being lost."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self._lock = batches, threading.Lock()
        self._kept: list[Any] = []
        self._error: Exception | None = None
        self._claimed = False

    def read(self) -> Iterator[Any]:
        room = _MOST_KEPT_BYTES
        while True:
            with self._lock:
                if self._claimed or room < 0:
                    raise BufferError("No more is read ahead, although the data goes on.")
                try:
                    batch = next(self._batches)
                except StopIteration:
                    return
                except Exception as error:
                    self._error = error
                    raise
                self._kept.append(keras.tree.map_structure(_copy, batch))
                room -= sum(getattr(leaf, "nbytes", 0) for leaf in keras.tree.flatten(batch))
            yield batch

    def from_start(self) -> Iterator[Any]:
        with self._lock:
            self._claimed = True
        while self._kept:
            yield self._kept.pop(0)
        if self._error:
            raise self._error
        for batch in self._batches:  # noqa: UP028 (`yield from` would close the script's generator along with this)
            yield batch


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _of_sequence(backend: Backend, source: SequentialSource, most: int | None, until: float) -> DataSample | None:
    """The start of the first pass. The source keeps these batches, so the epoch does not read them again."""
    sampler, room, ended = Sampler(), source.kept_bytes // 2, False
    seconds = source.first_seconds
    for number in range(min(most or _MOST_BATCHES, _MOST_BATCHES)):
        started = time.monotonic()
        if number and (room < 0 or started + seconds > until):
            break
        if (arrays := source.peek(number)) is None:
            ended = True
            break
        sampler.add(number, _fields(backend, source.nest(arrays)))
        room -= size(arrays)
        seconds = time.monotonic() - started if number else seconds
    return sampler.sample(whole=ended)


def _of_indexed(backend: Backend, dataset: Any, until: float) -> DataSample | None:
    length = dataset.num_batches

    def batches() -> _Numbered:
        return ((number, dataset[number]) for number in (count() if length is None else _coarse_to_fine(length)))

    return _read(backend, batches(), batches, until)


def _coarse_to_fine(length: int) -> Iterator[int]:
    """All numbers below `length`, in an order of which every beginning is spread over them all."""
    steps = (1 << power for power in reversed(range(length.bit_length())))
    inner = chain.from_iterable(range(step, length - 1, 2 * step) for step in steps)
    return chain(sorted({0, length - 1}) if length else (), inner)


def _read(
    backend: Backend, batches: _Numbered, again: Callable[[], _Numbered] | None, until: float
) -> DataSample | None:
    """Read in a thread, which is left to finish its batch if that takes too long."""
    sampler, lock, over, whole = Sampler(), threading.Lock(), threading.Event(), threading.Event()

    def add(some: _Numbered, most: int) -> bool:
        """Returns whether they have ended."""
        added = 0
        for number, batch in islice(some, most) if not over.is_set() else ():
            with lock:
                sampler.add(number, _fields(backend, batch))
            added += 1
            if over.is_set():
                break
        return added < most and not over.is_set()

    def read() -> None:
        with suppress(Exception):  # `fit` meets the same error when it comes to this batch
            if again:
                add(again(), _READ_AGAIN)
            if add(batches, _MOST_BATCHES):
                whole.set()

    spawn(read).join(max(until - time.monotonic(), 0))
    over.set()
    with lock:
        return sampler.sample(whole=whole.is_set())


def _fields(backend: Backend, batch: Any) -> Batch:
    """The dense arrays of a batch, or of data that is all in memory."""
    fields = {}
    for role, part in zip(_ROLES, keras.utils.unpack_x_y_sample_weight(batch), strict=True):
        for path, leaf in keras.tree.flatten_with_path(part):
            if (array := _array(backend, leaf)) is not None and array.ndim:
                fields[Field(role, "".join(f"[{key!r}]" for key in path))] = array
    return fields


def _array(backend: Backend, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | Converted):
        return leaf
    return np.asarray(leaf.to_numpy()) if hasattr(leaf, "to_numpy") else backend.view(leaf)
