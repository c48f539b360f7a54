"""The simulated fleets, and the faults that befall them."""

from typing import Any, NamedTuple

from heteps.testing import Fault

STEP_SECONDS = 0.02  # that the fastest worker takes over a reference batch
JITTER = 0.1
NO_NETWORK: dict[str, Any] = {"delay": 0, "bandwidth": "1000000Gbit", "apply_seconds": 0, "apply_rate": 1e15}
CARD_BITS = 1e9  # a second, in a fleet whose network takes time
EPOCH_BATCHES = 1000  # in such a fleet
UPSET_AT = 1 / 3  # of a run
ABSENCE = 1100  # updates, about


class Group(NamedTuple):
    """A group of equal simulated workers."""

    workers: int
    batch: float  # in reference batches
    speed: float
    card: float = 1.0  # the speed of their network cards, as a part of the usual one


class Fleet(NamedTuple):
    """The workers of a job, and what happens to them a third of the way through."""

    title: str
    groups: list[Group]
    absent: int = 0  # workers that then stand still for a while
    joining: int = 0  # workers that then join
    # The fastest worker's steps in which the weights cross a card. With any, each worker's host has a server too.
    crossing: float = 0.0

    @property
    def limit(self) -> float:
        """The greatest possible speed-up: the sum of the speeds, over the fastest."""
        return sum(group.workers * group.speed for group in self.groups) / max(group.speed for group in self.groups)

    @property
    def round(self) -> float:
        """One batch of every worker, in reference batches: the batch of sync mode."""
        return sum(group.workers * group.batch for group in self.groups)

    def balanced(self) -> "Fleet":
        """The fleet with its round split by speed, which suits sync mode best."""
        unit = self.round / sum(group.workers * group.speed for group in self.groups)
        return self._replace(groups=[group._replace(batch=unit * group.speed) for group in self.groups])

    def cluster(self, reference: int, steps: int) -> dict[str, Any]:
        """The arguments of its `SimulatedCluster`, for a run of so many reference batches."""
        groups = {f"g{number}": group for number, group in enumerate(self.groups)}
        unit = reference / STEP_SECONDS / max(group.speed for group in self.groups)
        workers = {
            name: {"replicas": group.workers, "batch_size": round(group.batch * reference)}
            for name, group in groups.items()
        }
        servers: dict[str, Any] = {"server": {}}
        network = NO_NETWORK
        if self.crossing:
            servers = {f"s{name}": {"replicas": group.workers} for name, group in groups.items()}
            cards = {name: f"{CARD_BITS * group.card / 1e6}Mbit" for name, group in groups.items()}
            network = {"bandwidth": cards | {f"s{name}": card for name, card in cards.items()}}
        return {
            "cluster": {"servers": servers, "workers": workers},
            "speed": {name: unit * group.speed for name, group in groups.items()},
            "jitter": JITTER,
            "faults": self._faults(UPSET_AT * steps * STEP_SECONDS / self.limit),
            **network,
        }

    def _faults(self, at: float) -> list[Fault]:
        present, seconds = self.groups[0].workers, ABSENCE * STEP_SECONDS / (self.limit - self.absent)
        pauses = [Fault("pause", f"g0-{1 + index}", at=at, seconds=seconds) for index in range(self.absent)]
        return pauses + [Fault("join", f"g0-{present + index}", at=at) for index in range(self.joining)]


FLEETS = {
    "one": Fleet("One machine", [Group(1, 1, 1)]),
    "lab": Fleet("10:9:5", [Group(1, 1.25, 10), Group(1, 1.125, 9), Group(1, 0.625, 5)]),
    "mixed8": Fleet("mixed8", [Group(2, 4, 16), Group(2, 1, 4), Group(4, 0.5, 1)]),
    **{f"equal{count}": Fleet(f"{count} equal", [Group(count, 1, 1)]) for count in (8, 16, 32, 64)},
    "return": Fleet("4 of 16 return after 1,100 updates", [Group(16, 1, 1)], absent=4),
    "double": Fleet("16 more join 16", [Group(16, 1, 1)], joining=16),
    "grow": Fleet("15 join 1", [Group(1, 1, 1)], joining=15),
}
_LAB = [Group(1, 1, 10), Group(1, 1, 9), Group(1, 1, 5)]
NETWORKED = {
    "lab_10": Fleet("10:9:5", _LAB, crossing=10),
    "equal8_10": Fleet("8 equal", [Group(8, 1, 1)], crossing=10),
    "giant_10": Fleet("20:1:1:1", [Group(1, 1, 20), Group(3, 1, 1)], crossing=10),
    "thin_10": Fleet(
        "10:9:5, the second behind a slow link", [_LAB[0], _LAB[1]._replace(card=0.1), _LAB[2]], crossing=10
    ),
    "lab_50": Fleet("10:9:5, crossing 50", _LAB, crossing=50),
    "equal2_10": Fleet("2 equal", [Group(2, 1, 1)], crossing=10),
    "equal16_10": Fleet("16 equal", [Group(16, 1, 1)], crossing=10),
    "mixed8_10": FLEETS["mixed8"]._replace(title="mixed8, with its batch sizes", crossing=10),
}
FLEETS |= NETWORKED
