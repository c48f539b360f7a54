"""One pass over the data: who holds which examples, and whether every shard has them all."""

from collections import deque
from collections.abc import Sequence

from heteps.message import Header
from heteps.ranges import Range, RangeSet, gaps


class Ledger:
    """Leases ranges of positions in the pass's permutation.

    The ledger never takes a worker's word that a lease was pushed. When nothing is left to lease, the shards
    say what they hold, and `settle` leases again whatever any of them lacks.
    """

    def __init__(self, number: int, call: int, terms: Header, seed: int, now: float) -> None:
        self.number = number
        self.call = call
        self.terms = terms
        self.seed = seed
        self.started = now
        self.ended: float | None = None
        self.result: Header | None = None
        self.logs: Header = {}
        self.stopped = False
        self.holders: dict[int, Range] = {}  # by incarnation
        self._pool = deque([(0, terms["examples"])] if terms["examples"] else [])
        self._sequences: dict[int, int] = {}

    @property
    def drained(self) -> bool:
        return not self._pool and not self.holders

    def lease(self, holder: int, sequence: int, batch: int, wanted: int, fleet: int) -> Range | None:
        """At most `wanted` batches, and fewer near the end. `fleet` is the sum of all workers' batch sizes.

        Asking with the next `sequence` ends the lease before. Asking again with the same one repeats it.
        """
        if sequence > self._sequences.get(holder, -1):
            self._sequences[holder] = sequence
            self.release(holder)
        if sequence == self._sequences[holder] and holder not in self.holders and self._pool:
            rounds_left = sum(stop - start for start, stop in self._pool) // fleet
            start, stop = self._pool.popleft()
            cut = min(stop, start + batch * max(1, min(wanted, rounds_left // 2)))
            if cut < stop:
                self._pool.appendleft((cut, stop))
            self.holders[holder] = (start, cut)
        return self.holders.get(holder)

    def release(self, holder: int) -> None:
        self.holders.pop(holder, None)

    def stop(self) -> None:
        """End the pass early. What has reached one shard must still reach the others."""
        if not self.stopped:
            self.stopped = True
            self._pool.clear()

    def abandon(self) -> None:
        """No worker is left to take a lease."""
        self.stopped = True
        self._pool.clear()

    def settle(self, shards: Sequence[Header], now: float, *, takers: bool) -> None:
        sets = [RangeSet(applied) for shard in shards for applied in shard["applied"]]
        anywhere = [piece for held in sets for piece in held.ranges()]
        lacking = gaps(sets, RangeSet(anywhere if self.stopped else [(0, self.terms["examples"])]))
        if lacking and takers:
            self._pool.extend(lacking)
            return
        self.ended = now
        self.result = {
            "examples": min(map(len, sets)),
            "examples_by_shard": [len(held) for held in sets],
            "metrics": next((shard["metrics"] for shard in shards if shard["metrics"]), None),
            "stopped": self.stopped,
        }
