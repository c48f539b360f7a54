"""A worker's own random streams in one `fit`.

The script, the epoch's callbacks and a PyDataset's shuffles draw from streams that all workers share. Steps, batch
callbacks, the loading of batches and validation draw from this worker's own, and leave the shared ones as they were.
"""

import logging
import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from heteps.config import settings
from heteps.workers import randomness
from heteps.workers.keras import private
from heteps.workers.keras.variables import vary_seeds
from heteps.workers.streams import late_start
from heteps.workers.worker import Worker

_log = logging.getLogger("heteps")


class FitStreams:
    """The streams of one `fit`. A lone worker keeps those that its script has seeded, and so equals plain Keras."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.alone = worker, worker.session.position.world_size == 1
        self._start: object = worker.session.position.rank
        self._libraries = set(randomness.left_to_heteps() if self.alone else randomness.LIBRARIES)
        randomness.converge(worker.place)
        if not randomness.launched() and settings.seed() is not None:
            _log.warning("heteps: %s does not apply: only `heteps run` and `heteps node` seed a script.", settings.SEED)

    def set_apart(self, libraries: Collection[str]) -> None:
        """Give even a lone worker its own streams of these."""
        self._libraries.update(libraries)

    def are_apart(self, libraries: Collection[str]) -> bool:
        return self._libraries.issuperset(libraries)

    def keep_shared(self, libraries: Collection[str]) -> None:
        self._libraries.difference_update(libraries)

    def tracing(self) -> AbstractContextManager[None]:
        """For building the step. Layers take their seeds from Python's stream, which must be as on one machine."""
        return randomness.branched(self._start, self._libraries - set(randomness.SCRIPTS))

    @contextmanager
    def training(self, variables: Sequence[Any]) -> Iterator[None]:
        """From the declaration to the end: set apart what Keras's seed generators draw, in a model or on their own."""
        if late := late_start(self._worker):
            self._start = self._start, late
            vary_seeds(variables, late)
        if (state := private.global_seed_state()) is not None:
            vary_seeds([state], self._worker.session.position.rank + late)
        try:
            yield
        finally:
            if not self.alone or "random" in self._libraries:
                with randomness.branched(self._worker.place, ["random"]):
                    private.set_global_seed(random.getrandbits(30))

    def own(self) -> AbstractContextManager[None]:
        return randomness.branched((self._start, self._worker.place), self._libraries)
