"""The batches of one epoch of a custom loop, handed out one at a time."""

from collections.abc import Sequence


class Stream:
    """Each worker that is there at the start has one batch reserved, so that all of them reach their first step."""

    def __init__(self, workers: Sequence[int]) -> None:
        self._drawn = {worker: (0, index) for index, worker in enumerate(workers)}
        self._next = len(workers)

    def draw(self, worker: int, sequence: int) -> int:
        """The number of a batch. Asking again with the same `sequence` gives the same one."""
        if worker not in self._drawn or sequence > self._drawn[worker][0]:
            self._drawn[worker] = sequence, self._next
            self._next += 1
        return self._drawn[worker][1]
