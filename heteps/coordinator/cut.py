"""One instant of the whole model: pushes are held, at a point where every shard has applied the same ones."""

from collections.abc import Collection, Sequence

from heteps.coordinator.job import Job
from heteps.coordinator.orders import Task
from heteps.coordinator.shards import to_owners
from heteps.message import Header

_PAUSE_SECONDS = 0.01
_FIRST_SECONDS = 1.0
_MOST_DOUBLINGS = 6


class Cutter:
    """Each failure in a row doubles both the rest that follows it and the patience of the next try."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.failures, self._not_before = 0, 0.0

    @property
    def resting(self) -> bool:
        return self._job.now < self._not_before

    def cut(self) -> Task[Header | None]:
        state = yield from _cut(self._job, self._seconds)
        if state is None:
            self.back_off()
        return state

    def back_off(self) -> None:
        self._not_before = self._job.now + self._seconds
        self.failures += 1

    def reset(self) -> None:
        self.failures, self._not_before = 0, 0.0

    @property
    def _seconds(self) -> float:
        return _FIRST_SECONDS * (1 << min(self.failures, _MOST_DOUBLINGS))


def _cut(job: Job, seconds: float) -> Task[Header | None]:
    """Returns the state that all shards share, and leaves them held. Or gives up after so long, and lets them go.

    A worker has one push in flight. If any shard has taken it, the others are allowed to as well.
    """
    deadline = job.now + seconds
    allow: Header = {}
    while True:
        shards = yield from to_owners(job, {"op": "hold", "allow": allow})
        if _agree(shards, workers := {worker.token for worker in job.membership.workers()}):
            state: Header = shards[0]["state"]
            for shard in shards:  # a lost worker may return and resend its last push, which no byte may take twice
                for key, last in shard["state"]["sequences"].items():
                    state["sequences"][key] = max(last, state["sequences"].get(key, last))
            return state
        ledger = job.open_pass
        if job.now > deadline or not workers or (ledger and ledger.orphans):  # a new lease must make them agree
            yield from to_owners(job, {"op": "release"})
            return None
        before, allow = allow, {}
        for shard in shards:
            allow |= {key: max(mark, allow.get(key, mark)) for key, mark in shard["marks"].items()}
        if allow == before:
            yield _PAUSE_SECONDS


def _agree(shards: Sequence[Header], workers: Collection[str | None]) -> bool:
    """A lost worker's last push outside a pass has no lease, so nobody would ever complete it."""

    def view(state: Header) -> object:
        sets = [(applied["number"], applied["positions"]) for applied in state["applied"]]
        return sets, {token: last for token, last in state["sequences"].items() if token in workers}

    first = view(shards[0]["state"])
    return all(not shard["in_round"] and view(shard["state"]) == first for shard in shards)
