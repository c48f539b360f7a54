"""The script's own optimizers in local mode on TensorFlow, where a variable holds each one's own count."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from heteps.workers.keras.own_optimizers import CountedOptimizers
from heteps.workers.keras.private import raw_iterations
from heteps.workers.tensorflow import private


@dataclass
class _Counts:
    """The variables that heteps adds to an optimizer. They last as long as it does, since traces capture them."""

    own: Any  # the steps that its moments have seen
    factor: Any  # on its learning rate
    ahead: int = 0  # by how much heteps has last made its `iterations` greater than `own`


_COUNTS: "weakref.WeakKeyDictionary[Any, _Counts]" = weakref.WeakKeyDictionary()


class OwnOptimizers(CountedOptimizers):
    """The optimizers that one step or loop applies, as they turn up."""

    def __init__(self) -> None:
        super().__init__()
        self.trained: dict[int, Any] = {}  # the variables that they update, by the id of the tf.Variable
        self.dry = False  # whether updates are only noted

    def note(self, optimizer: Any, variables: Sequence[Any]) -> None:
        self.trained |= {id(private.tf_variable(variable)): variable for variable in variables}
        if optimizer not in self.used:
            self.used.append(optimizer)
        if optimizer not in _COUNTS:
            with tf.init_scope():
                _COUNTS[optimizer] = _Counts(tf.Variable(0, False, dtype=tf.int64), tf.Variable(1.0, False))

    def recall(self, assigned: Sequence[Any]) -> None:
        """Note the optimizers of a trace that assigns these variables. A function traced earlier calls no `update`."""
        handles = {id(variable.handle) for variable in assigned}
        self.used += [
            each for each, counts in _COUNTS.items() if id(counts.own.handle) in handles and each not in self.used
        ]

    def update(self, optimizer: Any, variables: Sequence[Any], apply: Callable[[], None]) -> None:
        """Make one update, as the optimizer would with no strategy."""
        self.note(optimizer, variables)
        if self.dry:
            return
        if tf.executing_eagerly() and optimizer not in self._starts:
            self._begin(optimizer, None)
        counts = _COUNTS[optimizer]
        with private.updating_alone(optimizer, counts.own, counts.factor):
            apply()
        counts.own.assign_add(1)

    def count_updates(self) -> int:
        """The updates that they have made on this worker, all together."""
        return sum(self._own_count(optimizer) for optimizer in self.used)

    def variables(self) -> Iterator[Any]:
        for optimizer in self.used:
            yield from (*optimizer.variables, _COUNTS[optimizer].own, _COUNTS[optimizer].factor)

    def _own_count(self, optimizer: Any) -> int:
        return int(private.view(_COUNTS[optimizer].own.read_value()))

    def _resume(self, optimizer: Any) -> int:
        counts, iterations = _COUNTS[optimizer], int(raw_iterations(optimizer))
        if iterations != int(counts.own) + counts.ahead:
            counts.own.assign(iterations)
        return int(counts.own)

    def _set_counts(self, optimizer: Any, job: int, own: int) -> None:
        private.assign(raw_iterations(optimizer), job)
        _COUNTS[optimizer].ahead = job - own

    def _set_factor(self, optimizer: Any, factor: float) -> None:
        private.assign(_COUNTS[optimizer].factor, factor)
