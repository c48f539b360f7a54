"""The order of a `tf.data.Dataset` that reshuffles, as one number that workers can share and go back to.

A shuffle's order depends on its seed, and on how many iterators it has had. That count differs between workers as
soon as one has started late, has opened the dataset again after a fault, or has validated on a part of it.
"""

from typing import Any

from heteps.workers.tensorflow import private_random

_BITS = 60
_MARK = 1 << _BITS  # the checkpoints of earlier releases have other numbers, which lack it


class Shuffles:
    """The stages of one dataset that draw new seeds for each iterator."""

    def __init__(self, dataset: Any) -> None:
        stages = list(private_random.stages(dataset))
        caches = [stage for stage in stages if private_random.cache_file(stage) is not None]
        self._cached = {id(stage) for cache in caches for stage in private_random.stages(cache)}
        self._stages = list(filter(private_random.reshuffles, stages))
        self._bits = _BITS // max(len(self._stages), 1)

    def next_order(self) -> int:
        """The order that the next iterator would have. Call `set` before making one."""
        counts = [self._count(stage) % (1 << self._bits) for stage in self._stages]
        return _MARK + sum(count << index * self._bits for index, count in enumerate(counts))

    def set(self, order: int) -> None:
        """Give the next iterator this order."""
        for index, stage in enumerate(self._stages):
            count = (order >> index * self._bits) % (1 << self._bits)
            private_random.set_draws(stage, count)
            stage.heteps_draws = count + (id(stage) not in self._cached)

    def leave(self, order: int) -> None:
        """Go back to this order after a pass that is not to count."""
        self.set(order)
        for stage in self._stages:
            stage.heteps_draws -= id(stage) not in self._cached

    @staticmethod
    def is_order(seed: int) -> bool:
        return seed >= _MARK

    def _count(self, stage: Any) -> int:
        """A cache keeps the first order, but only on a worker that has read all of it. So that order is for good."""
        expected: int | None = getattr(stage, "heteps_draws", None)
        if expected is not None and id(stage) in self._cached:
            return expected
        found = private_random.draws(stage)
        return (expected or 0) if found is None else found
