"""A model's own `train_step` for local mode, untouched and compiled as plain Keras would."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from heteps.workers.keras.compatibility import foreign_variable
from heteps.workers.keras.logs import flattened
from heteps.workers.keras.sources import Arrays, Source
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.own_optimizers import OwnOptimizers
from heteps.workers.tensorflow.traces import TracedStep, packed


class CompiledLocalStep(TracedStep):
    """The `LocalStep` of TensorFlow. It runs under no strategy."""

    def __init__(self, model: Any, source: Source) -> None:
        self.optimizers = optimizers = OwnOptimizers()
        super().__init__(model, source, jit_compile=private.wants_xla(model))
        if model.run_eagerly:  # a later step may train what the first has not
            self.written |= {index for index, weight in enumerate(model.weights) if weight.trainable}
        optimizers.recall(self._assigned)
        positions = {id(weight.value): index for index, weight in enumerate(model.weights)}
        if foreign := [variable for key, variable in optimizers.trained.items() if key not in positions]:
            raise foreign_variable(foreign[0])
        self.trained = {positions[key] for key in optimizers.trained}

    def __call__(self, arrays: Arrays, *, usual: bool) -> tuple[NDArray[np.float64], dict[str, Any]]:
        metrics, *logs = self._call(arrays, usual=usual)
        return private.view(metrics)[1:].astype(np.float64), dict(zip(self._log_names, logs, strict=True))

    def in_epoch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _dry_run(self, batch: list[Any]) -> None:
        were_eager, self.optimizers.dry = tf.config.functions_run_eagerly(), True
        tf.config.run_functions_eagerly(True)  # a function of the script's would keep the trace that has no update
        try:
            self._run(*batch)
        finally:
            tf.config.run_functions_eagerly(were_eager)
            self.optimizers.dry = False

    def _run(self, *batch: Any) -> list[Any]:
        with private.outside_strategy(), private.updating_with(self.optimizers.update):
            logs = flattened(self._model.train_step(self._source.nest(batch)) or {})
        self._log_names = list(logs)
        return [packed([0.0, *self._model.metrics_variables]), *map(tf.convert_to_tensor, logs.values())]
