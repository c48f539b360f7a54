"""The sum of gradients that a Keras optimizer keeps under `gradient_accumulation_steps`."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from heteps.errors import Unsupported
from heteps.optimizers.kernels import Floats
from heteps.workers.accumulation import Accumulator
from heteps.workers.exchange import Update
from heteps.workers.keras import private, variables
from heteps.workers.keras.backend import TrainStep
from heteps.workers.keras.model_state import ModelState


@runtime_checkable
class FlushableStep(Protocol):
    """A `TrainStep` whose optimizer can make its update with no further batch."""

    def flush(self, iteration: int) -> tuple[list[Floats], float]:
        """The gradients and the rate, had this iteration's batch added nothing."""


class KerasAccumulator(Accumulator):
    """The optimizer's own accumulators, so that clipping, loss scaling and tables work on the sum as they do in Keras.

    Variables that the steps assign, such as moving statistics, advance in the worker's buffer until the push.
    """

    def __init__(self, model: Any, step: TrainStep, state: ModelState, *, alone: bool) -> None:
        if not isinstance(step, FlushableStep):
            raise Unsupported("gradient_accumulation_steps on this back end", "Use a larger batch.")
        optimizer = variables.inner_optimizer(model.optimizer)
        slot, weights = private.slot_finder(optimizer), model.weights
        self._flush, self._trained, self._state = step.flush, step.trained, state
        self._sums = [
            each for index in step.trained if (each := slot(weights[index], "gradient_accumulator")) is not None
        ]
        self.steps = variables.accumulation(optimizer)
        # Several workers end each epoch with empty sums, whatever the number of iterations.
        if alone or any(each.numpy().any() for each in self._sums):
            self.initial = state.iterations[0] % self.steps
        self._before: dict[int, Floats] = {}  # the assigned variables, as of the last push
        self._passes = 0  # through the model, since then

    def note_step(self) -> None:
        """Keep what a step has assigned, which the next one would otherwise load the buffer's old values over."""
        binding, buffer = self._state.binding, self._state.buffers.weights
        if not self._passes:
            self._before = {index: buffer[index].copy() for index in binding.untrained}
        for index in binding.untrained:
            buffer[index][...] = binding.read(index)
        self._passes += 1

    def take_deltas(self) -> list[tuple[int, Floats]]:
        """As `VariableBinding.deltas`, for all the steps since the last push."""
        buffer, passes, self._passes = self._state.buffers.weights, self._passes, 0
        before = self._before if passes else buffer
        return [
            (index, np.asarray(buffer[index] - np.float32((1 - rule.forget) ** max(passes, 1)) * before[index]))
            for index, rule in self._state.binding.untrained.items()
        ]

    def stage_deltas(self) -> None:
        self._state.stage(self.take_deltas())

    def flush(self, factor: float, iteration: int) -> Update:
        for each in self._sums:
            each.assign(each * factor)
        gradients, rate = self._flush(iteration)
        return Update(
            rate, 0, rows=self._state.stage([*self.take_deltas(), *zip(self._trained, gradients, strict=True)])
        )

    def discard(self) -> None:
        for each in self._sums:
            each.assign(np.zeros(each.shape, each.dtype))
        self._state.tables.restart_norms()
        for index, values in self._before.items() if self._passes else ():
            self._state.buffers.weights[index][...] = values
        self._passes = 0
