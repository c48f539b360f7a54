"""The workloads of the speed benchmark, and the environment that they run in: the same for every side."""

import os
from dataclasses import dataclass
from typing import Literal

from tests.support.commands import python_path

WORKERS = 2
SERVERS = 1
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    """A multi-layer perceptron on random data. With a table, its features are the rows of some ids."""

    name: str
    widths: tuple[int, ...]  # From the features, or the ids, to the classes.
    batch_size: int
    epoch_steps: int  # Enough for heteps to take a few seconds on two cores.
    steps_per_call: int  # Steps unrolled into each function that TensorFlow's coordinator schedules.
    optimizer: Literal["Adam", "Adagrad"] = "Adam"
    table: tuple[int, int] | None = None

    @property
    def examples(self) -> int:
        return self.epoch_steps * self.batch_size


SMALL = Workload("small", (784, 128, 10), batch_size=64, epoch_steps=3000, steps_per_call=25)
DENSE = Workload("dense", (784, 2048, 2048, 10), batch_size=32, epoch_steps=120, steps_per_call=8)
SPARSE = Workload("sparse", (26, 256, 128, 10), 512, 300, steps_per_call=8, optimizer="Adagrad", table=(2_000_000, 16))
WORKLOADS = {work.name: work for work in (SMALL, DENSE, SPARSE)}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def environment() -> dict[str, str]:
    """That of a measured process. Each has its share of the cores, as under `heteps run`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("HETEPS_", "TF_", "RAY_")) or name.lower().endswith("_proxy"))
    }
    threads = str(max(1, cores() // (WORKERS + SERVERS)))
    pools = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return inherited | {
        "PYTHONPATH": python_path(),
        **dict.fromkeys(pools, threads),
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "KERAS_BACKEND": "tensorflow",
        "NO_GCE_CHECK": "true",
    }
