"""Batch sizes: how examples are divided among unequal workers, and the lag that follows."""

from collections.abc import Collection, Mapping
from itertools import accumulate, takewhile
from typing import Protocol, TypeVar

K = TypeVar("K")

_MOST_SHRINKAGE = 8  # a measured batch is at least the reference divided by this


class Sizing(Protocol):
    """The settings of a worker that decide its batch size."""

    @property
    def batch_size(self) -> int | None: ...
    @property
    def speed(self) -> float | None: ...
    @property
    def max_batch_size(self) -> int | None: ...


def batch_sizes(workers: Mapping[str, Sizing], reference: int) -> dict[str, int]:
    """Each worker's batch size: its own `batch_size`; else by `speed`, with `reference` as the mean; else that."""
    speeds = [worker.speed for worker in workers.values() if worker.speed]
    total, examples = sum(speeds), reference * len(speeds)

    def size(worker: Sizing) -> int:
        wanted = worker.batch_size or (max(1, round(worker.speed / total * examples)) if worker.speed else reference)
        return min(wanted, worker.max_batch_size or wanted)

    return {name: size(worker) for name, worker in workers.items()}


def expected_lag(sizes: Collection[int], reference: int) -> float:
    """The staleness of the largest worker when all take equally long: the lag to start from."""
    return (sum(sizes) - max(sizes)) / reference


def split(total: int, parts: Mapping[K, float], caps: Mapping[K, int] | None = None) -> dict[K, int]:
    """Whole numbers that add up to `total`, in proportion to `parts`. What passes a cap goes to the others."""
    whole = sum(parts.values())
    exact = {key: total * part / whole if whole else total / len(parts) for key, part in parts.items()}
    if full := {key: cap for key, cap in (caps or {}).items() if key in exact and exact[key] > cap}:
        rest = split(total - sum(full.values()), {key: parts[key] for key in parts if key not in full}, caps)
        return dict.fromkeys(parts, 0) | full | rest
    sizes = {key: int(value) for key, value in exact.items()}
    for key in sorted(sizes, key=lambda key: sizes[key] - exact[key])[: total - sum(sizes.values())]:
        sizes[key] += 1
    return sizes


def least_batch(reference: int) -> int:
    """The smallest size that a worker is given for its measured speed."""
    return max(1, reference // _MOST_SHRINKAGE)


def by_measured_speed(speeds: Mapping[str, float], reference: int, caps: Mapping[str, int]) -> dict[str, int]:
    """Batch sizes in proportion to speed, with mean `reference`. None is tiny, since a step has a fixed cost.

    Workers that are too slow for the least size are left out of the mean, so they do not enlarge the others' batches.
    """
    least, ranked = least_batch(reference), sorted(speeds, key=speeds.__getitem__, reverse=True)
    totals = accumulate(speeds[name] for name in ranked)
    shares = (
        speeds[name] * reference * count / total
        for count, (name, total) in enumerate(zip(ranked, totals, strict=True), 1)
    )
    kept = set(ranked[: sum(1 for _ in takewhile(lambda share: share >= least / 2, shares))])
    sizes = dict.fromkeys(speeds, 0) | split(reference * len(kept), {n: speeds[n] for n in speeds if n in kept})
    if over := [sizes[name] / cap for name, cap in caps.items() if sizes.get(name, 0) > cap]:
        sizes = {name: round(size / max(over)) for name, size in sizes.items()}  # equal step times come first
    return {name: min(max(size, least), caps.get(name, size + least)) for name, size in sizes.items()}
