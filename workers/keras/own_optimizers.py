"""The script's own optimizers in local mode, whose schedules follow the job while their moments follow one worker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras

from heteps.workers.keras.private import raw_iterations


class CountedOptimizers(ABC):
    """The optimizers that one step or loop applies. Each framework has a subclass, which keeps their counts.

    An optimizer's `iterations` are the whole job's, so that schedules, callbacks and saved models agree with one
    machine. But within an update it counts its own steps. Adam's bias correction needs that: a worker that joins late
    has empty moments, and by the job's count its first steps would be several times too long.
    """

    def __init__(self) -> None:
        self.used: list[Any] = []
        self._starts: dict[Any, tuple[int, int]] = {}  # the job's count and its own, when the model was declared

    @abstractmethod
    def _own_count(self, optimizer: Any) -> int:
        """The steps that its moments have seen."""

    @abstractmethod
    def _resume(self, optimizer: Any) -> int:
        """Its own count, as training starts. One that was loaded, or has trained in another way, keeps `iterations`."""

    @abstractmethod
    def _set_counts(self, optimizer: Any, job: int, own: int) -> None:
        """Make its `iterations` the job's, while its own count stays as it is."""

    @abstractmethod
    def _set_factor(self, optimizer: Any, factor: float) -> None:
        """Multiply its learning rate within updates."""

    def variables(self) -> Iterator[Any]:
        """The state of the optimizers."""
        for optimizer in self.used:
            yield from optimizer.variables

    def start(self, iterations: Mapping[Any, int]) -> None:
        """Take the job's count of each optimizer, as a model is declared."""
        for optimizer in self.used:
            self._begin(optimizer, iterations.get(optimizer))

    def follow(self, job_steps: int, own_steps: int, scaled: Collection[Any] = ()) -> None:
        """Set `iterations` for so many steps of the job, each with as many updates as this worker's have had.

        An optimizer whose loss is `scaled` skips some updates, most of all its first. That says nothing of the others'.
        """
        for optimizer, (start, own_start) in self._starts.items():
            own = self._own_count(optimizer)
            each = (own - own_start) / own_steps if own_steps else 1
            each = max(math.ceil(each), 1) if optimizer in scaled else each
            self._set_counts(optimizer, start + own - own_start + round((job_steps - own_steps) * each), own)

    def scale_rates(self, size: float) -> None:
        """Suit the rates to a batch of `size` reference batches. An adaptive optimizer does the root of that itself."""
        for optimizer in self.used:
            self._set_factor(optimizer, size if isinstance(optimizer, keras.optimizers.SGD) else math.sqrt(size))

    def _begin(self, optimizer: Any, job: int | None) -> None:
        own = self._resume(optimizer)
        self._starts[optimizer] = start, _ = int(raw_iterations(optimizer)) if job is None else job, own
        self._set_counts(optimizer, start, own)
        self._set_factor(optimizer, 1.0)
