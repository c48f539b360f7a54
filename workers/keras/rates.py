"""Keeping the workers' learning rates equal, and honouring one that a resumed script has changed."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import keras

from heteps.workers.connection import Connection
from heteps.workers.keras import private

_SAMPLED_STEPS = (0, 10, 100, 1_000, 10_000, 100_000)


def describe(optimizers: Sequence[Any]) -> str:
    """The optimizers' rates in words, which differ if the script has changed one. A schedule is sampled."""
    described = []
    for optimizer in optimizers:
        rate = private.rate_as_given(optimizer)
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            values, dtype = [], private.raw_iterations(optimizer).dtype
            with suppress(Exception):  # the user's schedule may be defined only for the steps that it trains
                for step in _SAMPLED_STEPS:
                    values.append(f"{float(rate(keras.ops.convert_to_tensor(step, dtype))):.5g}")
            described.append(f"{type(rate).__name__}({', '.join(values)})")
        else:
            described.append(f"{float(keras.ops.convert_to_tensor(optimizer.learning_rate)):.5g}")
    return " and ".join(described)


class SharedRate:
    """The learning rates of one declared model. Each is the chief's, or on a replay the one that the job recorded."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._worker = connection, connection.worker
        self._last: dict[Any, float] = {}  # by optimizer
        self._changed = False  # by the script, since the run that is being resumed

    def note_change(self, earlier: str, now: str) -> None:
        if not self._changed:
            self._changed = True
            if self._connection.session.position.rank == 0:
                warnings.warn(
                    f"heteps: the job resumes from a checkpoint whose learning rate was {earlier}, and the script now "
                    f"has {now}. What is left to train uses the script's.",
                    stacklevel=1,
                )

    def own(self, optimizer: Any) -> float | None:
        """This worker's rate, unless that follows a schedule."""
        rate = optimizer.learning_rate
        return float(rate.numpy()) if isinstance(rate, keras.Variable) else None

    def adopt(self, optimizer: Any, own: float | None, chiefs: float | None) -> None:
        """Take the chief's rate from the last collective. A recorded one must not undo a change of the script."""
        if own is None or chiefs is None:
            return
        if self._worker.resumed and chiefs != own and own != self._last.get(optimizer):  # the script has set it
            self.note_change(f"{chiefs:.5g}", f"{own:.5g}")
        self._last[optimizer] = own if self._worker.resumed and self._changed else chiefs
        optimizer.learning_rate.assign(self._last[optimizer])
