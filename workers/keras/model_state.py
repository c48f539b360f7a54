"""A worker's copy of the variables and optimizers whose true state is on the servers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from heteps.optimizers.kernels import Floats, checksum
from heteps.protocol.memory import aligned_copy
from heteps.protocol.messages.training import Broadcast, ModelSignature, Payload
from heteps.workers.connection import Connection
from heteps.workers.exchange import PushedRows
from heteps.workers.keras import private, rates
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.variables import SharedVariable, accumulation, rule_of


class ModelState:
    """The weights, optimizer slots and embedding tables of a declared model, as this worker holds them.

    Making one adds the variables and tables to `signature`, and declares the model. Every worker then holds the
    chief's weights, and the chief's `iterations`.
    """

    def __init__(
        self,
        backend: Backend,
        connection: Connection,
        shared: Sequence[SharedVariable],
        optimizers: Sequence[Any],
        signature: ModelSignature,
        sample: bytes = b"",
    ) -> None:
        self._worker, self._run = connection.worker, connection.run
        self._backend, self._optimizers = backend, optimizers
        self.tables = tables = backend.tables(connection, shared, optimizers)
        self.buffers = connection.allocate([each.described for each in shared], rows=bool(tables.declared))
        self.binding = backend.bind(shared, self.buffers)
        self.binding.capture()
        is_local = signature.mode.name == "local"  # the optimizers' state then stays on each worker
        self._slots = {} if is_local else self._find_slots(shared)
        raw = [int(private.raw_iterations(optimizer)) for optimizer in optimizers]
        updates = [count // accumulation(optimizer) for count, optimizer in zip(raw, optimizers, strict=True)]
        signature.variables = self.buffers.layout.variables
        signature.script["tables"] = tables.signature or None
        if is_local:
            signature.script["optimizers"] = [type(optimizer).__name__ for optimizer in optimizers]
        payload = Payload(iterations=updates or [0], steps=raw, tables=tables.declared, sample=sample)
        payload.described_rate, self.rate = rates.describe(optimizers), rates.SharedRate(connection)
        chiefs = self._run(self._worker.declare(self.buffers, signature, payload, self._stage_slots, tables.first_rows))
        if self._worker.earlier_rate:
            self.rate.note_change(self._worker.earlier_rate, payload.described_rate)
        self.iterations, self.chiefs_sample, self.separate = chiefs.steps, chiefs.sample, chiefs.separate  # as declared
        # Whether this worker did not have the chief's weights.
        self.differed = tables.adopt(chiefs.tables) or self.binding.first_changed() is not None
        self.binding.load()
        if not is_local:
            self.set_iterations(self.iterations)
        self._fetched = self._checksum()

    @property
    def current(self) -> bool:
        """Whether no other model has been declared since."""
        return self._worker.exchange.buffers is self.buffers

    def stage(self, gradients: Sequence[tuple[int, Floats]]) -> PushedRows:
        """Put variables' gradients in the buffer, and return those of the rows that the anchors stand for."""
        rows = self.tables.take_rows(gradients) if self.tables.anchors else ()
        if gradients:
            self._worker.exchange.stage(*zip(*gradients, strict=True))
        if rows:
            self._worker.exchange.check_rows(rows)
        for position, _ in gradients if rows else ():
            if position in self.tables.anchors:
                self.buffers.gradients[position][...] = 0
        return rows

    def synchronize(self, own: Payload | None = None) -> Broadcast:
        """Give everyone the chief's weights, if its script has changed them. A payload says so itself."""
        changed = own.changed if own else self.binding.capture()
        agreed, pulled = self._run(self._worker.synchronize(changed=changed, payload=own))
        if pulled:
            self.binding.load()
        return agreed

    def set_iterations(self, counts: Sequence[int]) -> None:
        for optimizer, count in zip(self._optimizers, counts, strict=True):
            private.raw_iterations(optimizer).assign(count)
            for name, value in rule_of(optimizer).counters(count // accumulation(optimizer)).items():
                getattr(optimizer, name).assign(value)

    def fetch_slots(self) -> None:
        """Give the Keras optimizers their real state, so that a saved model can go on training."""
        for array, slots in self._slots.items():
            if self._run(self._worker.exchange.peek(array)):
                for slot, values in slots:
                    if slot is not None:
                        self.binding.write_slot(slot, aligned_copy(values))
        if self._slots:
            self.buffers.gradient_bytes[:] = 0
        self._fetched = self._checksum()

    def slots_changed(self) -> bool:
        """Whether the script has written to the optimizers' slots since they were declared or fetched."""
        return self._checksum() != self._fetched

    def _find_slots(self, shared: Sequence[SharedVariable]) -> dict[int, list[tuple[Any, Floats]]]:
        """Keras's slot variables, by their array on the servers, each with its place in the gradient buffer."""
        finders = [private.slot_finder(optimizer) for optimizer in self._optimizers]
        found: dict[int, list[tuple[Any, Floats]]] = {}
        for index, (variable, described, _) in enumerate(shared):
            for array, name in enumerate(described.rule.slots, 1):
                slot = finders[described.optimizer](variable, name)  # None for a slot that only heteps has
                found.setdefault(array, []).append((slot, self.buffers.gradients[index]))
        return {array: slots for array, slots in found.items() if any(slot is not None for slot, _ in slots)}

    def _checksum(self) -> list[np.uint64]:
        slots = (slot for each in self._slots.values() for slot, _ in each if slot is not None)
        # SwapEMAWeights swaps the averages with the weights, and back to within rounding.
        values: Iterator[Any] = (self._backend.view(slot) for slot in slots if not slot.name.endswith("_average"))
        return [checksum(np.ravel(value).view(np.uint32)) for value in values]

    def _stage_slots(self) -> Iterator[int]:
        for array, slots in self._slots.items():
            for slot, values in slots:
                values[...] = 0 if slot is None else slot.numpy()
            yield array
