"""The distributed datasets of custom loops. They are ordinary datasets, so a loop may iterate inside a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.training import Payload
from heteps.workers import streams
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator
from heteps.workers.keras.input_pipeline import warn_of_orders
from heteps.workers.keras.sources import batch_checksum
from heteps.workers.tensorflow.custom_loop import CustomLoop
from heteps.workers.tensorflow.shuffles import Shuffles


def undistributed(data: Any) -> Any:
    """The whole of a distributed dataset, for `fit`, `evaluate` and `predict`. Other data is returned as it is."""
    if getattr(data, "heteps_source", True) is None:
        raise HetepsError("Give Keras the whole data, and not what distribute_datasets_from_function made.")
    return getattr(data, "heteps_source", data)


class DistributedDatasets:
    """The distributed datasets of one strategy. An iteration over one is an epoch, with a barrier at each end."""

    def __init__(self, connection: Connection, loop: CustomLoop) -> None:
        self.connection, self.loop = connection, loop
        self.open: _DatasetEpoch | None = None
        self._count = 0
        self._warned = False

    def close_epoch(self, *, exhausted: bool = False) -> None:
        """Pass the barrier at the end of the open epoch, if any. A worker that broke out of its loop does so late."""
        with self.loop.lock:
            ended, self.open = self.open, None
            if ended is None:
                return
            added = self.loop.scope.added_to_metrics(ended.metrics) if exhausted else {}
            place = f"the end of distributed dataset {ended.number}"
            broadcast = self.loop.barrier(place, Payload(fingerprint=ended.order, sums=added))
            if exhausted:
                self.loop.scope.merge_metrics(ended.metrics, broadcast.sums)
            if not (broadcast.same_order or self._warned):
                self._warned = True
                warn_of_orders(self.connection)

    def of_function(self, make: Callable[[], Any]) -> Any:
        """Wrap the dataset that a function makes for this worker. A shuffle in it with no seed is this worker's own."""
        with streams.own(self.connection.worker):
            dataset = make()
        return self.distribute(dataset, shared=False)

    def distribute(self, dataset: Any, *, shared: bool) -> Any:
        """Wrap a dataset. If it is `shared`, each of its batches goes to the one worker that comes for it first."""
        self.loop.check_mode()
        if not isinstance(dataset, tf.data.Dataset):
            raise HetepsError(f"Only a tf.data.Dataset can be distributed, not a {type(dataset).__name__}.")
        if isinstance(self.connection, Evaluator):  # it shares no batches with the workers
            return dataset
        self._count, self.loop.has_dataset = self._count + 1, True
        iteration = _DatasetEpoch(self, self._count, Shuffles(dataset) if shared else None)
        unconverted = tf.autograph.experimental.do_not_convert

        def event(action: Callable[[], bool]) -> Any:
            """A dataset with no elements, which acts when it is read."""
            never = tf.data.Dataset.range(1).filter(unconverted(lambda _: _ask(action, [])))
            return never.flat_map(unconverted(lambda _: dataset))

        batches = dataset.filter(unconverted(lambda *batch: _ask(iteration.keep, _last_array(batch))))
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # a batch is drawn only when it is wanted
        after_begin = tf.data.Dataset.range(1).flat_map(unconverted(lambda _: batches))  # which sets its order
        result = event(iteration.begin).concatenate(after_begin).concatenate(event(iteration.end)).with_options(options)
        result.heteps_source = dataset if shared else None
        return result


class _DatasetEpoch:
    """The latest iteration over one distributed dataset. Its methods are the predicates of the dataset's filters."""

    def __init__(self, datasets: DistributedDatasets, number: int, shuffles: Shuffles | None) -> None:
        """Only a dataset that the workers share has `shuffles`. An iteration then has one order on all of them."""
        self.number = number
        self.order: int | None = None
        self.metrics: dict[str, Any] = {}  # as they stood at the start
        self._datasets, self._loop, self._shared = datasets, datasets.loop, shuffles
        self._zipped = False
        self._steps_before = self._stream = self._sequence = self._mine = self._at = 0

    def begin(self) -> bool:
        datasets = self._datasets
        with self._loop.lock:
            if (other := datasets.open) and other is not self:
                other._zipped = other._steps_before == self._loop.steps
            datasets.close_epoch()
            self._loop.barrier(f"the start of distributed dataset {self.number}")
            if self._shared:
                self._shared.rewind()
                self._shared.advance()
            datasets.open, self.metrics, self._zipped = self, self._loop.scope.metric_state(), False
            self._stream, self._steps_before = datasets.connection.worker.collectives, self._loop.steps
            self._sequence, self._mine, self._at = 0, -1, -1
        return False

    def keep(self, *last: Any) -> bool:
        connection = self._datasets.connection
        with self._loop.lock:
            if self._zipped:
                raise Unsupported("reading two distributed datasets side by side", "Zip them, then distribute that.")
            self._at += 1
            if self._shared and self._at == 0 and last:
                self.order = batch_checksum([np.atleast_1d(last[0])])
            if self._shared and self._at > self._mine:
                self._mine = connection.run(
                    connection.worker.draw(self._stream, self._sequence, ahead=self._loop.is_local)
                )
                self._sequence += 1
            if self._shared and self._at != self._mine:
                return False
            self._loop.note_batch(max(len(np.atleast_1d(last[0])), 1) if last else 1)
            return True

    def end(self) -> bool:
        if self._datasets.open is self:
            self._datasets.close_epoch(exhausted=True)
        return False


def _ask(question: Callable[..., bool], arguments: list[Any]) -> Any:
    return tf.ensure_shape(tf.numpy_function(question, arguments, tf.bool), ())


def _last_array(batch: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, tf.Tensor)][-1:]
