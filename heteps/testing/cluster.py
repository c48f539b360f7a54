"""`SimulatedCluster`: what a user says of a job, checked and handed to a run."""

import os
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from heteps import optimizers
from heteps.config import cluster as cluster_file
from heteps.config import settings
from heteps.config.arguments import number, whole
from heteps.config.cluster import Cluster
from heteps.config.deadlines import DEFAULT_SILENCE, Deadlines
from heteps.config.job import JobConfig
from heteps.errors import HetepsError
from heteps.testing.faults import Fault, Schedule
from heteps.testing.hardware import described
from heteps.testing.job import Result, SimulatedJob
from heteps.testing.models import FunctionModel, Gradient, SimulatedModel
from heteps.testing.script import Observer, TrainingSpec
from heteps.workers.modes import checked_mode

Each = float | Mapping[str, float] | None  # one value for all, or a dict by group or member


class SimulatedCluster:
    """A cluster in virtual time. Each `train` or `fit` is a new job on it, and one `seed` gives one result.

    `cluster` is a cluster file's path, or its content as a dict. Else there are so many equal `servers` and
    `workers`. `copies`, `checkpoint_every`, `silence` and `timeout` are the flags of `heteps run`; checkpoints stay
    in memory. That is what the job is told. What the machines really do is one value for all, or a dict by group
    or member, with "*" for the rest:

    speed          Examples a second of a worker. By default each takes 10 ms over the batch that the file gives it.
    overhead       Seconds of a worker's every step, whatever its batch.
    jitter         The standard deviation of the logarithm of a step's time.
    bandwidth      Of a network card in each direction, such as "25Gbit". By default the file's, else 10Gbit.
    delay          Seconds that a message travels one way. A link has the mean of its two ends.
    apply_seconds  Of a server's every push, whatever its size.
    apply_rate     Bytes of gradient that a server applies in a second.
    """

    def __init__(
        self,
        cluster: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        servers: int | None = None,
        workers: int | None = None,
        seed: int = 0,
        faults: Iterable[Fault] = (),
        copies: int = 1,
        checkpoint_every: float | None = None,
        silence: float = DEFAULT_SILENCE,
        timeout: float = settings.DEFAULT_TIMEOUT,
        speed: Each = None,
        overhead: Each = None,
        jitter: Each = None,
        bandwidth: str | Mapping[str, str] | None = None,
        delay: Each = None,
        apply_seconds: Each = None,
        apply_rate: Each = None,
    ) -> None:
        checked = _chosen(cluster, servers, workers)
        self._seed = whole("seed", seed, least=0)
        deadlines = Deadlines(settings.timeout(number("timeout", timeout)), number("silence", silence))
        self._config = JobConfig(checked, deadlines, whole("copies", copies))
        if checkpoint_every is not None:
            self._config = self._config._replace(folder="memory", every=number("checkpoint_every", checkpoint_every))
        self._config.checked()
        self._schedule = Schedule(checked, faults)
        given = {"speed": speed, "overhead": overhead, "jitter": jitter, "bandwidth": bandwidth, "delay": delay}
        given |= {"apply_seconds": apply_seconds, "apply_rate": apply_rate}
        self._hardware = described(checked, self._schedule.servers, self._schedule.workers, given)

    def train(
        self,
        gradient: Gradient,
        weights: Mapping[str, ArrayLike],
        examples: int,
        optimizer: str = "sgd",
        *,
        learning_rate: float | Callable[[int], float] | None = None,
        batch_size: int = 32,
        epochs: int = 1,
        shuffle: bool = True,
        mode: str = "async",
        max_staleness: float | None = None,
        correction: str = "full",
        observe: Observer | None = None,
        every: int | None = None,
        **settings: Any,
    ) -> Result:
        """Train float32 arrays. `gradient(weights, indices)` returns the mean gradient of each over those examples.

        The weights that it is given are read-only, and valid until it returns. The optimizer and its `settings` are
        those of `Client.declare`, and the modes those of `Strategy`. `learning_rate` may be a function of the
        iteration. `observe(weights, examples, seconds)` sees the true weights at each epoch's end, and with `every`
        also each time that so many more examples are applied.
        """
        rule = optimizers.named(optimizer, settings)
        rate = _schedule(rule.default_rate if learning_rate is None else learning_rate)
        checked = checked_mode(mode, max_staleness, correction)
        spec = TrainingSpec(examples, epochs, batch_size, checked, shuffle, observe, every)
        return self._run(spec, FunctionModel(gradient, weights, rule, rate))

    def fit(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        batch_size: int = 32,
        epochs: int = 1,
        shuffle: bool = True,
        mode: str = "async",
        max_staleness: float | None = None,
        correction: str = "full",
        observe: Observer | None = None,
        every: int | None = None,
    ) -> Result:
        """Train a compiled Keras model on arrays, with its own `train_step`. The rest is as in `train`.

        The model holds the true weights while `observe` runs, and afterwards. Its optimizer stays unused.
        """
        if find_spec("tensorflow") is None:
            raise HetepsError("Simulating a Keras model needs TensorFlow. Install the extra heteps[tensorflow].")
        from heteps.testing.keras_model import KerasModels

        checked = checked_mode(mode, max_staleness, correction)
        with KerasModels(model, x, y, sample_weight, whole("batch_size", batch_size), checked) as models:
            spec = TrainingSpec(models.examples, epochs, batch_size, checked, shuffle, observe, every)
            spec.required, spec.local_model = models.required, models.local
            return self._run(spec, models.current)

    def _run(self, spec: TrainingSpec, simulated: SimulatedModel) -> Result:
        return SimulatedJob(self._config, self._hardware, self._schedule, self._seed, spec, simulated).finish()


def _chosen(given: object, servers: int | None, workers: int | None) -> Cluster:
    if given is None:
        counts = {"server": servers, "worker": workers}
        given = {f"{r}s": {r: {"replicas": 1 if n is None else whole(f"{r}s", n)}} for r, n in counts.items()}
    elif servers is not None or workers is not None:
        raise HetepsError("`cluster` already says how many members there are. Leave out `servers` and `workers`.")
    if isinstance(given, str | os.PathLike):
        return cluster_file.load(Path(given))
    if not isinstance(given, Mapping):
        raise HetepsError(f"Give `cluster` as a cluster file's path, or its content as a dict, not {given!r}.")
    return cluster_file.parse(dict(given), "The cluster")


def _schedule(rate: float | Callable[[int], float]) -> Callable[[int], float]:
    if callable(rate):
        return lambda iteration: number(f"learning_rate at iteration {iteration}", rate(iteration))
    constant = number("learning_rate", rate)
    return lambda iteration: constant
