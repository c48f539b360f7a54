"""The NumPy client."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heteps import optimizers
from heteps.config.arguments import number, whole
from heteps.errors import HetepsError
from heteps.protocol.messages.training import EpochSignature, ModelSignature, Payload
from heteps.workers import streams
from heteps.workers.arrays import NamedArrays, Weights
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator
from heteps.workers.exchange import Stager, Update
from heteps.workers.leases import Batch, Epoch
from heteps.workers.local.choice import choose
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.local.replica import FlatReplica
from heteps.workers.local.trainer import LocalTrainer
from heteps.workers.local.variables import for_mode
from heteps.workers.modes import checked_mode
from heteps.workers.order import Permutation
from heteps.workers.trainer import ScriptLearner, Trainer


class Ranked:
    """What strategies and the client have in common: a worker's place in the job, and the small collectives."""

    _connection: Connection

    @property
    def is_chief(self) -> bool:
        """True on one worker of the job: the one to save files."""
        return self._connection.worker.is_chief

    @property
    def rank(self) -> int:
        return self._connection.session.position.rank

    @property
    def local_rank(self) -> int:
        """The rank among the workers on this machine."""
        return self._connection.session.position.local_rank

    @property
    def node_rank(self) -> int:
        """The rank of this machine among those that have workers."""
        return self._connection.session.position.node_rank

    @property
    def world_size(self) -> int:
        """The number of workers when this one joined, itself included."""
        return self._connection.session.position.world_size

    def broadcast(self, value: Any) -> Any:
        """The chief's `value`, such as a split or a vocabulary. Every worker calls this, between epochs.

        A value is plain data and arrays, of up to 64 MiB. A worker that starts late or resumes gets the same one.
        """
        self._end_epoch()
        return self._connection.run(self._connection.worker.broadcast(value))

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each worker that is in the job now, in the order of their ranks. See `broadcast`."""
        self._end_epoch()
        return self._connection.run(self._connection.worker.gather(value))

    def _end_epoch(self) -> None:
        """Leave the epoch that the script has broken out of, if any."""


class NumpyClient(Ranked):
    """A worker for a script that declares arrays, and pulls and pushes them itself. One thread at a time may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._run, self._exchange = connection, connection.run, connection.worker.exchange
        self._arrays: NamedArrays | None = None
        self._learner = ScriptLearner()
        self._local: tuple[FlatReplica, LocalExchange] | None = None
        self._batch: Batch | None = None  # yielded and not yet pushed
        self._epoch: Epoch | None = None  # the one that `batches` is going through

    def declare(
        self,
        variables: Mapping[str, ArrayLike],
        optimizer: str = "sgd",
        *,
        learning_rate: float | None = None,
        batch_size: int = 32,
        correction: str = "full",
        mode: str = "async",
        **settings: Any,
    ) -> Weights:
        """Put float32 variables on the servers, in place of any declared before. Every worker calls this.

        `optimizer` is a name such as "sgd" or "adam", with the settings and defaults of Keras. `batch_size` is the
        reference batch: the one that the learning rate was chosen for. `correction` is what the servers do about
        staleness: "full", "divide" (the step, by the staleness) or "none". Returns the chief's values.

        With `mode="local"` the optimizer runs on this worker: `push` returns at once, and the weights are exchanged
        in the background.
        """
        rule = optimizers.named(optimizer, settings)
        rate = number("learning_rate", rule.default_rate if learning_rate is None else learning_rate)
        reference, checked = whole("batch_size", batch_size), checked_mode(mode, None, correction, ("async", "local"))
        arrays = NamedArrays("variables", variables, rule, sort=True)
        declared, worker = for_mode(arrays.variables, checked), self._connection.worker
        buffers = self._connection.allocate(declared)
        is_local = mode == "local" and not isinstance(self._connection, Evaluator)
        self._end_epoch()
        self._local = None
        self._arrays, self._rate, self._epochs, self._trainer = None, rate, 0, Trainer(worker, self._learner)
        arrays.initialize(buffers)
        signature = ModelSignature(declared, reference, checked, script={"names": sorted(variables)})
        if is_local:
            signature.script["optimizer"] = repr(rule)
            self._run(choose(worker, checked, buffers.layout.pushed_size))
        self._run(worker.declare(buffers, signature, Payload(described_rate=repr(rate))))
        if worker.earlier_rate:
            raise HetepsError(
                f"The job resumes from a checkpoint that was trained with learning_rate={worker.earlier_rate}, and "
                f"the script now has {rate!r}. To go on at another rate, declare the old one and give `push` the new. "
                "To start afresh, give --checkpoint-dir another folder."
            )
        if is_local:
            replica = FlatReplica(self._exchange, rule)
            self._run((local := LocalExchange(worker, replica)).start())
            self._local, self._trainer = (replica, local), LocalTrainer(worker, self._learner, local)
        self._arrays = arrays
        streams.diverge(worker, again=True)  # batches that the script draws at random must differ
        self.barrier()  # nobody pushes before all have the initial values
        return arrays.copy(buffers)

    def pull(self) -> Weights:
        """The true weights, as they are now. In local mode this worker's steps are pushed first."""
        arrays = self._declared()
        self._run(self._local[1].pull() if self._local else self._exchange.pull())
        return arrays.copy(self._exchange.buffers)

    def push(
        self,
        gradients: Mapping[str, ArrayLike],
        *,
        examples: int | None = None,
        learning_rate: float | None = None,
    ) -> Weights:
        """Apply a mean gradient of every variable, and return the weights to compute the next one on.

        With several workers those are not quite the true weights: evaluate and save what `pull` gives.
        Inside `batches` the push stands for the current batch. Elsewhere it stands for `examples`, by default
        one reference batch. `learning_rate` replaces the declared one for this push.
        """
        arrays = self._declared()
        rate = self._rate if learning_rate is None else number("learning_rate", learning_rate)
        self._learner.update = update = Update(rate, self._examples(examples), scanned=True)
        stager: Stager = self._local[0] if self._local else self._exchange
        arrays.stage(stager, gradients, "Give push a dict with one gradient")
        batch, self._batch, exchange = self._batch, None, self._exchange
        if not self._local:
            self._run(self._trainer.train(batch) if batch else exchange.apply(update))
        elif batch or not exchange.replaying:
            self._local[0].step(rate, 1.0 if batch and batch.lone else update.examples / exchange.reference)
            self._run(self._trainer.train(batch) if batch else self._local[1].after_step(update))
        return arrays.copy(stager.buffers)

    def batches(self, examples: int, *, shuffle: bool = True) -> Iterator[NDArray[np.intp]]:
        """One epoch: the indices of the examples in each batch that falls to this worker. Push once for each.

        Every worker calls this with the same arguments. It ends when the job has applied every example once.
        A worker that breaks out of the loop leaves the rest to the others.
        """
        self._declared()
        return self._batches(whole("examples", examples), bool(shuffle))

    def barrier(self) -> None:
        """Wait until every worker has called this. All their earlier pushes are then applied."""
        self._end_epoch()
        self._run(self._connection.worker.barrier(Payload(everyone=True)))

    def _batches(self, examples: int, shuffle: bool) -> Iterator[NDArray[np.intp]]:
        self._end_epoch()
        signature, self._epochs = EpochSignature(examples, self._epochs, shuffle=shuffle), self._epochs + 1
        self._epoch = epoch = self._run(self._trainer.open_epoch(signature, random.getrandbits(32)))
        try:
            indices = Permutation(examples, epoch.seed, shuffle=shuffle, listed=epoch.listed)
            while batch := self._run(self._trainer.next_batch(epoch)):
                self._batch = batch
                yield indices[batch.start : batch.stop]
                if self._epoch is not epoch:
                    raise HetepsError(
                        "This epoch was left by a call of barrier, batches, broadcast, declare or gather. "
                        "Make those between epochs."
                    )
                if self._batch:
                    raise HetepsError("A batch was not pushed. Call push once for each batch, with zeros to skip.")
        finally:
            if self._epoch is epoch:  # an abandoned iterator may be collected during a later epoch
                self._end_epoch()

    def _end_epoch(self) -> None:
        """The coordinator takes back this worker's lease at its next collective."""
        self._batch = self._epoch = None

    def _examples(self, examples: int | None) -> int:
        if self._epoch is None:
            return self._exchange.reference if examples is None else whole("examples", examples)
        if self._batch is None:
            raise HetepsError("This batch is pushed already. Call push once for each batch.")
        if examples not in (None, self._batch.size):
            raise HetepsError(f"examples={examples} is not the size of the current batch. Leave it out.")
        return self._batch.size

    def _declared(self) -> NamedArrays:
        if self._arrays is None:
            raise HetepsError("No variables are declared. Call declare first.")
        return self._arrays
