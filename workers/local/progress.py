"""The job's clock as a worker in local mode knows it, which learning-rate schedules follow."""


class Progress:
    """An estimate of the examples that the whole job has trained: in the epoch, or for steps with no lease in all.

    A reply says what one shard had when the worker read that fragment. The others are taken to have trained in
    proportion to the worker since then. For a lone worker that is exact.
    """

    def __init__(self, position: int = 0) -> None:
        self.share = 1.0  # the worker's
        self._estimate = self._shown = float(position)
        self._own = 0
        self._own_at_read: dict[int, int] = {}  # by shard

    @property
    def position(self) -> int:
        """It never falls, unless the job itself has gone back."""
        self._shown = max(self._shown, self._estimate)
        return int(self._shown)

    def add(self, examples: int) -> None:
        """Take a step of this worker's."""
        self._own += examples
        self._estimate += examples / max(self.share, 1e-3)

    def raise_to(self, position: int) -> None:
        self._estimate = max(self._estimate, position)

    def note_read(self, shard: int) -> None:
        self._own_at_read[shard] = self._own

    def hear(self, shard: int, position: int) -> None:
        if shard in self._own_at_read:
            self._estimate = position + (self._own - self._own_at_read[shard]) / max(self.share, 1e-3)

    def restart(self) -> None:
        """Believe the next reply, even if it says less."""
        self._shown = 0.0
