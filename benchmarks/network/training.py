"""What a worker's script is to train, and what it has measured."""

from msgspec import Struct

BATCH = 32  # of an MLP on made-up data


class Training(Struct, frozen=True):
    """The settings of one run of the script."""

    model: tuple[int, ...] | str  # the widths of an MLP on made-up data, or the title of a convergence workload
    epochs: int
    batches: int  # of an epoch
    step_seconds: float = 0.0  # of a reference batch. With 0 the steps are not paced
    mode: str | None = None  # None for a strategy with no setting, and "plain" for Keras alone
    seed: int = 0
    images: str | None = None  # the folder of Fashion-MNIST
    weights_file: str | None = None  # to save the last weights in
    returns_memory: bool = False  # whether malloc gives large blocks back at once, which costs time


class Outcome(Struct):
    """What one run of the script has measured."""

    epoch_seconds: list[float]  # from the beginning of each epoch to that of the next
    batch: int
    weight_bytes: int
    peak_bytes: int  # of resident memory
    loss: float | None  # on held-out data, of a convergence workload

    @property
    def seconds_an_epoch(self) -> float:
        """The mean of all but the first, in which steps are compiled."""
        return sum(self.epoch_seconds[1:]) / len(self.epoch_seconds[1:])

    @property
    def best_epoch_seconds(self) -> float:
        """For a peer, so that a disturbance of the machine cannot flatter heteps."""
        return min(self.epoch_seconds[1:])
