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
_STEADY = 2  # steps in a row that add 1, after which a counter is no longer read: that waits for the device


class Counters:
    """The counters in a model's `state` during an epoch. What a step adds to one counts as calls of its schedule."""

    def __init__(self, model: TreeModel, loop: Loop) -> None:
        self._model, self._loop = model, loop
        nodes = jax.tree.leaves(model.state, _is_known)
        if any(type(node).__name__ == "ScheduleFreeState" for node in nodes):
            raise Unsupported("optax's schedule_free", "It computes the weights from its own state. Use adamw.")
        self._counts = [int(node.count) for node in nodes if _is_scheduled(node)]
        self._steady = [0] * len(self._counts)
        self.followed = {Schedule(): partial(self._advance, number) for number in range(len(self._counts))}

    def after_step(self) -> None:
        nodes = (node for node in jax.tree.leaves(self._model.state, _is_known) if _is_scheduled(node))
        for number, (schedule, node) in enumerate(zip(self.followed, nodes, strict=True)):
            calls = 1 if self._steady[number] >= _STEADY else int(node.count) - self._counts[number]
            self._steady[number] = self._steady[number] + 1 if calls == 1 else 0
            self._counts[number] += calls
            self._advance(number, sum(self._loop.schedule_steps(schedule) for _ in range(calls)) - calls)

    def _advance(self, number: int, steps: int) -> None:
        if steps:
            nodes, structure = jax.tree.flatten(self._model.state, _is_known)
            position = [index for index, node in enumerate(nodes) if _is_scheduled(node)][number]
            nodes[position] = nodes[position]._replace(count=nodes[position].count + steps)
            self._model.state = jax.tree.unflatten(structure, nodes)
            self._counts[number] += steps


def _is_scheduled(node: Any) -> bool:
    return type(node).__name__ in _SCHEDULED


def _is_known(node: Any) -> bool:
    return _is_scheduled(node) or type(node).__name__ == "ScheduleFreeState"
