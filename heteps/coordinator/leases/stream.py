"""The batches of one epoch of a custom loop, handed out one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from heteps.protocol.messages.leases import Drawn


@dataclass
class BatchStream:
    """A counter of the batches that workers have drawn from one iteration over a distributed dataset."""

    next: int
    drawn: dict[str, tuple[int, int]]  # by worker: the number of its last request, and the batch that it got

    @classmethod
    def among(cls, workers: Sequence[str]) -> "BatchStream":
        """Each worker that is there at the start has one batch reserved, so that all reach their first step."""
        return cls(len(workers), {worker: (0, index) for index, worker in enumerate(workers)})

    def draw(self, worker: str, sequence: int) -> Drawn:
        """The next batch for a worker. Asking again with the same `sequence` gives the same batch.

        A worker that joins late must reach its first step too, since that declares the model. It gets batch 0 `again`.
        """
        if worker not in self.drawn and not sequence:
            return Drawn(0, again=True)
        if worker not in self.drawn or sequence > self.drawn[worker][0]:
            self.drawn[worker] = sequence, self.next
            self.next += 1
        return Drawn(self.drawn[worker][1], again=False)
