"""The model of a simulated job in local mode, in which each worker has weights and an optimizer of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from heteps.optimizers.rule import Optimizer
from heteps.protocol.messages.training import Mode
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange, Update
from heteps.workers.leases import Batch
from heteps.workers.local.replica import FlatReplica, Replica
from heteps.workers.local.variables import for_mode

R = TypeVar("R", bound=Replica)


class LocalModel(SimulatedModel, ABC, Generic[R]):
    """A model that steps each worker's replica."""

    @abstractmethod
    def replica(self, exchange: Exchange) -> R:
        """A new one, with the weights of the worker's buffer."""

    @abstractmethod
    def local_step(self, replica: R, batch: Batch, indices: Indices, iteration: int, reference: int) -> Update:
        """Train the replica on these examples."""


class LocalArrays(LocalModel[FlatReplica]):
    """A model of arrays under one of the servers' optimizers, which the workers now run."""

    def __init__(self, model: SimulatedModel, mode: Mode) -> None:
        super().__init__(for_mode(model.layout.variables, mode))
        self._model = model
        self._rule = next(each.rule for each in model.layout.sections if isinstance(each.rule, Optimizer))
        for own, given in zip(self.initial.weights, model.initial.weights, strict=True):
            own[...] = given

    def replica(self, exchange: Exchange) -> FlatReplica:
        return FlatReplica(exchange, self._rule)

    def local_step(
        self, replica: FlatReplica, batch: Batch, indices: Indices, iteration: int, reference: int
    ) -> Update:
        update = self._model.step(replica, indices, [], iteration, first=False)
        replica.step(update.rate or 0.0, 1.0 if batch.lone else update.examples / reference)
        return update

    @contextmanager
    def showing(self, buffers: Buffers) -> Iterator[Any]:
        with self._model.showing(buffers) as weights:
            yield weights
