"""The training script of a simulated worker. It runs the same `Trainer` as `fit` and the NumPy client."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from heteps.config.arguments import whole
from heteps.errors import HetepsError
from heteps.protocol.effects import Coroutine
from heteps.protocol.messages.base import Logs
from heteps.protocol.messages.training import EpochSignature, Mode, ModelSignature, Payload
from heteps.testing.local_models import LocalArrays, LocalModel
from heteps.testing.members import Members
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.accumulation import Accumulator
from heteps.workers.buffers import Buffers
from heteps.workers.exchange import Exchange, Update
from heteps.workers.leases import Batch
from heteps.workers.local.choice import TRIAL_STEPS, Requirement, choose
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.local.trainer import LocalTrainer
from heteps.workers.order import Permutation
from heteps.workers.trainer import Learner, Trainer
from heteps.workers.worker import Worker

Observer = Callable[[Any, int, float], object]  # of the true weights, the examples applied and the virtual time


@dataclass
class TrainingSpec:
    """What a simulated job trains on, and who watches. Making one checks what the user has given."""

    examples: int
    epochs: int
    reference: int
    mode: Mode
    shuffle: bool = True
    observe: Observer | None = None
    every: int | None = None  # examples between observations. Each epoch's end is one too
    mark: Callable[[], object] | None = None  # called when the first worker enters an epoch, and when that is over
    accumulation: int = 1  # the batches whose gradients each worker sums for one update, in async mode
    order: Callable[[int], Indices] | None = None  # the examples of each epoch, if those are a part of the data
    required: Requirement | None = None  # of auto mode
    local_model: Callable[[Mode], LocalModel[Any]] | None = None  # by default, workers run the servers' optimizer

    def __post_init__(self) -> None:
        if self.observe is not None and not callable(self.observe):
            raise HetepsError("Give `observe` as a function of the weights, the examples applied and the seconds.")
        if self.every is not None and self.observe is None:
            raise HetepsError("`every` says how often `observe` is called. Give both, or neither.")
        self.examples, self.epochs = whole("examples", self.examples), whole("epochs", self.epochs)
        self.reference = whole("batch_size", self.reference)
        self.every = None if self.every is None else whole("every", self.every)


class Script:
    """The script that all workers of a simulated job run, and what they share."""

    def __init__(self, members: Members, spec: TrainingSpec, model: SimulatedModel, seed: int) -> None:
        self.final: Buffers | None = None  # the true weights, once the last epoch has ended
        self._members, self.spec, self.model = members, spec, model
        self._noise = cache(lambda name: random.Random(f"{seed} jitter {name}"))
        seeds = random.Random(f"{seed} data")
        self._seeds = [seeds.getrandbits(32) for _ in range(spec.epochs)]
        self._order = lru_cache(2)(lambda seed: Permutation(spec.examples, seed, shuffle=bool(spec.shuffle)))
        self._logs: dict[int, Logs] = {}
        self._observed = self._marks = 0
        self._true = model.buffers()

    def run(self, name: str, worker: Worker) -> Coroutine[None]:
        spec = self.spec
        mode = yield from choose(
            worker, spec.mode, self.model.layout.pushed_size, spec.required, partial(self._try, name)
        )
        if mode.name == "local" and not isinstance(self.model, LocalModel):
            self.model = spec.local_model(mode) if spec.local_model else LocalArrays(self.model, mode)
            self._true = self.model.buffers()
        buffers, declared = self.model.buffers(), ModelSignature(self.model.layout.variables, spec.reference, mode)
        yield from worker.declare(buffers, declared, Payload(tables=list(self.model.tables)))
        if isinstance(self.model, LocalModel):
            learner = _SimulatedLocalLearner(self, name, worker, self.model)
            yield from (local := LocalExchange(worker, learner.replica)).start()
            trainer: Trainer = LocalTrainer(worker, learner, local)
        else:
            trainer = Trainer(worker, _SimulatedLearner(self, name, worker))
        for number, seed in enumerate(self._seeds):
            signature = EpochSignature(spec.examples, number, spec.epochs, bool(spec.shuffle))
            epoch = yield from trainer.open_epoch(signature, seed, Payload(logs=self._logs.get(number - 1)))
            self._mark(2 * number)
            result = yield from trainer.run(epoch)
            self._mark(2 * number + 1)
            yield from trainer.pull_true_weights()
            if number not in self._logs:
                self._logs[number] = self.model.logs(result)
                self._observe(worker.exchange, buffers, (number + 1) * spec.examples)
                if number + 1 == spec.epochs:
                    self.final = buffers
        yield from worker.barrier(Payload(logs=self._logs[spec.epochs - 1]))

    def compute(self, name: str, examples: int) -> float:
        """The seconds until a worker has computed a step."""
        return self._members.network.machines[name].compute(examples, self._noise(name))

    def indices(self, batch: Batch) -> Indices:
        if self.spec.order:
            return self.spec.order(batch.epoch.signature.epoch)[batch.start : batch.stop]
        return self._order(batch.epoch.seed)[batch.start : batch.stop]

    def observe_after(self, batch: Batch, exchange: Exchange) -> None:
        """Show the observer the true weights in mid-epoch, if that is due."""
        every, counted = self.spec.every, batch.epoch.counted
        if not every or (batch.round and counted < batch.round[1]):  # the round is not applied yet
            return
        examples = batch.epoch.signature.epoch * self.spec.examples + counted
        due = examples // every > self._observed // every and counted < self.spec.examples
        if due and self._members.peek(exchange, self._true):
            self._observe(exchange, self._true, examples)

    def _try(self, name: str) -> Coroutine[float]:
        """The trial steps of auto mode."""
        seconds = []
        for _ in range(TRIAL_STEPS):
            seconds.append(self.compute(name, self.spec.reference))
            yield seconds[-1]
        return min(seconds)

    def _mark(self, number: int) -> None:
        if self.spec.mark and number == self._marks:
            self._marks += 1
            self.spec.mark()

    def _observe(self, exchange: Exchange, buffers: Buffers, examples: int) -> None:
        self._observed = examples
        if self.spec.observe:
            with self.model.showing(buffers) as weights:
                for table in self.model.tables:
                    weights[table.name] = self._members.peek_table(exchange, table)
                self.spec.observe(weights, examples, self._members.network.loop.now)


class _SimulatedAccumulator(Accumulator):
    """One simulated worker's sum of the gradients that the model has staged."""

    def __init__(self, exchange: Exchange, steps: int) -> None:
        self.steps, self._staged = steps, exchange.buffers.gradient_bytes.view(np.float32)
        self._sum = np.zeros_like(self._staged)
        self._rate: float | None = None

    def add(self, update: Update, iteration: int) -> Update:
        self._sum += self._staged
        self._rate = update.rate
        rate = self.flush(1.0, iteration).rate if (iteration + 1) % self.steps == 0 else None
        return update._replace(rate=rate)

    def flush(self, factor: float, iteration: int) -> Update:
        self._staged[:] = self._sum * (factor / self.steps)
        self.discard()
        return Update(self._rate, 0)

    def discard(self) -> None:
        self._sum[:] = 0


class _SimulatedLearner(Learner):
    """One simulated worker's learner. A step takes virtual time, and then borrows the job's one model."""

    accumulator: _SimulatedAccumulator | None

    def __init__(self, script: Script, name: str, worker: Worker) -> None:
        self._script, self._name, self._exchange, self._rows = script, name, worker.exchange, worker.rows
        if script.spec.accumulation > 1:
            self.accumulator = _SimulatedAccumulator(worker.exchange, script.spec.accumulation)

    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        model, indices = self._script.model, self._script.indices(batch)
        wanted = list(zip(model.tables, model.keys(indices), strict=True))
        rows = (yield from self._rows.look_up(wanted)) if wanted else []
        yield self._script.compute(self._name, batch.size)
        update = model.step(self._exchange, indices, rows, iteration, first=not batch.progress)
        return self.accumulator.add(update, iteration) if self.accumulator else update

    def end_step(self, batch: Batch, *, failed: bool) -> bool:
        if not failed:
            self._script.observe_after(batch, self._exchange)
        return False


class _SimulatedLocalLearner(_SimulatedLearner):
    """One simulated worker's learner in local mode, which has a replica."""

    def __init__(self, script: Script, name: str, worker: Worker, model: LocalModel[Any]) -> None:
        super().__init__(script, name, worker)
        self._model, self.replica = model, model.replica(worker.exchange)

    def step(self, batch: Batch, iteration: int) -> Coroutine[Update]:
        yield self._script.compute(self._name, batch.size)
        indices, reference = self._script.indices(batch), self._exchange.reference
        return self._model.local_step(self.replica, batch, indices, iteration, reference)
