"""Each worker's share of a job's examples a second, by which the outer rule of local mode weighs its changes."""

import math

from heteps.coordinator.membership.members import Member, Membership
from heteps.protocol.messages.local import Fleet

_REFRESH_SECONDS = 0.1


class Shares:
    """The live workers' shares, from the paces that they report. One that has yet to counts like the slowest."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._fleets: dict[str, Fleet] = {}
        self._found = -math.inf

    def fleet_of(self, worker: Member, now: float) -> Fleet:
        if now - self._found > _REFRESH_SECONDS:
            self._fleets, self._found = self._find(), now
        return self._fleets.get(worker.name, Fleet(1 / (len(self._fleets) + 1), len(self._fleets) + 1))

    def _find(self) -> dict[str, Fleet]:
        paces = {worker.name: worker.statistics.pace for worker in self._membership.workers()}
        known = {name: pace.examples / pace.step_seconds for name, pace in paces.items() if pace}
        speeds = dict.fromkeys(paces, min(known.values(), default=1.0)) | known
        total = sum(speeds.values())
        workers = max(total**2 / sum(speed**2 for speed in speeds.values()), 1.0) if speeds else 1.0
        step_seconds = min((pace.step_seconds for pace in paces.values() if pace), default=0.0)
        return {name: Fleet(speed / total, workers, step_seconds) for name, speed in speeds.items()}
