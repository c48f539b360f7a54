"""The input pipeline of `fit`: the source of its data, and the part of that which each epoch covers."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import GeneratorType
from typing import Any

import keras

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.training import EpochSignature
from heteps.workers import randomness
from heteps.workers.connection import Connection
from heteps.workers.keras import private
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.fingerprint import check, sampling
from heteps.workers.keras.fingerprint.comparison import Fingerprint
from heteps.workers.keras.sources import KERAS_BATCH_SIZE, Arrays, ArraySource, GeneratorSource, IndexedSource, Source
from heteps.workers.keras.streams import FitStreams
from heteps.workers.leases import Batch, Epoch
from heteps.workers.meter import COMPUTE, INPUT

_log = logging.getLogger("heteps")


def source_of(backend: Backend, arguments: FitArguments) -> Source:
    x, batch_size, steps = arguments.x, arguments.batch_size, arguments.steps_per_epoch
    if own := backend.source(arguments):
        source = own
    elif isinstance(x, keras.utils.PyDataset):
        source = IndexedSource(backend.view, arguments)
    elif isinstance(x, GeneratorType):
        source = GeneratorSource(backend.view, arguments)
    elif x is not None and private.are_arrays(x):
        source = ArraySource(
            backend.view,
            private.packed_arrays(x, arguments.y, arguments.sample_weight, arguments.class_weight),
            lambda size: batch_size or (math.ceil(size / steps) if steps else KERAS_BATCH_SIZE),
            bool(arguments.shuffle),
        )
    else:
        raise Unsupported(f"a {type(x).__name__} as training data", f"Give `fit` {backend.kinds_of_data}.")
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

    def __init__(self, backend: Backend, connection: Connection, arguments: FitArguments) -> None:
        self.streams = streams = FitStreams(connection.worker)
        self.source = source = source_of(backend, arguments)
        self.check = check.DataCheck(connection, None)
        self._backend, self._connection, self._arguments = backend, connection, arguments
        self._steps, self._offset = arguments.steps_per_epoch, 0
        self._compare_orders, self._warned = check.is_on(), False
        if isinstance(source, IndexedSource):  # what its batches draw must not change how it shuffles itself
            streams.set_apart(randomness.SCRIPTS)
        source.alone = not streams.are_apart(source.draws_from)
        streams.keep_shared(source.draws_from)

    @property
    def steps(self) -> int | None:
        """Reference batches an epoch, where that is known."""
        length = None if self.source.unit else self.source.length
        return self._steps or (length and math.ceil(length / self.source.reference))

    def fingerprint(self, model: Any) -> bytes:
        """What this worker declares of its data and of the built model's state that is no weight.

        A lone worker loads nothing for it, since how much that would be depends on the time.
        """
        if check.is_on():
            backend, arguments, source, loads = self._backend, self._arguments, self.source, not self.streams.alone
            own = Fingerprint(sampling.of_layers(backend, private.layers(model)))
            own.files = sampling.of_files(source.files) if source.files else None
            with self.streams.own():
                own.training, own.validation = sampling.of_data(backend, arguments, source, loads=loads)
            self.check = check.DataCheck(self._connection, own)
        return self.check.encoded

    @contextmanager
    def reading(self, epoch: Epoch) -> Iterator[None]:
        """The context of an epoch that has opened, within which this worker draws from its own random streams."""
        self.begin(epoch)
        with self.streams.own():
            yield
            self.source.pause()
        self.end(epoch)

    def propose(self, signature: EpochSignature) -> tuple[int, int | None]:
        """Give the next epoch's signature its size. Returns a seed for its order, and a checksum of this worker's."""
        source = self.source
        self._connection.session.meter.enter(INPUT)  # rewinding a dataset can take seconds
        source.on_epoch("on_epoch_begin")
        limits = [self._steps and self._steps * source.reference, source.length and source.length - self._offset]
        size = min((limit for limit in limits if limit), default=None)
        signature.examples, signature.nominal, signature.unit = size, source.nominal, source.unit
        if self._offset:
            return 0, None
        return source.prepare(), source.order_checksum() if self._compare_orders else None

    def begin(self, epoch: Epoch) -> None:
        """Wind the source to the start of an epoch that has opened."""
        if self._compare_orders and not epoch.opened.same_order:
            self._compare_orders = False
            warn_of_orders(self._connection)
        if not self._offset:
            self._connection.session.meter.enter(INPUT)
            self.source.restart(epoch.seed, listed=epoch.listed)

    def end(self, epoch: Epoch) -> None:
        assert epoch.result
        source, size, ran_out = self.source, epoch.signature.examples, epoch.result.ran_out
        source.on_epoch("on_epoch_end")
        if self._steps and size and (ran_out or math.ceil(size / source.reference) < self._steps):
            warnings.warn("Your input ran out of data, so this epoch was shorter than steps_per_epoch.", stacklevel=1)
        self._offset += size or 0
        if not self._steps or ran_out or self._offset == source.length:
            self._offset = 0

    def close(self) -> None:
        self.source.close(self._offset)
        self.check.repeat_warnings()

    def take(self, batch: Batch) -> Arrays | None:
        """The arrays of a leased batch, or None if the data or its file has ended before it."""
        session, offset = self._connection.session, self._offset
        session.meter.enter(INPUT)
        arrays = self.source.take(offset + batch.start, offset + batch.stop, offset + batch.epoch.lease_end)
        session.meter.enter(COMPUTE)
        if self.source.inexact and not self._warned:
            self._warned = True
            _log.warning(
                "heteps: %s has taken over batches that it cannot read again, so others stand in for them: some "
                "examples are repeated and some missed. The report counts them as inexact_examples. To avoid this, "
                "give `fit` arrays, a PyDataset, or a Dataset that does not read from a generator.",
                session.client.who,
            )
        return arrays
