"""The simulated fleets, and the faults that befall them."""

from typing import Any, NamedTuple

from heteps.testing import Fault

STEP_SECONDS = 0.02  # that the fastest worker takes over a reference batch
JITTER = 0.1
NO_NETWORK: dict[str, Any] = {"delay": 0, "bandwidth": "1000000Gbit", "apply_seconds": 0, "apply_rate": 1e15}
UPSET_AT = 1 / 3  # of a run
ABSENCE = 1100  # updates, about


class Group(NamedTuple):
    """A group of equal simulated workers."""

    workers: int
    batch: float  # in reference batches
    speed: float


class Fleet(NamedTuple):
    """The workers of a job, and what happens to them a third of the way through."""

    title: str
    groups: list[Group]
    absent: int = 0  # workers that then stand still for a while
    joining: int = 0  # workers that then join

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
        return {
            "cluster": {"servers": {"server": {}}, "workers": workers},
            "speed": {name: unit * group.speed for name, group in groups.items()},
            "jitter": JITTER,
            "faults": self._faults(UPSET_AT * steps * STEP_SECONDS / self.limit),
            **NO_NETWORK,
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
