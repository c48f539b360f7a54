"""Each worker's batch size, and what follows from a fleet's sizes."""

from collections.abc import Collection, Mapping
from typing import Protocol


class Sizing(Protocol):
    @property
    def batch_size(self) -> int | None: ...
    @property
    def speed(self) -> float | None: ...
    @property
    def max_batch_size(self) -> int | None: ...


def batch_sizes(workers: Mapping[str, Sizing], reference: int) -> dict[str, int]:
    """A worker's own `batch_size`; else by `speed`, with `reference` as the mean; else `reference`."""
    speeds = [worker.speed for worker in workers.values() if worker.speed]
    total, examples = sum(speeds), reference * len(speeds)

    def size(worker: Sizing) -> int:
        wanted = worker.batch_size or (max(1, round(worker.speed / total * examples)) if worker.speed else reference)
        return min(wanted, worker.max_batch_size or wanted)

    return {name: size(worker) for name, worker in workers.items()}


def expected_lag(sizes: Collection[int], reference: int) -> float:
    """The staleness of the largest worker when all take equally long: the lag to start from."""
    return (sum(sizes) - max(sizes)) / reference
