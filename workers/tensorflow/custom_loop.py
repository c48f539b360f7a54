"""Custom training loops: an optimizer that is applied inside `strategy.run` exchanges with the servers there.

The exchange is an operation of the user's graph whose results are assigned to the variables, so everything
that follows it in the step sees the new weights, as it would on one machine. A script may read its variables
between any two steps, so they always hold true weights, never the weights that lie ahead.

In local mode, and where auto mode finds that this cannot be done, a `LocalLoop` has the updates instead.
"""

import logging
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from msgspec import structs

from heteps.errors import NotFinite, Unsupported
from heteps.optimizers.plain import AddDelta
from heteps.protocol.messages.training import BarrierSignature, Broadcast, Mode, ModelSignature, Payload
from heteps.workers import randomness, streams
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator, refuse_loop
from heteps.workers.exchange import Update
from heteps.workers.keras import variables
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.model_state import ModelState
from heteps.workers.keras.private import global_seed_state, raw_iterations, set_global_seed, trained_by
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.local_loop import LocalLoop, needs_dataset, why_local
from heteps.workers.tensorflow.loop_advice import LoopAdvice
from heteps.workers.tensorflow.scope import ScopeVariables, declare_scope, is_shared

_log = logging.getLogger("heteps")


class _ParameterGroup(NamedTuple):
    """An optimizer and the weights that it trains."""

    optimizer: Any
    weights: list[Any]  # as the optimizer knows them


class CustomLoop:
    """The state of a script's own training loop: its optimizers, and the variables that are declared for them."""

    def __init__(self, backend: Backend, connection: Connection, mode: Mode) -> None:
        self.lock = threading.RLock()  # TensorFlow calls in from its own threads
        self.scope = ScopeVariables()
        self.examples = 1  # in the batch that this worker took last
        self.steps = 0  # calls of `strategy.run`
        self._connection, self._worker, self._run = connection, connection.worker, connection.run
        self._backend, self._asked, self._exchange = backend, mode, connection.worker.exchange
        self._mode = structs.replace(mode, name="async") if mode.name in ("auto", "local") else mode  # until it updates
        self._local: LocalLoop | None = None
        self._advice = LoopAdvice(connection) if mode.name == "auto" else None
        self.has_dataset = False  # whether the script has distributed one
        self._groups: list[_ParameterGroup] = []
        self._retired: weakref.WeakSet[Any] = weakref.WeakSet()
        self._state: ModelState | None = None
        self._declared: list[_ParameterGroup] = []
        self._positions: list[list[int]] = []  # of each declared group's variables
        self._pushed = False  # since the last barrier
        self._updates = 0
        self._streams: randomness.States | None = None  # of the steps' operations, even if the script has a seed
        if (position := connection.session.position).world_size > 1:
            with randomness.branched(position.rank, ["tensorflow"]):
                self._streams = randomness.states(["tensorflow"])

    def step(self, function: Callable[[], Any]) -> Any:
        """Run what was given to `strategy.run`. From the first step on, this worker has random streams of its own."""
        self._diverge()
        if self._streams is None:
            return self._step(function)
        with randomness.continued(self._streams):
            return self._step(function)

    def _diverge(self, *, again: bool = False) -> None:
        """Set apart the streams that the script has not seeded, and `keras.random`, which draws from one of them."""
        if streams.diverge(self._worker, again=again) and global_seed_state() is not None:
            with tf.init_scope():
                set_global_seed(random.getrandbits(30))

    def _step(self, function: Callable[[], Any]) -> Any:
        if tf.executing_eagerly() or private.in_xla():
            self._begin_step()
            return function()
        before, trains = self._updates, False

        def prepare() -> None:
            self._begin_step()
            if trains:  # known by the time that the graph runs
                with self.lock:
                    self._declare()
                    self._push_deltas()

        with tf.control_dependencies([tf.py_function(prepare, [], [])]):
            result = function()
        trains = self._updates > before
        return result

    def update(self, optimizer: Any, weights: Sequence[Any], apply: Callable[[], None], *, in_run: bool) -> None:
        """Make an optimizer's update: by `apply`, which comes to `take`, or in local mode on this worker."""
        if not (local := self._local or self._turn_local(optimizer, weights, in_run=in_run)):
            return apply()
        if private.in_xla() and not self.has_dataset:
            raise needs_dataset()
        local.optimizers.note(optimizer, weights)
        with tf.init_scope(), self.lock:  # so that a first trace runs on the chief's weights
            local.declare()
        return local.update(optimizer, weights, apply, partial(self._between_steps, optimizer))

    def note_batch(self, examples: int) -> None:
        """Take the size of the batch that this worker has drawn."""
        self.examples = examples
        if self._local and self._local.at_draws:
            self._between_steps(self._local.optimizers.used[0])

    @property
    def is_expected(self) -> bool:
        """Whether the script shows that it trains on the job with an optimizer that it has made outside the scope."""
        return self.has_dataset or self._asked.name == "local"

    @property
    def is_local(self) -> bool:
        return self._local is not None

    def _turn_local(self, optimizer: Any, weights: Sequence[Any], *, in_run: bool) -> LocalLoop | None:
        """Auto mode keeps a loop that async mode accepts there, since its script may read true weights at any step."""
        why = why_local(optimizer, in_run=in_run) if self._asked == Mode("auto") and not self._groups else ""
        if (why and not self._backend.uses_tables(self._connection, weights)) or self._asked.name == "local":
            if isinstance(self._connection, Evaluator):
                refuse_loop()
            self._local = LocalLoop(self._backend, self._connection, self.scope, self._asked, why)
        return self._local

    def _between_steps(self, optimizer: Any) -> None:
        assert self._local
        with self.lock:
            self._diverge()
            self.steps += 1
            self._local.between_steps(optimizer, self.examples)

    def take(self, update: private.OptimizerUpdate) -> None:
        """Put the exchange where the optimizer would have made its update."""
        if isinstance(self._connection, Evaluator):  # here, since an exit from inside a graph becomes an error
            refuse_loop()
        self.check_mode()
        if private.in_xla():
            raise Unsupported("jit_compile=True around a custom loop's optimizer", "Compile only the gradient.")
        self._updates += 1
        group = self._group_of(update)
        by_variable = {id(variable): private.dense(gradient, variable) for gradient, variable in update.pairs}
        targets = [private.tf_variable(weight) for weight in group.weights]
        gradients = [by_variable[id(target)] for target in targets]
        if tf.executing_eagerly():
            with self.lock:
                foreign = self._declare()
                self._push_deltas()
            if foreign:
                who = self._connection.session.client.who
                _log.warning("heteps: %s drops its first gradient: it did not have the chief's weights.", who)
                return
        inputs = [tf.cast(update.rate, tf.float32), *gradients, *(target.read_value() for target in targets)]
        if tf.executing_eagerly():
            count, *values = self._push(group, *map(private.view, inputs))
        else:
            types = [tf.int64, *[tf.float32] * len(targets)]
            count, *values = tf.numpy_function(partial(self._push, group), inputs, types)
        for target, value in zip(targets, values, strict=True):
            target.assign(tf.ensure_shape(value, target.shape))
        raw_iterations(group.optimizer).assign(tf.ensure_shape(count, ()) - 1)  # Keras adds 1 after this

    def check_mode(self) -> None:
        if self._mode.name != "async":
            raise Unsupported(
                f'a custom training loop in mode="{self._mode.name}"',
                'Use mode="async" or "local", or move the step into `train_step` and call `fit`.',
            )

    def barrier(self, place: str, payload: Payload | None = None) -> Broadcast:
        """Wait for all workers. Each then holds the same true weights, optimizer state and `iterations`.

        `place` names this point of the script, and must be the same on all.
        """
        with self.lock:
            broadcast = self._run(self._worker.barrier(payload, BarrierSignature(place)))
            if self._local:
                self._local.declare(self.scope.new_weights)
                self._local.gather(broadcast)
            else:
                self._declare(self.scope.new_weights)
                self._gather()
            return broadcast

    def _begin_step(self) -> None:
        self.steps += 1
        if self._state and all(variables.accumulation(group.optimizer) == 1 for group in self._declared):
            self._state.tables.restart_norms()

    def _group_of(self, update: private.OptimizerUpdate) -> _ParameterGroup:
        optimizer, wanted = update.optimizer, {id(variable) for _, variable in update.pairs}
        known = next((group for group in self._groups if group.optimizer is optimizer), None)
        if known and {id(private.tf_variable(weight)) for weight in known.weights} == wanted:
            return known
        if known or optimizer in self._retired:
            raise Unsupported(
                "an optimizer whose variables change from step to step, or that shares them with another",
                "Give each optimizer one fixed set of variables.",
            )
        variables.rule_of(optimizer)
        for old in [g for g in self._groups if any(id(private.tf_variable(weight)) in wanted for weight in g.weights)]:
            self._retired.add(old.optimizer)  # as when a layer is unfrozen, under a new optimizer
        group = _ParameterGroup(optimizer, [w for w in trained_by(optimizer) if id(private.tf_variable(w)) in wanted])
        self._groups = [*(old for old in self._groups if old.optimizer not in self._retired), group]
        return group

    def _declare(self, anew: bool = False) -> bool:
        """Declare the scope's variables, if that is due. Returns whether they differed from the chief's."""
        if self._state and self._state.current:
            if self._declared is self._groups and not anew and not self._state.tables.replaced():
                return False
            self._gather()
        created = self.scope.in_use()
        self._declared, self._positions = self._groups, []
        shared: list[variables.SharedVariable] = []
        taken: set[int] = set()
        for number, (optimizer, weights) in enumerate(self._declared):
            self._positions.append(list(range(len(shared), len(shared) + len(weights))))
            shared += [variables.trained(weight, optimizer, number) for weight in weights]
            taken.update(id(private.tf_variable(variable)) for variable in (*weights, *optimizer.variables))
        shared += [variables.untrained(v, AddDelta()) for v in created if id(v) not in taken and is_shared(v)]
        self._state = None
        if not shared:
            return False
        # heteps does not size these batches, so each push is one reference batch, whatever its examples.
        signature = ModelSignature([], 1, self._mode, "whole", custom_loop=True)
        optimizers = [group.optimizer for group in self._declared]
        self._state = declare_scope(self._backend, self._connection, shared, optimizers, signature)
        late = streams.late_start(self._worker)
        self._run(self._worker.barrier())  # nobody pushes before all have pulled
        variables.vary_seeds(created, self._connection.session.position.rank + late)
        if late and self.steps:
            self._diverge(again=True)
        return self._state.differed

    def _gather(self) -> None:
        """Push what this worker's steps have left unsent, then pull the job's true weights and optimizer state."""
        state = self._state
        if state is None:
            return
        if self._pushed:  # what differs from the last reply is then the work of this worker's steps
            self._push_deltas()
            for number, positions in enumerate(self._positions):
                values = {index: state.binding.read(index) for index in positions}
                if adjustments := state.binding.adjustments(values):
                    self._run(self._exchange.apply(Update(None, 0, 0, number, deltas=False, adjustments=adjustments)))
            state.binding.load()
        self._pushed = False
        state.synchronize()
        self._run(self._exchange.pull())
        state.binding.load()
        if self._declared and self._exchange.clocks and any(self._exchange.clocks[0]):
            state.binding.constrain()
            state.fetch_slots()
            state.set_iterations([self._iterations(number) for number in range(len(self._declared))])
        self._run(self._worker.barrier())  # nobody pushes before all have pulled

    def _push_deltas(self) -> None:
        if self._state and self._pushed and any(delta.any() for _, delta in self._state.binding.deltas()):
            self._state.stage(self._state.binding.deltas())
            self._run(self._exchange.apply(Update(None, 0)))
            self._state.binding.load(self._state.binding.untrained)

    def _push(self, group: _ParameterGroup, rate: Any, *arrays: Any) -> list[Any]:
        """Push, and return `iterations` and the new weights. `arrays` are the gradients, then the weights so far."""
        with self.lock:
            assert self._state
            number = next(index for index, declared in enumerate(self._declared) if declared is group)
            positions, buffers = self._positions[number], self._state.buffers
            adjustments = self._state.binding.adjustments(dict(zip(positions, arrays[len(positions) :], strict=True)))
            examples = 0 if number else self.examples  # counted once, however many optimizers a step has
            update = Update(float(rate), examples, 1, number, deltas=False, ahead=False, adjustments=adjustments)
            try:
                rows = self._state.stage(list(zip(positions, map(np.asarray, arrays), strict=False)))
            except NotFinite as refusal:  # the script has moved on from its batch, so that step is skipped
                self._exchange.skip_non_finite(refusal, number)
                self._state.binding.load(self._state.binding.untrained)
            else:
                self._run(self._exchange.apply(update._replace(rows=rows, scanned=True)))
            self._pushed = True
            if self._advice and not number:
                self._advice.note_step()
            return [np.int64(self._iterations(number)), *(buffers.weights[index].copy() for index in positions)]

    def _iterations(self, number: int) -> int:
        assert self._state
        every = variables.accumulation(self._declared[number].optimizer)
        clock = self._exchange.clocks[0][number] if self._exchange.clocks else 0
        return (self._state.iterations[number] // every + clock) * every
