"""What the workers of a run are to train, and what the first of them has measured."""

from msgspec import Struct


class Engine(Struct, frozen=True, kw_only=True, tag_field="engine"):
    """A peer's settings. Tuples have a value for each worker."""

    rate: float  # of Adam, at the peak of the schedule
    batches: tuple[int, ...]

    @property
    def shared_steps(self) -> int:
        """The steps on averaged gradients that come before the rounds."""
        return 0

    @property
    def round_steps(self) -> tuple[int, ...]:
        """The steps of a round, in which all weights or gradients are exchanged once."""
        return (1,) * len(self.batches)

    @property
    def round_examples(self) -> int:
        return sum(batch * steps for batch, steps in zip(self.batches, self.round_steps, strict=True))

    def rounds(self, examples: float) -> int:
        """The rounds of a run over about so many examples."""
        return max(round((examples - self.shared_steps * sum(self.batches)) / self.round_examples), 1)


class Ddp(Engine, frozen=True):
    """DistributedDataParallel. With several buckets, the all-reduce overlaps the backward pass."""

    buckets: int


class PowerSgd(Engine, frozen=True):
    """DistributedDataParallel with the PowerSGD hook."""

    rank: int
    bits: int


class PostLocal(Engine, frozen=True):
    """Post-local SGD: DDP for `start` steps, and then an average of the weights after each period."""

    periods: tuple[int, ...]
    start: int

    @property
    def shared_steps(self) -> int:
        return self.start

    @property
    def round_steps(self) -> tuple[int, ...]:
        return self.periods


class DiLoCo(Engine, frozen=True):
    """The streaming DiLoCo of torchft, whose outer optimizer is SGD with Nesterov momentum."""

    periods: tuple[int, ...]
    fragments: int
    delays: tuple[int, ...]  # the steps that overlap a fragment's all-reduce
    alpha: float  # the part of its own weights that a worker keeps
    outer_rate: float
    outer_momentum: float

    @property
    def round_steps(self) -> tuple[int, ...]:
        return self.periods


AnyEngine = Ddp | PowerSgd | PostLocal | DiLoCo


class PeerTraining(Struct, frozen=True):
    """One run of a peer."""

    workload: str
    engine: AnyEngine
    rounds: int
    seed: int
    step_seconds: tuple[float, ...] = ()  # of a reference batch on each worker. Without them the steps are not paced


class ScriptTraining(Struct, frozen=True):
    """One run of one machine's script, alone or as a worker of heteps."""

    workload: str
    epochs: int
    seed: int
    heteps: bool = False
    step_seconds: float = 0.0  # of a reference batch. With 0 the steps are not paced
    rate_factor: float = 1.0


class Outcome(Struct, frozen=True):
    """What a run has measured."""

    loss: float | None  # on held-out data. None if it is not finite
    seconds: list[float]  # of each round of a peer, the first with the shared steps, or of each epoch of the script
    mode: str = ""  # of heteps
    set_up_seconds: float = 0.0  # that the script waits for its first batch, which is not in `seconds`
