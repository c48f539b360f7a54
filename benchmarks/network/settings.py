"""The settings that the network benchmark's cases share."""

from typing import NamedTuple

from benchmarks.convergence.data import Folders
from benchmarks.convergence.results import Results
from benchmarks.network.training import Training

BATCHES = 1000  # of an epoch
STEP_SECONDS = 0.02
_WIDTHS = (64, 512, 384, 10)  # about a megabyte of weights


class Settings(NamedTuple):
    """What the command line has chosen."""

    epochs: int  # that are timed, after one that is not
    batches: int
    step_seconds: float  # of the fastest worker
    seeds: range
    folders: Folders
    baselines: Results  # of the convergence benchmark

    @property
    def paced(self) -> Training:
        """The training of the cases that time paced steps."""
        return Training(_WIDTHS, 1 + self.epochs, self.batches, self.step_seconds)
