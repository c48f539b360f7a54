"""One model in training on this worker: its state on the servers, and its passes over the data."""

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from heteps.errors import NotFinite, Unsupported
from heteps.message import Header
from heteps.workers.connection import Connection
from heteps.workers.keras import logs, private, support
from heteps.workers.keras.callbacks import Callbacks
from heteps.workers.keras.feed import ArrayFeed
from heteps.workers.keras.mirror import Mirror
from heteps.workers.keras.step import Outcome, Step
from heteps.workers.keras.variables import describe
from heteps.workers.protocol import Batch

_SEED_STRIDE = 1_000_003


class Training:
    """Making one declares the model: every worker then holds the chief's weights."""

    def __init__(
        self, strategy: Any, connection: Connection, model: Any, feed: ArrayFeed, reference: int, same: Header
    ) -> None:
        self._connection, self._protocol, self._run = connection, connection.protocol, connection.run
        self._model, self._feed, self._reference = model, feed, reference
        self._step = Step(strategy, model, feed, min(reference, feed.size))  # this builds whatever is unbuilt
        support.check_built(model)
        variables = describe(model, model.optimizer, set(self._step.trained), self._step.written)
        self._buffers = connection.allocate(variables)
        self._mirror = Mirror(model, self._buffers, self._step.only_read)
        self._mirror.capture()
        iterations = int(model.optimizer.iterations.numpy())
        self._iterations = self._run(self._protocol.declare(self._buffers, reference, same, iterations, self._slots()))
        self._mirror.load()
        private.set_iterations(model.optimizer, self._iterations)
        _vary_random_layers(model, strategy.rank)

    def synchronize(self) -> None:
        """Spread what callbacks have done: the chief's weights, and anyone's `stop_training`."""
        changed, stop = self._mirror.capture(), bool(self._model.stop_training)
        self._model.stop_training = self._run(self._protocol.synchronize(changed=changed, stop=stop))
        self._mirror.load()

    def epoch(self, terms: Header, callbacks: Callbacks) -> dict[str, Any]:
        """Train until the job has applied every example. Returns the job's logs, and leaves the true weights."""
        model, size = self._model, self._feed.size
        current = self._run(self._protocol.open_pass({**terms, "examples": size}, random.getrandbits(32)))
        counted = start = logs.metric_state(model)
        last: dict[str, Any] = {}
        with self._mirror.attached():
            for batch, rows in self._connection.batches(current, size, terms["shuffle"]):
                number = current.covered // self._reference
                self._hooks(callbacks, "on_train_batch_begin", number, {})
                outcome = self._step(self._iterations + number, rows, usual=batch.full)
                try:
                    self._push(outcome, batch, outcome.metrics - counted)
                except NotFinite:
                    self._mirror.refresh()
                    self._hooks(callbacks, "on_train_batch_end", number, outcome.logs)
                    if not model.stop_training:  # TerminateOnNaN ends training without an error
                        raise
                else:
                    counted = outcome.metrics
                    self._hooks(callbacks, "on_train_batch_end", number, outcome.logs)
                last = outcome.logs
                current.stop = current.stop or bool(model.stop_training)
                if callbacks.due():
                    self._connection.statistics["logs"] = shown = logs.plain(last)
                    callbacks.show(number, logs.for_callbacks(shown))
            self._run(self._protocol.pull())
        assert current.settled
        self._iterations += math.ceil(current.settled["examples"] / self._reference)
        private.set_iterations(model.optimizer, self._iterations)
        return logs.merged(model, start, current.settled["metrics"], last)

    def fetch_slots(self) -> None:
        """Give the Keras optimizer its real state, so that a saved model can go on training."""
        for row, slots in self._mirror.slot_rows().items():
            if self._run(self._protocol.peek(row)):
                for slot, values in slots:
                    slot.assign(values.copy())

    def _slots(self) -> Iterator[int]:
        for row, slots in self._mirror.slot_rows().items():
            for slot, values in slots:
                values[...] = slot.numpy()
            yield row

    def _push(self, outcome: Outcome, batch: Batch, metrics: np.ndarray[Any, Any]) -> None:
        for index, gradient in (
            *zip(self._step.trained, outcome.gradients, strict=True),
            *self._mirror.deltas(),
        ):
            self._connection.stage(self._buffers, index, gradient)
        self._run(self._protocol.push(outcome.rate, batch, metrics.tobytes()))
        self._mirror.refresh()

    def _hooks(self, callbacks: Callbacks, hook: str, number: int, values: dict[str, Any]) -> None:
        """Run a batch hook on the true weights, and then go back to the weights that lie ahead."""
        listening = callbacks.listening[hook]
        if not listening:
            return
        pushed = self._buffers.weight_bytes[: self._buffers.layout.pushed_size]
        ahead = pushed.copy() if self._protocol.staleness else None
        if ahead is not None:
            self._run(self._protocol.peek(0))
            self._mirror.refresh()
        given = logs.for_callbacks(logs.plain(values))
        for callback in listening:
            getattr(callback, hook)(number, given)
        if path := self._mirror.first_changed():
            raise Unsupported(f"a callback that changes {path} in {hook}", "Change weights between epochs.")
        if ahead is not None:
            pushed[:] = ahead
            self._mirror.refresh()


def _vary_random_layers(model: Any, rank: int) -> None:
    """A seeded script would otherwise draw the same dropout masks on every worker."""
    for variable in model.variables:
        if rank and variable.name == "seed_generator_state":
            state = variable.numpy().astype(np.int64)
            state[0] = (state[0] + rank * _SEED_STRIDE) % 2**31
            variable.assign(state.astype(variable.dtype))
