"""How fast each member really is, whatever the cluster file tells the job."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from heteps import units
from heteps.cluster import Cluster
from heteps.errors import HetepsError
from heteps.testing.checks import members_named, number
from heteps.testing.loop import Loop
from heteps.testing.machines import Machine

STEP_SECONDS = 0.01  # of a worker whose speed is not given, at the batch that the cluster file gives it
BANDWIDTH = 10e9
DELAY = 100e-6
APPLY_SECONDS = 100e-6
APPLY_RATE = 2e9  # bytes of gradient a second


@dataclass(frozen=True)
class Hardware:
    """By member. One that is not named has the default."""

    speed: Mapping[str, float] = field(default_factory=dict)  # examples a second
    overhead: Mapping[str, float] = field(default_factory=dict)  # seconds of each step, whatever its batch
    jitter: Mapping[str, float] = field(default_factory=dict)
    bandwidth: Mapping[str, float] = field(default_factory=dict)  # bits a second
    delay: Mapping[str, float] = field(default_factory=dict)
    apply_seconds: Mapping[str, float] = field(default_factory=dict)
    apply_rate: Mapping[str, float] = field(default_factory=dict)
    inflation: Mapping[str, float] = field(default_factory=dict)

    def machine(self, loop: Loop, name: str) -> Machine:
        return Machine(
            loop,
            self.bandwidth.get(name, BANDWIDTH),
            self.delay.get(name, DELAY),
            self.apply_seconds.get(name, APPLY_SECONDS),
            1 / self.apply_rate.get(name, APPLY_RATE),
            self.inflation.get(name, 1.0),
        )


def described(cluster: Cluster, servers: Collection[str], workers: Collection[str], **given: object) -> Hardware:
    """Each setting is None, one value for all, or a dict by group or member."""
    everyone = dict.fromkeys([*servers, *workers])
    kinds: dict[str, tuple[Collection[str], Callable[[str, object], float]]] = {
        "speed": (workers, _positive),
        "overhead": (workers, number),
        "jitter": (workers, lambda what, value: number(what, value, most=3)),
        "bandwidth": (everyone, _bandwidth),
        "delay": (everyone, number),
        "apply_seconds": (servers, number),
        "apply_rate": (servers, _positive),
    }
    values: dict[str, Any] = {key: _by_member(key, value, cluster, *kinds[key]) for key, value in given.items()}
    declared = {
        name: group.bandwidth
        for key, group in cluster.servers.items()
        for name in servers
        if group.bandwidth and name.rpartition("-")[0] == key
    }
    # One value for all is for the cards that the cluster file does not describe.
    own = values.get("bandwidth", {})
    values["bandwidth"] = declared | own if isinstance(given.get("bandwidth"), Mapping) else own | declared
    return Hardware(**values)


def _by_member(
    what: str, given: object, cluster: Cluster, members: Collection[str], check: Callable[[str, object], float]
) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(members, check(what, given))
    values: dict[str, float] = {}
    for name in sorted(given, key=lambda name: name in members):  # a member's own value outweighs its group's
        values |= dict.fromkeys(members_named(what, name, cluster, members), check(f"{what} of {name}", given[name]))
    return values


def _positive(what: str, value: object) -> float:
    return number(what, value, positive=True)


def _bandwidth(what: str, value: object) -> float:
    try:
        return math.inf if value == math.inf else units.parse_bandwidth(value)
    except ValueError as error:
        raise HetepsError(f"{what}: {error}") from None
