"""The simulated machines: how fast each really is, whatever the cluster file says, and its card and processor."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple

from heteps.config import units
from heteps.config.arguments import number
from heteps.config.cluster import Cluster
from heteps.errors import HetepsError
from heteps.optimizers.batches import batch_sizes
from heteps.testing.groups import Groups, by_group, group_of, members_named
from heteps.testing.loop import EventLoop

Check = Callable[[str, object], float]

OTHERS = "*"
STEP_SECONDS = 0.01  # of a worker whose speed is not given, at the batch that the cluster file gives it
DELAY = 100e-6
APPLY_SECONDS = 100e-6
APPLY_RATE = 2e9  # bytes of gradient a second
_PACKET_BYTES = 1500  # a message this small slips between the others


class Hardware(NamedTuple):
    """How fast one member is. `SimulatedCluster` describes the settings."""

    speed: float = 0.0  # examples a second, or 0 where it is not given
    overhead: float = 0.0  # seconds of each step, whatever its batch
    jitter: float = 0.0
    bandwidth: float = 10e9  # bits a second
    delay: float = DELAY
    apply_seconds: float = APPLY_SECONDS
    apply_rate: float = APPLY_RATE
    inflation: float = 1.0  # the bytes that each byte of a buffer that it serves stands for
    host: str = ""  # members that name the same one share a network card, and need none between them

    def step_seconds(self, examples: float, noise: random.Random | None = None) -> float:
        """The time of one step: the mean, or with `noise` a sample. Its jitter is log-normal."""
        seconds = self.overhead + examples / self.speed
        if noise and self.jitter:
            seconds *= math.exp(noise.gauss(-self.jitter * self.jitter / 2, self.jitter))
        return seconds


def usual_speeds(cluster: Cluster, reference: int, step_seconds: float = STEP_SECONDS) -> dict[str, float]:
    """By group, the speeds that make the cluster file true: every worker takes equally long over its batch."""
    sizes = batch_sizes(cluster.worker_members, reference)
    return {group: sizes.get(f"{group}-0", reference) / step_seconds for group in cluster.workers}


def described(
    cluster: Cluster, servers: Collection[str], workers: Collection[str], given: Mapping[str, object]
) -> dict[str, Hardware]:
    """Each member's hardware. A setting is None, one value for all, or a dict by group, member and OTHERS.

    A member's own value outweighs its group's, which outweighs the cluster file's, which outweighs that of OTHERS.
    """
    of_servers, of_workers = by_group(cluster.servers, servers), by_group(cluster.workers, workers)
    kinds: dict[str, tuple[Groups, Check]] = {
        "speed": (of_workers, partial(number, positive=True)),
        "overhead": (of_workers, number),
        "jitter": (of_workers, partial(number, most=3)),
        "bandwidth": (of_servers | of_workers, _bandwidth),
        "delay": (of_servers | of_workers, number),
        "apply_seconds": (of_servers, number),
        "apply_rate": (of_servers, partial(number, positive=True)),
    }
    cards = {name: rate for name in servers if (rate := cluster.servers[group_of(name)].bandwidth)}
    found: dict[str, dict[str, Any]] = {name: {} for name in (*servers, *workers)}
    for what, (groups, check) in kinds.items():
        if (setting := given.get(what)) is None:
            setting = {}
        named = dict(setting) if isinstance(setting, Mapping) else {OTHERS: setting}
        values: dict[str, float] = {}
        if OTHERS in named:
            values = dict.fromkeys(chain.from_iterable(groups.values()), check(what, named.pop(OTHERS)))
        if what == "bandwidth":
            values |= cards
        for name in sorted(named, key=lambda name: name not in groups):
            values |= dict.fromkeys(members_named(what, name, groups), check(f"{what} of {name}", named[name]))
        for name, value in values.items():
            found[name][what] = value
    return {name: Hardware(**settings) for name, settings in found.items()}


def _bandwidth(what: str, value: object) -> float:
    try:
        return units.parse_bandwidth(value)
    except ValueError as error:
        raise HetepsError(f"{what}: {error}") from None


class Card:
    """One direction of a network card. The transfers on it share its rate equally.

    All of them advance together, so one number says how far: a transfer costs the logarithm of their count.
    """

    def __init__(self, loop: EventLoop, bits_per_second: float) -> None:
        self._loop = loop
        self._rate = bits_per_second / 8
        self._served = 0.0  # bytes that a transfer would have moved, had it always been here
        self._since = 0.0
        self._busy = 0.0
        self._transfers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()
        self._alarm = math.inf

    @property
    def busy(self) -> float:
        """Seconds, so far."""
        return self._busy + (self._loop.now - self._since if self._transfers else 0.0)

    def carry(self, size: float, done: Callable[[], None]) -> None:
        if size <= _PACKET_BYTES:
            done()
            return
        self._advance()
        heapq.heappush(self._transfers, (self._served + size, next(self._numbers), done))
        self._set_alarm()

    def _advance(self) -> None:
        now = self._loop.now
        if self._transfers:
            self._served += (now - self._since) * self._rate / len(self._transfers)
            self._busy += now - self._since
        self._since = now

    def _next_end(self) -> float:
        return self._since + max(self._transfers[0][0] - self._served, 0.0) * len(self._transfers) / self._rate

    def _set_alarm(self) -> None:
        """A new transfer mostly puts the next end off. The alarm then rings early, and is set again."""
        if self._transfers and (end := self._next_end()) < self._alarm:
            self._alarm = end
            self._loop.at(end, self._ring, end)

    def _ring(self, alarm: float) -> None:
        if alarm != self._alarm:
            return
        ended = []
        while self._transfers and self._next_end() <= alarm:
            self._advance()
            ended.append(heapq.heappop(self._transfers)[2])
        self._alarm = math.inf
        self._set_alarm()
        for done in ended:
            done()


class Machine:
    """A member's processor and network card, which outlive its processes."""

    def __init__(self, loop: EventLoop, hardware: Hardware) -> None:
        self._loop, self.hardware = loop, hardware
        self.outgoing, self.incoming = Card(loop, hardware.bandwidth), Card(loop, hardware.bandwidth)
        self._free = 0.0  # when the processor will be
        self._worked = 0.0

    def work(self, seconds: float) -> float:
        """Take the processor for so long, after those who took it before. Returns the time until that is over."""
        self._free = max(self._free, self._loop.now) + seconds
        self._worked += seconds
        return self._free - self._loop.now

    def serve(self, size: float) -> float:
        hardware = self.hardware
        return self.work(hardware.apply_seconds + size * hardware.inflation * (1 / hardware.apply_rate))

    def compute(self, examples: int, noise: random.Random) -> float:
        """Work on one step."""
        return self.work(self.hardware.step_seconds(examples, noise))

    def busy(self) -> dict[str, float]:
        """Seconds so far, by part."""
        worked = self._worked - max(self._free - self._loop.now, 0.0)
        return {"processor": worked, "incoming": self.incoming.busy, "outgoing": self.outgoing.busy}


def machines(loop: EventLoop, hardware: Mapping[str, Hardware]) -> dict[str, Machine]:
    """Each member's machine. Those on one host have the card of the first."""
    found, hosts = {name: Machine(loop, own) for name, own in hardware.items()}, dict[str, Machine]()
    for name, machine in found.items():
        first = hosts.setdefault(machine.hardware.host or name, machine)
        machine.outgoing, machine.incoming = first.outgoing, first.incoming
    return found
