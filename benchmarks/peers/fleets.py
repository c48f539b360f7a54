"""The fleets of the peers benchmark: three hosts, with their speeds and links."""

from typing import NamedTuple

from benchmarks.peers.workloads import WORKLOADS

STEP_SECONDS = 0.02  # of a reference batch on the fastest worker


class Fleet(NamedTuple):
    """Workers at these fractions of the fastest one's speed, on links that the weights cross in so many steps."""

    title: str
    speeds: tuple[float, ...]
    crossing: float
    seeds: int
    search_step_seconds: float  # links keep their crossing. With long steps, other work on the machine hardly shows
    fastest_step_seconds: float = STEP_SECONDS

    @property
    def limit(self) -> float:
        """Of the speed-up."""
        return sum(self.speeds)

    @property
    def step_seconds(self) -> tuple[float, ...]:
        return tuple(self.fastest_step_seconds / speed for speed in self.speeds)

    def for_search(self) -> "Fleet":
        return self._replace(fastest_step_seconds=self.search_step_seconds)

    def rates(self, workload: str) -> list[float]:
        """The bits a second of each host's link."""
        return [8 * WORKLOADS[workload].weight_bytes / (self.crossing * self.fastest_step_seconds)] * len(self.speeds)


FLEETS = {
    "slow": Fleet("at 10:9:5 and a crossing of 10 steps", (1.0, 0.9, 0.5), 10, seeds=3, search_step_seconds=0.045),
    "fast": Fleet(
        "on 3 equal workers at a crossing of 0.1 steps", (1.0, 1.0, 1.0), 0.1, seeds=1, search_step_seconds=0.02
    ),
}
