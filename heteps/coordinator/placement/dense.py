"""The placement of dense variables: which server holds which bytes of the layout, and why."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from heteps.config.settings import DEFAULT_BUFFERS
from heteps.config.units import show_bandwidth, show_bytes
from heteps.coordinator.placement import fragments
from heteps.coordinator.placement.reserve import Part, Reserve
from heteps.errors import HetepsError
from heteps.protocol.memory import ALIGNMENT
from heteps.protocol.messages.base import Range
from heteps.protocol.status import ServerPlacement

SMALLEST_SHARD = 16 * 1024  # bytes of weights that are worth a round trip
FIRST_GPU = "cuda:0"
_WHOLE = 1 << 32  # the model, in the steps in which a server's limit is searched for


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
    blocks: int = DEFAULT_BUFFERS  # of its pool

    @property
    def shard_memory(self) -> int:
        return self.memory if self.gpu_memory is None else self.gpu_memory

    def holds(self, stored: int, buffers: int = 0) -> bool:
        """Whether the server has room for `stored` bytes of weights and state, and for `buffers`."""
        return _fits(self.memory, self.gpu_memory, stored, buffers)

    def less(self, stored: int, buffers: int = 0) -> "Capacity":
        """The capacity that is left beside `stored` bytes of weights and state, and `buffers`."""
        if self.gpu_memory is None:
            return replace(self, memory=self.memory - stored - buffers)
        return replace(self, memory=self.memory - buffers, gpu_memory=self.gpu_memory - stored)

    def show_memory(self) -> str:
        return f"{'memory' if self.gpu_memory is None else 'GPU memory'} {show_bytes(self.shard_memory)}"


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


class _Room(NamedTuple):
    """All that limits a server's part. Servers that are equal in it are searched once."""

    memory: int
    gpu_memory: int | None
    blocks: int


def place(reserve: Reserve, servers: Sequence[Capacity]) -> list[Placement]:
    """Cut every section of the model among `servers` in proportion to their capacity, within their memory."""
    layout, whole = reserve.layout, Part.of(reserve.layout)
    rooms = [_Room(s.memory, s.gpu_memory, s.blocks) for s in servers]

    def fits(room: _Room, part: Part) -> bool:
        return _fits(room.memory, room.gpu_memory, part.stored, reserve.for_primary(part, room.blocks))

    @cache
    def most_steps(room: _Room) -> int:
        return _most(lambda steps: fits(room, whole.fraction(steps, _WHOLE)), 2 * _WHOLE)

    @cache
    def most_blocks(room: _Room, held: Part, byte: Part, count: int) -> int:
        return _most(lambda blocks: fits(room, held.plus(byte, blocks * ALIGNMENT)), count)

    steps = [most_steps(room) for room in rooms]
    if sum(steps) + len(steps) <= _WHOLE:
        raise HetepsError(_too_large(reserve, servers, steps))
    proportions, reasons = _proportions(servers, reserve.workers)
    limits = [each / _WHOLE for each in steps]
    if not any(server.share for server in servers):
        # In local mode no step waits for a round trip.
        smallest = fragments.SMALLEST_BYTES if reserve.mode == "local" else SMALLEST_SHARD
        for index in _not_worth_a_trip(proportions, limits, smallest / max(layout.size, 1)):
            proportions[index], reasons[index] = 0, "unused: the model is too small to be worth a round trip"
    fractions = _fill(proportions, limits)

    parts = [Part()] * len(servers)
    extents: list[list[Range]] = [[] for _ in servers]
    for section in layout.sections:
        byte, count, start = Part.byte_of(section), section.size // ALIGNMENT, section.start
        most = [most_blocks(room, held, byte, count) for room, held in zip(rooms, parts, strict=True)]
        if sum(most) < count:
            raise HetepsError(_too_large(reserve, servers, steps))
        for index, blocks in enumerate(_round(fractions, count, most)):
            extents[index].append((start, start + blocks * ALIGNMENT))
            start += blocks * ALIGNMENT
            parts[index] = parts[index].plus(byte, blocks * ALIGNMENT)

    plan = []
    for index, (server, part) in enumerate(zip(servers, parts, strict=True)):
        if proportions[index] and fractions[index] >= limits[index]:
            by_buffers = server.holds(whole.fraction(steps[index] + 1, _WHOLE).stored)
            limit = f"memory {show_bytes(server.memory)}" if by_buffers else server.show_memory()
            reasons[index] = f"full: limited by {limit}"
        elif not proportions[index] and part.stored:
            reasons[index] = "holds what the others have no room for"
        if server.device != "cpu" and server.gpu_memory is None:
            reasons[index] += "; `memory` stands in for the GPU's, which is read when the server starts"
        buffers = reserve.for_primary(part, server.blocks)
        plan.append(Placement(server, extents[index], part.stored, buffers, reasons[index]))
    return plan


def _fits(memory: int, gpu_memory: int | None, stored: int, buffers: int) -> bool:
    return stored + buffers <= memory if gpu_memory is None else stored <= gpu_memory and buffers <= memory


def _most(fits: Callable[[int], bool], high: int) -> int:
    """The greatest count up to `high` that fits, by bisection. It is 0 if none does."""
    low = high if fits(high) else 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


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


def _too_large(reserve: Reserve, servers: Sequence[Capacity], steps: Sequence[int]) -> str:
    """The buffers depend on the cut. These are for parts in proportion to the `steps` that each server has room for."""
    layout, whole, steps = reserve.layout, Part.of(reserve.layout), steps if any(steps) else [1] * len(steps)
    total, workers, snapshots = sum(steps), reserve.workers, " and a checkpoint" * reserve.checkpoints
    parts = (whole.fraction(each, total) for each in steps)
    needed = whole.stored + sum(reserve.for_primary(part, s.blocks) for part, s in zip(parts, servers, strict=True))
    there = sum(server.memory for server in servers)
    unusable = ", of which each leaves a remainder too small to use" if needed <= there else ""
    if on_gpus := sum(server.gpu_memory or 0 for server in servers):
        unusable = (
            f" and {show_bytes(on_gpus)} on GPUs. A GPU server keeps weights and state there, and buffers in memory"
        )
    return (
        f"The model does not fit: it needs {show_bytes(needed)} ({needed:,} bytes), and the servers have "
        f"{show_bytes(there)} ({there:,} bytes) of memory{unusable}. "
        f"That is {show_bytes(layout.size)} of weights, {show_bytes(whole.stored - layout.size)} of optimizer state "
        f"and {show_bytes(needed - whole.stored)} of buffers for {workers} worker(s){snapshots}. "
        "Add a server, or raise `memory`."
    )
