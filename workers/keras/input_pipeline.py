"""The input pipeline of `fit`: the source of its data, and the part of that which each epoch covers."""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import GeneratorType
from typing import Any

import keras

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.training import EpochSignature
from heteps.workers.connection import Connection
from heteps.workers.keras import private
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.sources import KERAS_BATCH_SIZE, Arrays, ArraySource, IndexedSource, SequentialSource, Source
from heteps.workers.leases import Batch, Epoch
from heteps.workers.meter import COMPUTE, INPUT
from heteps.workers.trainer import Trainer


def source_of(backend: Backend, arguments: FitArguments) -> Source:
    x, batch_size, steps = arguments.x, arguments.batch_size, arguments.steps_per_epoch
    if own := backend.source(arguments):
        source = own
    elif isinstance(x, keras.utils.PyDataset):
        source = IndexedSource(backend.view, arguments)
    elif isinstance(x, GeneratorType):
        source = SequentialSource(backend.view, arguments)
    elif x is not None and private.are_arrays(x):
        source = ArraySource(
            backend.view,
            private.packed_arrays(x, arguments.y, arguments.sample_weight, arguments.class_weight),
            lambda size: batch_size or (math.ceil(size / steps) if steps else KERAS_BATCH_SIZE),
            bool(arguments.shuffle),
        )
    else:
        raise Unsupported(f"a {type(x).__name__} as training data", "Give `fit` arrays, a PyDataset or a Dataset.")
    if batch_size not in (None, source.reference):
        raise HetepsError(f"batch_size={batch_size}, but the dataset's batches have {source.reference}. Leave it out.")
    return source


def warn_of_orders(connection: Connection) -> None:
    if connection.worker.is_chief:
        warnings.warn(
            "heteps: the workers see the dataset in different orders, so an epoch repeats some examples and "
            "misses others. Give its shuffle a seed, or call keras.utils.set_random_seed before making it.",
            stacklevel=1,
        )


class InputPipeline:
    """The reader that turns each epoch's leases into batches of a source.

    With `steps_per_epoch`, an epoch takes up where the last one stopped, and is cut short where the data ends.
    """

    def __init__(self, connection: Connection, source: Source, steps: int | None) -> None:
        self.source = source
        self._connection, self._steps = connection, steps
        self._offset = 0
        self._compare_orders = connection.session.position.world_size > 1

    @property
    def steps(self) -> int | None:
        """Reference batches an epoch, where that is known."""
        length = None if self.source.unit else self.source.length
        return self._steps or (length and math.ceil(length / self.source.reference))

    def fingerprint(self, model: Any) -> bytes:
        """What this worker declares of its data and of the built model's state that is no weight."""
        return b""

    @contextmanager
    def epoch(self, trainer: Trainer, signature: EpochSignature) -> Iterator[Epoch]:
        """Open an epoch, whose signature gets its size from the data, and wind the source to its start."""
        source, meter = self.source, self._connection.session.meter
        meter.enter(INPUT)  # rewinding a dataset can take seconds
        source.on_epoch("on_epoch_begin")
        limits = [self._steps and self._steps * source.reference, source.length and source.length - self._offset]
        size = min((limit for limit in limits if limit), default=None)
        signature.examples, signature.nominal, signature.unit = size, source.nominal, source.unit
        fingerprint = source.fingerprint() if self._compare_orders and not self._offset else None
        epoch = self._connection.run(trainer.open_epoch(signature, random.getrandbits(32), fingerprint))
        if not epoch.same_order:
            self._compare_orders = False
            warn_of_orders(self._connection)
        if not self._offset:
            meter.enter(INPUT)
            source.restart(epoch.seed)
        yield epoch
        assert epoch.result
        source.on_epoch("on_epoch_end")
        ran_out = epoch.result.ran_out
        if self._steps and size and (ran_out or math.ceil(size / source.reference) < self._steps):
            warnings.warn("Your input ran out of data, so this epoch was shorter than steps_per_epoch.", stacklevel=1)
        self._offset += size or 0
        if not self._steps or ran_out or self._offset == source.length:
            self._offset = 0

    def take(self, batch: Batch) -> Arrays | None:
        """The arrays of a leased batch, or None if the data or its file has ended before it."""
        meter, offset = self._connection.session.meter, self._offset
        meter.enter(INPUT)
        arrays = self.source.take(offset + batch.start, offset + batch.stop, offset + batch.epoch.lease_end)
        meter.enter(COMPUTE)
        return arrays
