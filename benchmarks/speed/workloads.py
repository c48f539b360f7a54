"""What is measured, and how: the same for both sides."""

import os
from dataclasses import dataclass
from pathlib import Path

WORKERS = 2
SERVERS = 1


@dataclass(frozen=True)
class Workload:
    """A multi-layer perceptron, trained with Adam on random data."""

    name: str
    widths: tuple[int, ...]  # From the features to the classes.
    batch_size: int
    epoch_steps: int  # Enough for heteps to take a few seconds on two cores.
    steps_per_call: int  # Steps unrolled into each function that TensorFlow's coordinator schedules.
    target: float  # The ratio of heteps's speed to TensorFlow's that the project aims for.

    @property
    def examples(self) -> int:
        return self.epoch_steps * self.batch_size


WORKLOADS = {
    work.name: work
    for work in (
        Workload("small", (784, 128, 10), batch_size=64, epoch_steps=4000, steps_per_call=25, target=6),
        Workload("dense", (784, 2048, 2048, 10), batch_size=32, epoch_steps=160, steps_per_call=8, target=2),
    )
}


@dataclass(frozen=True)
class Threads:
    """The size of each process's thread pools."""

    intra_op: int
    inter_op: int

    def environment(self) -> dict[str, str]:
        """Return the environment of a measured process, free of settings that would change what it does."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HETEPS_", "TF_")) and not name.lower().endswith("_proxy")
        }
        root = str(Path(__file__).resolve().parents[2])
        return inherited | {
            "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
            "TF_NUM_INTRAOP_THREADS": str(self.intra_op),
            "TF_NUM_INTEROP_THREADS": str(self.inter_op),
            "OMP_NUM_THREADS": str(self.intra_op),
            "TF_ENABLE_ONEDNN_OPTS": "1",
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "CUDA_VISIBLE_DEVICES": "",
            "KERAS_BACKEND": "tensorflow",
            "NO_GCE_CHECK": "true",
        }
