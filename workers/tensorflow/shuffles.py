"""The order of a `tf.data.Dataset` that reshuffles, made to depend on the number of the pass alone.

TensorFlow's depends on how many iterators a shuffle has had. That count differs between workers as soon as one has
started late, has opened the dataset again after a fault, or has looked at it or validated on a part of it.
"""

from typing import Any

from heteps.workers.tensorflow import private_random


class Shuffles:
    """The stages of one dataset that draw new seeds for each iterator. Each counts its passes, over all its uses."""

    def __init__(self, dataset: Any) -> None:
        stages = list(private_random.stages(dataset))
        self._stages = list(filter(private_random.reshuffles, stages))
        # A cache keeps the first order, but only on a worker that has read all of it. So that order is for good.
        caches = [stage for stage in stages if private_random.cache_file(stage) is not None]
        self._cached = {id(stage) for cache in caches for stage in private_random.stages(cache)}

    def rewind(self) -> None:
        """Give the next iterator the order of the present pass."""
        for stage in self._stages:
            private_random.set_draws(stage, _passes(stage))

    def advance(self) -> None:
        """Go on to the next pass."""
        for stage in self._stages:
            stage.heteps_passes = _passes(stage) + (id(stage) not in self._cached)


def _passes(stage: Any) -> int:
    return getattr(stage, "heteps_passes", 0)
