"""The placement of dense variables: which server holds which bytes of the layout, and why."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from heteps.config.units import show_bandwidth, show_bytes
from heteps.errors import HetepsError
from heteps.protocol.layout import Layout, Section
from heteps.protocol.memory import ALIGNMENT
from heteps.protocol.messages.base import Range
from heteps.protocol.status import ServerPlacement

SMALLEST_SHARD = 16 * 1024  # bytes of weights that are worth a round trip
FIRST_GPU = "cuda:0"


@dataclass(frozen=True)
class Capacity:
    """A server's resources, as placement sees them."""

    name: str
    memory: int  # main memory
    bandwidth: float | None = None
    share: float | None = None
    local_workers: int = 0  # workers that use this server's network card
    device: str = "cpu"
    gpu_memory: int | None = None  # with it, weights and optimizer state lie there, and only buffers in `memory`
    measured: bool = False  # whether workers have measured the bandwidth, and no user has declared it

    @property
    def shard_memory(self) -> int:
        return self.memory if self.gpu_memory is None else self.gpu_memory

    def times(self, stored: int, buffers: int = 0) -> float:
        """How many times over the server has room for `stored` bytes of weights and state, and for `buffers`."""
        if self.gpu_memory is None:
            return self.memory / max(stored + buffers, 1)
        return min(self.gpu_memory / max(stored, 1), self.memory / buffers if buffers else math.inf)

    def less(self, stored: int, buffers: int = 0) -> "Capacity":
        """The capacity that is left beside `stored` bytes of weights and state, and `buffers`."""
        if self.gpu_memory is None:
            return replace(self, memory=self.memory - stored - buffers)
        return replace(self, memory=self.memory - buffers, gpu_memory=self.gpu_memory - stored)

    def show_memory(self) -> str:
        return f"{'memory' if self.gpu_memory is None else 'GPU memory'} {show_bytes(self.shard_memory)}"


@dataclass(frozen=True)
class Reserve:
    """The optional uses of memory for which a server needs room beside its shard."""

    snapshot: bool = False  # its shard, as it stood when a checkpoint began
    log: bool = False  # each worker's push, until the shard's backup has it
    bases: bool = False  # each worker's base, for rounded replies in local mode


@dataclass(frozen=True)
class Placement:
    """One server's part of the plan."""

    capacity: Capacity
    extents: list[Range]  # of the layout's bytes: one for each section, perhaps empty
    bytes: int  # weights and optimizer state
    buffer_bytes: int
    reason: str

    @property
    def weight_bytes(self) -> int:
        return sum(stop - start for start, stop in self.extents)

    def summary(self) -> ServerPlacement:
        return ServerPlacement(
            name=self.capacity.name,
            bytes=self.bytes,
            weight_bytes=self.weight_bytes,
            buffer_bytes=self.buffer_bytes,
            memory=self.capacity.memory,
            device=self.capacity.device,
            gpu_memory=self.capacity.gpu_memory,
            bandwidth=self.capacity.bandwidth,
            reason=self.reason,
        )


def place(
    layout: Layout,
    servers: Sequence[Capacity],
    workers: int,
    reserve: Reserve | None = None,
    smallest: int = SMALLEST_SHARD,
) -> list[Placement]:
    """Cut every section among `servers` in proportion to their capacity, within their memory."""
    reserve = reserve or Reserve()
    costs = [(_arrays(section), _buffers(section, workers, reserve)) for section in layout.sections]

    def needs(sizes: Sequence[int]) -> tuple[int, int]:
        """The bytes of weights and state, and those of buffers, for so many bytes of each section."""
        pairs = list(zip(sizes, costs, strict=True))
        return sum(size * arrays for size, (arrays, _) in pairs), sum(size * buffers for size, (_, buffers) in pairs)

    stored, buffers = needs([section.size for section in layout.sections])
    proportions, reasons = _proportions(servers, workers)
    limits = [server.times(stored, buffers) for server in servers]
    if not any(server.share for server in servers):
        for index in _not_worth_a_trip(proportions, limits, smallest / max(layout.size, 1)):
            proportions[index], reasons[index] = 0, "unused: the model is too small to be worth a round trip"
    fractions = _fill(proportions, limits)

    room = list(servers)
    extents: list[list[Range]] = [[] for _ in servers]
    for cost, section in zip(costs, layout.sections, strict=True):
        per_block = [each * ALIGNMENT for each in cost]
        most = [int(left.times(*per_block)) for left in room]
        if sum(most) * ALIGNMENT < section.size:
            raise HetepsError(_too_large(layout, servers, stored + buffers, workers))
        start = section.start
        for index, blocks in enumerate(_round(fractions, section.size // ALIGNMENT, most)):
            extents[index].append((start, start + blocks * ALIGNMENT))
            start += blocks * ALIGNMENT
            room[index] = room[index].less(*(blocks * each for each in per_block))

    plan = []
    for index, server in enumerate(servers):
        sizes = [stop - start for start, stop in extents[index]]
        if proportions[index] and fractions[index] >= limits[index]:
            by_shard = server.times(stored) <= limits[index]
            limit = server.show_memory() if by_shard else f"memory {show_bytes(server.memory)}"
            reasons[index] = f"full: limited by {limit}"
        elif not proportions[index] and any(sizes):
            reasons[index] = "holds what the others have no room for"
        if server.device != "cpu" and server.gpu_memory is None:
            reasons[index] += "; `memory` stands in for the GPU's, which is read when the server starts"
        plan.append(Placement(server, extents[index], *needs(sizes), reasons[index]))
    return plan


def _arrays(section: Section) -> int:
    return 1 + len(section.rule.slots)


def _buffers(section: Section, workers: int, reserve: Reserve) -> int:
    """The bytes of buffers for each byte of a section: a gradient and a reply for each worker, and the reserve."""
    return (2 + reserve.log + reserve.bases) * workers * section.rule.pushed + reserve.snapshot * _arrays(section)


def _proportions(servers: Sequence[Capacity], workers: int) -> tuple[list[float], list[str]]:
    """What each server's part is proportional to, and the same in words."""
    if shares := [server.share for server in servers if server.share]:
        proportions = [server.share or min(shares) for server in servers]
        return proportions, [f"share {share:g}" for share in proportions]
    declared = [server.bandwidth for server in servers if server.bandwidth]
    if not declared:
        return [s.shard_memory for s in servers], [s.show_memory() for s in servers]
    cards = [server.bandwidth or min(declared) for server in servers]
    # The job's traffic fills all cards, and a worker's part of it also crosses its own machine's card.
    each_worker = sum(cards) / (workers + sum(server.local_workers for server in servers))
    proportions, reasons = [], []
    for server, card in zip(servers, cards, strict=True):
        proportions.append(max(card - server.local_workers * each_worker, card / 100))
        reasons.append(
            f"bandwidth {show_bandwidth(card)}"
            + " (measured)" * server.measured
            + ("" if server.bandwidth else " (none given: the lowest of the others)")
            + (f", shared with {server.local_workers} worker(s)" if server.local_workers else "")
        )
    return proportions, reasons


def _fill(proportions: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Fractions of the model in these proportions, by water-filling: what passes a limit goes to the others."""
    fractions = [0.0] * len(proportions)
    left, total = 1.0, math.fsum(proportions)
    for index in sorted((i for i, p in enumerate(proportions) if p), key=lambda i: limits[i] / proportions[i]):
        fractions[index] = min(limits[index], left * proportions[index] / max(total, proportions[index]))
        left, total = left - fractions[index], total - proportions[index]
    return fractions


def _not_worth_a_trip(proportions: Sequence[float], limits: Sequence[float], least: float) -> list[int]:
    """The servers to leave unused: the weakest, while their part is below the `least` and the others have room."""
    dropped = []
    total, room = sum(proportions), sum(limits)
    for index in sorted(range(len(proportions)), key=lambda i: (proportions[i], -i))[:-1]:
        if proportions[index] / total >= least or room - limits[index] < 1:
            break
        dropped.append(index)
        total, room = total - proportions[index], room - limits[index]
    return dropped


def _round(fractions: Sequence[float], total: int, most: Sequence[int]) -> list[int]:
    """Whole numbers that add up to `total`, near their fractions of it, each at most its `most`."""
    counts = [min(int(fraction * total), cap) for fraction, cap in zip(fractions, most, strict=True)]

    def claim(index: int) -> tuple[bool, float, int]:
        """Least for the server that is owed most. One that is to stay unused comes last."""
        return fractions[index] <= 0, counts[index] - fractions[index] * total, index

    claims = sorted(claim(index) for index, cap in enumerate(most) if counts[index] < cap)
    for _ in range(total - sum(counts)):
        *_, index = heapq.heappop(claims)
        counts[index] += 1
        if counts[index] < most[index]:
            heapq.heappush(claims, claim(index))
    return counts


def _too_large(layout: Layout, servers: Sequence[Capacity], needed: int, workers: int) -> str:
    there = sum(server.memory for server in servers)
    state = sum(len(section.rule.slots) * section.size for section in layout.sections)
    unusable = ", of which each leaves a remainder too small to use" if needed <= there else ""
    if on_gpus := sum(server.gpu_memory or 0 for server in servers):
        unusable = (
            f" and {show_bytes(on_gpus)} on GPUs. A GPU server keeps weights and state there, and buffers in memory"
        )
    return (
        f"The model does not fit: it needs {show_bytes(needed)} ({needed:,} bytes), and the servers have "
        f"{show_bytes(there)} ({there:,} bytes) of memory{unusable}. "
        f"That is {show_bytes(layout.size)} of weights, "
        f"{show_bytes(state)} of optimizer state and {show_bytes(needed - layout.size - state)} of buffers "
        f"for {workers} worker(s). Add a server, or raise `memory`."
    )
