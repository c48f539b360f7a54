"""Custom training loops in local mode, where an optimizer may be applied anywhere, as in a script with no strategy."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from heteps.errors import Unsupported
from heteps.protocol.effects import Coroutine
from heteps.protocol.layout import Layout
from heteps.protocol.messages.training import Broadcast, Mode, ModelSignature
from heteps.workers import streams
from heteps.workers.connection import Connection
from heteps.workers.exchange import Update
from heteps.workers.keras import compatibility, variables
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.model_state import ModelState
from heteps.workers.keras.private import raw_iterations
from heteps.workers.keras.replica import VariableReplica
from heteps.workers.local.choice import Requirement, choose
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.local.variables import trained_rule
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.own_optimizers import OwnOptimizers
from heteps.workers.tensorflow.scope import ScopeVariables, declare_scope, is_shared


class LocalLoop:
    """The exchange of a script's own loop. Its caller holds the loop's lock.

    heteps sees only the optimizers' updates, so each counts as a step. `between_steps` runs before every update, and
    deals with the one before. XLA can compile no such call, so there it runs whenever a batch is drawn.
    """

    def __init__(self, backend: Backend, connection: Connection, scope: ScopeVariables, mode: Mode, why: str) -> None:
        self._backend, self._connection, self._scope, self._mode, self._why = backend, connection, scope, mode, why
        self._worker, self._run, self._exchange = connection.worker, connection.run, connection.worker.exchange
        self.optimizers = OwnOptimizers()
        self.at_draws = False  # whether `between_steps` must be called for each batch
        self._state: ModelState | None = None
        self._declared = 0, 0  # the numbers of optimizers, and of variables that they train
        self._last: Update | None = None  # the update that is not counted yet
        self._first: Any = None  # the optimizer that was applied first since the last barrier
        self._steps = self._updates = 0  # those that it has counted, and the optimizers' own before the last
        self._has_stepped = self._has_dropped = False  # since the last barrier: a step, and one that is not to count
        self._pushes = -1  # of the job, at the last pull

    def update(
        self, optimizer: Any, weights: Sequence[Any], apply: Callable[[], None], before: Callable[[], None]
    ) -> None:
        """Make an optimizer's update. `before` is to call `between_steps` when the update is about to run."""
        if tf.executing_eagerly() or private.in_xla():
            self.at_draws |= private.in_xla()
            with tf.init_scope():
                before()
            return self.optimizers.update(optimizer, weights, apply)
        # TensorFlow orders the uses of each variable, but cannot see those that `before` makes.
        with tf.control_dependencies(private.stateful_operations()):
            called = tf.py_function(before, [], [])
        with tf.control_dependencies([called]):
            private.tf_variable(raw_iterations(optimizer)).read_value()  # Keras's increment waits for this
            return self.optimizers.update(optimizer, weights, apply)

    def between_steps(self, optimizer: Any, examples: int) -> None:
        self.declare()
        self._run(self._count_last())
        if self._has_dropped and self._state:
            self._state.binding.load()
        self._first = self._first or optimizer
        self._has_stepped, self._has_dropped = True, self._exchange.replaying or self._exchange.redrawn
        self._last = Update(0.0, examples if optimizer is self._first else 0, 1)  # a batch counts for one optimizer
        self.optimizers.follow(self._local.progress.position, self._steps)
        self._updates = self.optimizers.count_updates()

    def declare(self, anew: bool = False) -> None:
        """Declare the scope's variables, if that is due: at the first update, and for each new optimizer."""
        wanted = len(self.optimizers.used), len(self.optimizers.trained)
        if self._state and self._state.current:
            if wanted == self._declared and not anew:
                return
            self.gather(None)
        self._declared, optimizers, created = wanted, list(self.optimizers.used), self._scope.in_use()
        own = {*self.optimizers.trained, *(id(private.tf_variable(each)) for each in self.optimizers.variables())}
        shared = [variables.exchanged(each, trained_rule(self._mode)) for each in self.optimizers.trained.values()]
        forgets = _forgets()
        shared += [variables.local_state(v, forgets.get(id(v))) for v in created if id(v) not in own and is_shared(v)]
        if self._backend.uses_tables(self._connection, [each.variable for each in shared]):
            raise compatibility.tables_in_local_mode()
        size = Layout([each.described for each in shared]).pushed_size
        mode = self._run(choose(self._worker, self._mode, size, Requirement("local", self._why)))
        signature = ModelSignature([], 1, mode, "whole", custom_loop=True)
        self._state = state = declare_scope(self._backend, self._connection, shared, optimizers, signature)
        compatibility.check_local_optimizers(optimizers, self._worker)
        self.optimizers.start(dict(zip(optimizers, state.iterations, strict=True)))
        replica = VariableReplica(state.binding, state.buffers, self.optimizers.variables)
        self._local = LocalExchange(self._worker, replica)
        self._run(self._local.start())
        self._worker.local, self._steps, self._first, self._has_stepped = self, 0, None, False
        self._local.begin_epoch(self._clock)
        late = streams.late_start(self._worker)
        self._pushes = self._run(self._worker.barrier()).pushes  # nobody pushes before all have pulled
        variables.vary_seeds(created, self._connection.session.position.rank + late)

    def gather(self, passed: Broadcast | None) -> None:
        """Give every worker the true weights and the job's `iterations`. `passed` is of the barrier just before."""
        state, pushes = self._state, (passed or self._run(self._worker.barrier())).pushes
        assert state
        if self._has_stepped:  # all that differs from the buffer is pushed, and no change of the script's
            state.binding.load()
        self._has_stepped, self._has_dropped, self._first = False, False, None
        state.synchronize()
        if pushes != self._pushes:
            self._pushes = pushes
            self._run(self._local.pull())
            state.binding.constrain()
            state.binding.capture()
            self._local.begin_epoch(self._clock)
            self.optimizers.follow(self._clock, self._steps)
        self._run(self._worker.barrier())  # nobody pushes before all have pulled

    def flush(self) -> Coroutine[None]:
        yield from self._count_last()
        yield from self._local.flush()

    def close(self) -> None:
        self._local.close()

    @property
    def _clock(self) -> int:
        return self._exchange.clocks[0][0] if self._exchange.clocks else 0

    def _count_last(self) -> Coroutine[None]:
        last, self._last = self._last, None
        if last and self.optimizers.count_updates() > self._updates:  # a batch may be drawn only to be evaluated
            self._steps += 1
            if not self._has_dropped:
                yield from self._local.after_step(last)


def why_local(optimizer: Any, *, in_run: bool) -> str:
    """Why async mode cannot make the update that an optimizer is about to. It is empty if async mode can."""
    if private.in_xla():
        return "the loop's optimizer is compiled with XLA"
    if not in_run:
        return "the loop applies its optimizer outside `strategy.run`"
    try:
        variables.rule_of(optimizer)
    except Unsupported as refusal:
        return f"the servers cannot run {refusal.setting}"
    return ""


def needs_dataset() -> Unsupported:
    return Unsupported(
        "jit_compile=True around an optimizer, in a loop that reads no distributed dataset",
        "Take its batches from `strategy.experimental_distribute_dataset`, or compile only the gradient.",
    )


def _forgets() -> dict[int, float]:
    """What a step drops of each moving average, by its tf.Variable's id. A loop shows heteps no model to look in."""
    layers = (each for each in gc.get_objects() if issubclass(type(each), keras.layers.BatchNormalization))
    return {id(private.tf_variable(variable)): forget for variable, forget in variables.moving_averages(layers)}
