"""The settings that the search may give each peer.

A *point* has a value for each of a peer's knobs. Knobs are scaled so that one can move while the others stay near
their best: a larger batch brings a higher rate, and leaves the duration of a period as it is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.peers.training import AnyEngine, Ddp, DiLoCo, PostLocal, PowerSgd
from benchmarks.peers.workloads import Workload

Point = Mapping[str, float]
Speeds = Sequence[float]

_RATES = tuple(1.5**power for power in range(-5, 6))  # times one machine's, and the root of the batch's multiple
_GLOBAL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # in reference batches
_LOCAL_BATCHES = (0.5, 1, 2, 4, 8)  # of the fastest worker, in reference batches
_PERIODS = (10, 20, 30, 40, 60, 80, 120, 160, 240, 320)  # the fastest worker's reference batches in a round
_SPLITS = (0, 1)  # whether a slower worker has smaller batches, in place of fewer steps


class Space(NamedTuple):
    """A peer's knobs, each with its values in order, and the points to start from."""

    title: str
    build: Callable[[Point, Workload, Speeds], AnyEngine]
    knobs: Mapping[str, Sequence[float]]
    starts: Sequence[Point]
    by_time: Sequence[Point] = ({},)  # further knobs that change the time, and hardly the arithmetic


def split(examples: int, speeds: Speeds) -> tuple[int, ...]:
    """Batches that add up to so many examples, of which the slowest takes as little time as can be."""
    batches = [1] * len(speeds)
    for _ in range(examples - len(speeds)):
        batches[min(range(len(speeds)), key=lambda worker: (batches[worker] + 1) / speeds[worker])] += 1
    return tuple(batches)


def _rate(point: Point, workload: Workload) -> float:
    return float(f"{workload.rate * point['rate'] * math.sqrt(point['batch']):.3g}")


def _ddp(point: Point, workload: Workload, speeds: Speeds) -> Ddp:
    batches = split(round(point["batch"] * workload.batch), speeds)
    return Ddp(rate=_rate(point, workload), batches=batches, buckets=int(point["buckets"]))


def _power_sgd(point: Point, workload: Workload, speeds: Speeds) -> PowerSgd:
    batches = split(round(point["batch"] * workload.batch), speeds)
    return PowerSgd(rate=_rate(point, workload), batches=batches, rank=int(point["rank"]), bits=int(point["bits"]))


def _local(point: Point, workload: Workload, speeds: Speeds, fragments: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each worker's batch, and its steps from one fragment's exchange to the next."""
    batch, steps = point["batch"] * workload.batch, max(point["period"] / point["batch"] / fragments, 2)
    if point["split"]:
        return tuple(int(batch * speed) for speed in speeds), (round(steps),) * len(speeds)
    return (int(batch),) * len(speeds), tuple(max(int(round(steps) * speed), 2) for speed in speeds)


def _post_local(point: Point, workload: Workload, speeds: Speeds) -> PostLocal:
    batches, periods = _local(point, workload, speeds, 1)
    return PostLocal(rate=_rate(point, workload), batches=batches, periods=periods, start=int(point["start"]))


def _diloco(point: Point, workload: Workload, speeds: Speeds) -> DiLoCo:
    fragments = int(point["fragments"])
    batches, steps = _local(point, workload, speeds, fragments)
    return DiLoCo(
        rate=_rate(point, workload),
        batches=batches,
        periods=tuple(fragments * each for each in steps),
        fragments=fragments,
        delays=tuple(min(math.ceil(each * point["delay"] / point["period"]), each - 1) for each in steps),
        alpha=point["alpha"],
        outer_rate=round(point["gain"] * (1 - point["momentum"]), 3),
        outer_momentum=point["momentum"],
    )


_BUCKETS = [{"buckets": buckets} for buckets in (1, 4, 8)]
_DILOCO_KNOBS = {
    "gain": (1, 1.5, 2, 3, 4.5, 7, 10),  # the outer rate over 1 - momentum
    "momentum": (0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95),
    "rate": _RATES,
    "period": _PERIODS,
    "batch": _LOCAL_BATCHES,
    "split": _SPLITS,
}
_PAPER = {"gain": 7, "momentum": 0.9}  # the usual outer optimizer of DiLoCo, with a rate of 0.7
_MILD = {"gain": 1.5, "momentum": 0.5, "batch": 2}
_BLOCKING: dict[str, float] = {"batch": 1, "rate": 1, "split": 0, "fragments": 1, "delay": 0, "alpha": 0}
_STREAMING = _BLOCKING | {"fragments": 2, "delay": 15, "alpha": 0.5}
SPACES = {
    "plain-ddp": Space("DDP, one machine's batch and rate", _ddp, {}, [{"batch": 1, "rate": 1}], _BUCKETS),
    "ddp": Space(
        "DDP, tuned",
        _ddp,
        {"rate": _RATES, "batch": _GLOBAL_BATCHES},
        [{"batch": 24, "rate": 1 / 1.5}, {"batch": 6, "rate": 1}],
        _BUCKETS,
    ),
    "powersgd": Space(
        "DDP with PowerSGD",
        _power_sgd,
        {"rate": _RATES, "batch": _GLOBAL_BATCHES, "rank": (1, 2, 3, 4, 6, 8)},
        [{"batch": 8, "rate": 1, "rank": 2}],
        [{"bits": 32}, {"bits": 16}],
    ),
    "post-local": Space(
        "Post-local SGD",
        _post_local,
        {"rate": _RATES, "period": _PERIODS, "batch": _LOCAL_BATCHES, "split": _SPLITS, "start": (0, 20, 60)},
        [{"batch": 1, "rate": 1.5, "split": 0, "period": 60, "start": 0}],
    ),
    "diloco": Space(
        "DiLoCo of torchft",
        _diloco,
        _DILOCO_KNOBS,
        [
            _BLOCKING | {"gain": 3, "momentum": 0.7, "period": 60},
            _BLOCKING | _PAPER | {"period": 30},
            _BLOCKING | _MILD | {"period": 30},
        ],
    ),
    "streaming": Space(
        "Streaming DiLoCo of torchft",
        _diloco,
        {
            "alpha": (0, 0.25, 0.5, 0.75),
            **_DILOCO_KNOBS,
            "delay": (10, 15, 30),  # the fastest worker's reference batches that overlap exchanges, in a round
            "fragments": (1, 2, 4),
        },
        [
            _STREAMING | {"gain": 3, "momentum": 0.7, "period": 20},
            _STREAMING | _PAPER | {"period": 40},
            _STREAMING | _MILD | {"period": 20},
        ],
    ),
}
PEERS = {"slow": ("diloco", "streaming", "powersgd", "post-local", "ddp", "plain-ddp"), "fast": ("ddp",)}  # by fleet
