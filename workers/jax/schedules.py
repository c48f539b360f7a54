"""The counters of optax's schedules in an optimizer's state, made to follow the whole job."""

from functools import partial
from typing import Any

import jax

from heteps.errors import Unsupported
from heteps.workers.jax.model import TreeModel
from heteps.workers.loop.loop import Loop
from heteps.workers.loop.schedule import Schedule

# The states whose `count` is given to a schedule. Others, such as Adam's, must go on counting this worker's steps.
_SCHEDULED = ("ScaleByScheduleState", "WrappedScheduleState", "WeightDecaySchedule")
_SCHEDULE_FREE = "ScheduleFreeState"
_COUNTER = object()  # which marks the place of one
_STEADY = 2  # steps in a row that add 1, after which a counter is no longer read: that waits for the device


class Counters:
    """The counters in a model's `state` during an epoch. What a step adds to one counts as calls of its schedule."""

    def __init__(self, model: TreeModel, loop: Loop) -> None:
        self._model, self._loop = model, loop
        self._structure: Any = jax.tree.structure(None)  # of the state
        self._positions: list[int] = []  # of the counters, among its leaves
        leaves = self._leaves()
        self._counts = [int(leaves[position]) for position in self._positions]
        self._steady = [0] * len(self._counts)
        self.followed = {Schedule(): partial(self._advance, number) for number in range(len(self._counts))}

    def after_step(self) -> None:
        for number, schedule in enumerate(self.followed):
            is_steady = self._steady[number] >= _STEADY
            calls = 1 if is_steady else int(self._leaves()[self._positions[number]]) - self._counts[number]
            self._steady[number] = self._steady[number] + 1 if calls == 1 else 0
            self._counts[number] += calls
            self._advance(number, sum(self._loop.schedule_steps(schedule) for _ in range(calls)) - calls)

    def _advance(self, number: int, steps: int) -> None:
        if steps:
            leaves = self._leaves()
            leaves[self._positions[number]] = leaves[self._positions[number]] + steps
            self._model.state = self._structure.unflatten(leaves)
            self._counts[number] += steps

    def _leaves(self) -> list[Any]:
        """The state's leaves. Finding the counters among them is slow, so it is done only for a new structure."""
        leaves, structure = jax.tree.flatten(self._model.state)
        if structure != self._structure:
            marked = jax.tree.leaves(jax.tree.map(_marked, self._model.state, is_leaf=_is_known))
            self._structure, self._positions = structure, [n for n, leaf in enumerate(marked) if leaf is _COUNTER]
        return leaves


def _marked(node: Any) -> Any:
    if type(node).__name__ == _SCHEDULE_FREE:
        raise Unsupported("optax's schedule_free", "It computes the weights from its own state. Use adamw.")
    return node._replace(count=_COUNTER) if _is_known(node) else node


def _is_known(node: Any) -> bool:
    return type(node).__name__ in (*_SCHEDULED, _SCHEDULE_FREE)
