"""The script's own optimizers in local mode, whose schedules follow the job while their moments follow one worker."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from heteps.workers.keras.private import raw_iterations
from heteps.workers.tensorflow import private


@dataclass
class _Counts:
    """The variables that heteps adds to an optimizer. They last as long as it does, since traces capture them."""

    own: Any  # the steps that its moments have seen
    factor: Any  # on its learning rate
    ahead: int = 0  # by how much heteps has last made its `iterations` greater than `own`


_COUNTS: "weakref.WeakKeyDictionary[Any, _Counts]" = weakref.WeakKeyDictionary()


def _own_count(optimizer: Any) -> int:
    return int(private.view(_COUNTS[optimizer].own.read_value()))


class OwnOptimizers:
    """The optimizers that one step or loop applies, as they turn up.

    An optimizer's `iterations` are the whole job's, so that schedules, callbacks and saved models agree with one
    machine. But within an update it counts its own steps. Adam's bias correction needs that: a worker that joins late
    has empty moments, and by the job's count its first steps would be several times too long.
    """

    def __init__(self) -> None:
        self.used: list[Any] = []
        self.trained: dict[int, Any] = {}  # the variables that they update, by the id of the tf.Variable
        self.dry = False  # whether updates are only noted
        self._starts: dict[Any, tuple[int, int]] = {}  # the job's count and its own, when the model was declared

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
        return sum(_own_count(optimizer) for optimizer in self.used)

    def variables(self) -> Iterator[Any]:
        """The state of the optimizers."""
        for optimizer in self.used:
            yield from (*optimizer.variables, _COUNTS[optimizer].own, _COUNTS[optimizer].factor)

    def start(self, iterations: Mapping[Any, int]) -> None:
        """Take the job's count of each optimizer, as a model is declared."""
        for optimizer in self.used:
            self._begin(optimizer, iterations.get(optimizer))

    def follow(self, job_steps: int, own_steps: int, scaled: Collection[Any] = ()) -> None:
        """Set `iterations` for so many steps of the job, each with as many updates as this worker's have had.

        An optimizer whose loss is `scaled` skips some updates, most of all its first. That says nothing of the others'.
        """
        for optimizer, (start, own_start) in self._starts.items():
            own = _own_count(optimizer)
            each = (own - own_start) / own_steps if own_steps else 1
            each = max(math.ceil(each), 1) if optimizer in scaled else each
            count = start + own - own_start + round((job_steps - own_steps) * each)
            private.assign(raw_iterations(optimizer), count)
            _COUNTS[optimizer].ahead = count - own

    def scale_rates(self, size: float) -> None:
        """Suit the rates to a batch of `size` reference batches. An adaptive optimizer does the root of that itself."""
        for optimizer in self.used:
            private.assign(
                _COUNTS[optimizer].factor, size if isinstance(optimizer, keras.optimizers.SGD) else math.sqrt(size)
            )

    def _begin(self, optimizer: Any, job: int | None) -> None:
        """An optimizer that was loaded, or has trained in another way, has moments of as many steps as it counts."""
        counts, iterations = _COUNTS[optimizer], raw_iterations(optimizer)
        if int(iterations) != int(counts.own) + counts.ahead:
            counts.own.assign(int(iterations))
        self._starts[optimizer] = start, own = int(iterations) if job is None else job, int(counts.own)
        iterations.assign(start)
        counts.ahead = start - own
        counts.factor.assign(1.0)
