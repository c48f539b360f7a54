"""The script that heteps's workers run: `heteps run ... heteps_script.py WORK SECONDS TIMING_FILE`."""

import sys
import time
from pathlib import Path
from typing import Any

import keras

import heteps
from benchmarks.speed.models import LEARNING_RATE, build_data, build_model
from benchmarks.speed.timing import Timing
from benchmarks.speed.workloads import WORKLOADS, Workload

_MOST_EPOCHS = 10_000


def train(work: Workload, seconds: float, timing: Path) -> None:
    """Train for a warm-up epoch, then for whole epochs until `seconds` have passed."""
    features, labels = (tensor.numpy() for tensor in build_data(work))
    strategy = heteps.Strategy()
    with strategy.scope():
        model = build_model(work, keras)
        model.compile(
            optimizer=keras.optimizers.Adam(LEARNING_RATE),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    # The clock runs from one epoch's end to another's, so the pauses between epochs count too.
    ends: list[float] = []

    def on_epoch_end(epoch: int, logs: Any) -> None:
        ends.append(time.perf_counter())
        if strategy.is_chief and ends[-1] - ends[0] >= seconds:
            model.stop_training = True

    clock = keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)
    model.fit(features, labels, batch_size=work.batch_size, epochs=_MOST_EPOCHS, callbacks=[clock], verbose=0)
    if strategy.is_chief:
        Timing((len(ends) - 1) * work.epoch_steps, ends[-1] - ends[0]).write(timing)


if __name__ == "__main__":
    train(WORKLOADS[sys.argv[1]], float(sys.argv[2]), Path(sys.argv[3]))
