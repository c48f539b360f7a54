"""The collectives in which the workers of one `fit` agree on what their callbacks have done."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from heteps.errors import Unsupported
from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.training import Broadcast, EpochSignature, Payload
from heteps.workers.connection import Connection
from heteps.workers.keras.model_state import ModelState
from heteps.workers.leases import Epoch
from heteps.workers.trainer import Trainer


class Waits(NamedTuple):
    """The collectives that end an epoch. The workers make those that any of them has asked for as it opened."""

    for_logs: bool  # which the chief gives to all, before callbacks see them
    for_callbacks: bool  # which may then have stopped the training, or set weights

    @classmethod
    def of(cls, opened: Broadcast) -> "Waits":
        return cls(*map(bool, opened.sums["waits"]))


class Agreement:
    """The way in which a worker comes to have the chief's weights and learning rates, and anyone's `stop_training`.

    An epoch's opening does all that, unless somebody has set weights. So an epoch needs no other collective.
    """

    def __init__(self, connection: Connection, model: Any, state: ModelState, optimizers: Sequence[Any]) -> None:
        self._worker, self._run = connection.worker, connection.run
        self._model, self._state, self._optimizers = model, state, optimizers
        self.unreported: Logs | None = None  # of the last epoch, which the next collective gives to the coordinator

    def synchronize(self) -> None:
        """Wait for every worker, and agree."""
        self._synchronize(self._payload())

    def pass_over(self) -> None:
        """Note a point at which another collective does the work of `synchronize`."""
        self._worker.fused += 1 + len(self._optimizers)

    def open_epoch(
        self, trainer: Trainer, signature: EpochSignature, seed: int, checksum: int | None, waits: Waits
    ) -> Epoch:
        """Agree likewise, and open an epoch. `checksum` is of the order of this worker's data."""
        own, opening = self._payload(), Payload(fingerprint=checksum, sums={"waits": list(map(float, waits))})
        if not self._state.separate:
            own.tentative, own.fingerprint, own.sums = True, opening.fingerprint, opening.sums
            epoch = self._run(trainer.open_epoch(signature, seed, own))
            if not epoch.opened.called_off:
                if own.changed:  # it replays an epoch before which the job's weights were not set
                    self._run(self._worker.exchange.pull())
                    self._state.binding.load()
                self._adopt(epoch.opened, own)
                self.pass_over()
                return epoch
            own.tentative, own.fingerprint, own.sums = False, None, {}
            self._worker.fused -= 1
        self._synchronize(own)
        return self._run(trainer.open_epoch(signature, seed, opening))

    def check_tables(self) -> None:
        if name := self._state.tables.replaced():
            raise Unsupported(f"a callback that sets the weights of the table '{name}'", "Set them between two fits.")

    def _payload(self) -> Payload:
        """What this worker's script has done. Any weights that it has set are in the buffer afterwards."""
        self.check_tables()
        logs, self.unreported, rates = self.unreported, None, list(map(self._state.rate.own, self._optimizers))
        changed = self._state.binding.capture()
        return Payload(stop=bool(self._model.stop_training), changed=changed, learning_rates=rates, logs=logs)

    def _synchronize(self, own: Payload) -> None:
        agreed = self._state.synchronize(own)
        if self._state.separate:
            barriers = (self._run(self._worker.barrier(Payload(rate=rate))) for rate in own.learning_rates)
            agreed.chief.learning_rates = [each.chief.rate for each in barriers]
        else:
            self._worker.fused += len(self._optimizers)
        self._adopt(agreed, own)

    def _adopt(self, agreed: Broadcast, own: Payload) -> None:
        self._model.stop_training = agreed.stop
        for optimizer, rate, chiefs in zip(
            self._optimizers, own.learning_rates, agreed.chief.learning_rates, strict=False
        ):
            self._state.rate.adopt(optimizer, rate, chiefs)
