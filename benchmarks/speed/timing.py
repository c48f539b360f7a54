"""One measurement, as a measured process hands it to the benchmark."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.speed.errors import BenchmarkError


@dataclass(frozen=True)
class Timing:
    """Steps of the whole job, and the time that they took, warm-up excluded."""

    steps: int
    seconds: float

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Timing":
        if not path.exists():
            raise BenchmarkError("The chief ended without writing its timing.")
        return cls(**json.loads(path.read_text()))
