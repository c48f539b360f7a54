"""What the strategies for PyTorch and JAX have in common."""

import math
import sys
from collections.abc import Callable
from typing import Any

from msgspec import structs

from heteps.errors import HetepsError
from heteps.optimizers.staleness import known_correction
from heteps.protocol.messages.training import BarrierSignature, Payload
from heteps.workers.client import NumpyClient, Ranked
from heteps.workers.evaluator import Evaluator, refuse_loop
from heteps.workers.loop.loop import Loop
from heteps.workers.loop.means import as_float
from heteps.workers.loop.model import Model
from heteps.workers.modes import checked_mode


class LoopStrategy(Ranked):
    """The base of a strategy whose script steps with its own optimizer, and so trains in local mode."""

    def __init__(
        self, connect: Callable[[], NumpyClient], model: Model, framework: str, mode: str, correction: str
    ) -> None:
        asked = checked_mode(mode, None, "full", ("auto", "local"), f"with {framework}, which steps on the worker")
        asked = structs.replace(asked, correction=known_correction(correction, "local"))
        self._connection = connect()._connection
        if isinstance(self._connection, Evaluator):
            refuse_loop()
        self._loop = Loop(self._connection, model, asked, f"{framework}'s optimizer runs on the worker")

    @property
    def is_chief(self) -> bool:
        """True on one worker of the job: the one to save files. After a `break` it first ends that epoch."""
        if not (self._loop.in_epoch or sys.exception()):
            self._end_epoch()
        return super().is_chief

    @property
    def iterations(self) -> int:
        """The batches that the whole job has trained. Within an epoch it is this worker's estimate."""
        if not self._loop.in_epoch:
            self._end_epoch()
        return self._loop.iterations

    def mean(self, name: str, total: Any = None, count: Any = 1) -> float | None:
        """The job-wide mean of a metric: the sum of all `total`s over the sum of all `count`s. The report logs it.

        Between epochs every worker calls this, and waits for the others. Within an epoch it only adds to the sums,
        shows this worker's mean in the progress bar, and returns None. After that epoch `mean(name)` gives the job's.
        The mean of nothing is NaN.
        """
        if not isinstance(name, str):
            raise HetepsError('Give the mean a name first, as in strategy.mean("loss", loss).')
        if self._loop.in_epoch:
            if total is None:
                raise HetepsError(f"The job's mean '{name}' is known only after the epoch. Within it, give a value.")
            self._loop.means.add(name, total, count)
            return None
        self._end_epoch()
        if total is not None:
            payload = Payload(means={name: [as_float(name, total), as_float(name, count)]})
            shared = self._connection.run(self._connection.worker.barrier(payload, BarrierSignature(f"mean '{name}'")))
            self._loop.last_means = self._loop.last_means | {name: shared.means.get(name, math.nan)}
        return self._loop.last_means.get(name, math.nan)

    def barrier(self) -> None:
        """Wait until every worker has called this, between epochs."""
        self._end_epoch()
        self._connection.run(self._connection.worker.barrier(signature=BarrierSignature("strategy.barrier()")))

    def _end_epoch(self) -> None:
        self._loop.end_epoch()
