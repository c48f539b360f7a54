"""One measurement, as a measured process hands it to the benchmark."""

import time
from collections.abc import Callable
from typing import NamedTuple

_WARM_UP_STEPS = 10


class Timing(NamedTuple):
    """Steps, and the time that they took, warm-up excluded."""

    steps: int
    seconds: float

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.seconds


def warm_up(step: Callable[[], object]) -> None:
    for _ in range(_WARM_UP_STEPS):
        step()


def repeat(step: Callable[[], object], seconds: float) -> Timing:
    steps, start = 0, time.perf_counter()
    while (passed := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return Timing(steps, passed)
