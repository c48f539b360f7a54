"""The cases that compare one worker in local mode with plain `fit`: its weights, and its speed."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from benchmarks.network import runs
from benchmarks.network.settings import Settings
from benchmarks.network.training import Outcome, Training
from benchmarks.report import Report, Target

MOST_DIFFERENCE = 1e-5
LEAST_SPEED = 0.95
_WIDTHS = (784, 1536, 1024, 10)
_CROSSING = 10


def computing(settings: Settings) -> Report:
    return _compare(
        "One worker in local mode that computes, with its server in another process",
        replace(settings.paced, model=_WIDTHS, step_seconds=0.0),
        lambda training, _: runs.on_hosts(training, [1], [None]),
    )


def paced(settings: Settings) -> Report:
    def run(training: Training, peer: Outcome) -> runs.Run:
        rate = runs.rate(peer.weight_bytes, training.step_seconds, _CROSSING)
        return runs.on_hosts(training, [1], [rate, rate], servers=[1])

    return _compare(
        f"One paced worker in local mode, a crossing of {_CROSSING} steps from its server", settings.paced, run
    )


def _compare(title: str, training: Training, run: Callable[[Training, Outcome], runs.Run]) -> Report:
    with TemporaryDirectory() as folder:
        plain_file, local_file = (str(Path(folder, name)) for name in ("plain.npy", "local.npy"))
        peer = runs.plain(replace(training, weights_file=plain_file))
        local = run(replace(training, mode="local", weights_file=local_file), peer)
        difference = float(np.abs(np.load(plain_file) - np.load(local_file)).max())
    speed = peer.best_epoch_seconds / local.outcome.seconds_an_epoch
    rows = [["", "Weights", "Seconds of each epoch", "The report's `speedup`"]]
    sides = ("Plain Keras", peer, ""), ("Local mode", local.outcome, f"{local.report['speedup']:.3f}")
    for side, outcome, reported in sides:
        seconds = ", ".join(f"{each:.2f}" for each in outcome.epoch_seconds)
        rows.append([side, f"{outcome.weight_bytes // 4:,}", seconds, reported])
    targets = [
        Target(
            f"Difference of any weight: at most {MOST_DIFFERENCE:g}", f"{difference:.1e}", difference <= MOST_DIFFERENCE
        ),
        Target(f"Of plain Keras's speed: at least {LEAST_SPEED:.0%}", f"{speed:.1%}", speed >= LEAST_SPEED),
    ]
    return Report(title, rows, targets)
