"""The runs of the accuracy benchmark, and the files by which its scripts hand them to its program."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.order import Push

ROOT = Path(__file__).resolve().parents[2]
CLUSTER = ROOT / "examples/lab.yaml"


class Plan(NamedTuple):
    """What the scripts are to train."""

    titles: dict[str, list[str]]  # the cases of each side
    seeds: int
    data: str | None  # the folder of Fashion-MNIST


class Run(NamedTuple):
    """One case on one side, with one seed."""

    folder: Path
    side: str
    title: str
    seed: int

    @property
    def accuracy_file(self) -> Path:
        return self.folder / f"{self.side}, {self.title}, {self.seed}.accuracy"

    def pushes_of(self, rank: int | str) -> Path:
        """The file with a JSON list of one process's pushes."""
        return self.accuracy_file.with_suffix(f".pushes-{rank}")

    def order(self) -> list[Push]:
        """All of its pushes, as they were applied."""
        files = self.folder.glob(self.pushes_of("*").name)
        return sorted(Push(*push) for path in files for push in json.loads(path.read_text()))
