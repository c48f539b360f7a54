"""Each worker's share of a job's examples a second, by which the outer rule of local mode weighs its changes."""

import math
from collections.abc import Collection

from heteps.coordinator.membership.members import Member, Membership
from heteps.protocol.messages.local import Fleet

_REFRESH_SECONDS = 0.1
_IDLE_SECONDS = 2.0  # for which the others train without a worker before it has no share,
_IDLE_STEPS = 4  # and so many of its steps
_LONGEST_GAP = 0.6  # seconds between two reports of steps that count as training: a little over a heartbeat


def effective_workers(speeds: Collection[float]) -> float:
    """The number of equal workers that a fleet of these speeds is like: one over the sum of its squared shares."""
    return max(sum(speeds) ** 2 / sum(speed**2 for speed in speeds), 1.0) if any(speeds) else 1.0


class Shares:
    """The shares of the workers that train, from the paces that they report. One with none counts like the slowest."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._fleets: dict[str, Fleet] = {}
        self._found = self._moved_at = -math.inf
        self._training = 0.0  # about the seconds for which any worker has trained
        self._stepped: dict[str, tuple[float, float]] = {}  # each worker's steps, and `_training` at the last of them

    def fleet_of(self, worker: Member, now: float) -> Fleet:
        if now - self._found > _REFRESH_SECONDS:
            self._fleets, self._found = self._find(self._active(now)), now
        return self._fleets.get(worker.name, Fleet(1 / (len(self._fleets) + 1), len(self._fleets) + 1))

    def _active(self, now: float) -> list[Member]:
        """The workers that have not stood still for long while others trained. A pause of all changes nothing."""
        workers, before = self._membership.workers(), self._stepped
        steps = {worker.name: worker.statistics.meter.get("pushes", 0) for worker in workers}
        moved = {name for name, count in steps.items() if name not in before or count != before[name][0]}
        if moved:
            self._training, self._moved_at = self._training + min(now - self._moved_at, _LONGEST_GAP), now
        self._stepped = {name: (steps[name], self._training) if name in moved else before[name] for name in steps}

        def is_active(worker: Member) -> bool:
            step = worker.statistics.pace.step_seconds if worker.statistics.pace else 0.0
            return self._training - self._stepped[worker.name][1] <= _IDLE_SECONDS + _IDLE_STEPS * step

        return list(filter(is_active, workers))

    def _find(self, active: list[Member]) -> dict[str, Fleet]:
        paces = {worker.name: worker.statistics.pace for worker in active}
        known = {name: pace.examples / pace.step_seconds for name, pace in paces.items() if pace}
        speeds = dict.fromkeys(paces, min(known.values(), default=1.0)) | known
        total, workers = sum(speeds.values()), effective_workers(speeds.values())
        step_seconds = min((pace.step_seconds for pace in paces.values() if pace), default=0.0)
        return {name: Fleet(speed / total, workers, step_seconds) for name, speed in speeds.items()}
