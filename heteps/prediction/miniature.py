"""The small model that stands for a real one in a forecast. It computes nothing.

Links and processors count each byte of a server's part as many, so that the part weighs as much as the real one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from heteps.coordinator.placement import fragments
from heteps.optimizers.sgd import SGD
from heteps.prediction.fleet import Fleet
from heteps.protocol.layout import Variable
from heteps.protocol.memory import ALIGNMENT, aligned
from heteps.testing.local_models import LocalModel
from heteps.testing.models import Indices, SimulatedModel
from heteps.workers.exchange import Exchange, Update
from heteps.workers.leases import Batch
from heteps.workers.local.replica import Replica
from heteps.workers.local.variables import for_mode

# In local mode. Rounding adds a scale to each block of a fragment, so with fewer bytes it would save too little.
_LOCAL_BYTES = 32 << 10


class Miniature(NamedTuple):
    """The model, and what each server holds of it."""

    model: SimulatedModel
    sizes: Mapping[str, int]  # bytes
    inflation: Mapping[str, float]  # the real bytes that each of those stands for


def miniature(fleet: Fleet, on_pull: Callable[[], None]) -> Miniature:
    """One block for each server. In local mode, parts in the real proportions that can be cut into fragments.

    In that mode `on_pull` is called whenever a worker has got the true weights.
    """
    real = {name: server.size for name, server in fleet.servers.items()}
    if fleet.is_local:
        scale, least = max(fleet.push_bytes / _LOCAL_BYTES, 1), fragments.SMALLEST_BYTES
        sizes = {name: max(aligned(math.ceil(size / scale)), min(size, least)) for name, size in real.items()}
    else:
        scale, sizes = 0, {name: min(size, ALIGNMENT) for name, size in real.items()}
    variables = for_mode([Variable("model", (sum(sizes.values()) // 4,), "float32", 4, SGD().spec())], fleet.mode)
    model = _IdleModel(variables, on_pull) if fleet.is_local else SimulatedModel(variables)
    # A server that holds nothing is still probed.
    return Miniature(model, sizes, {name: size / sizes[name] if size else scale for name, size in real.items()})


class _IdleReplica(Replica):
    """A replica that has no weights of its own, so that every change is zeros."""

    def __init__(self, on_pull: Callable[[], None]) -> None:
        self._on_pull = on_pull

    def load(self) -> None:
        self._on_pull()

    def read(self, start: int, stop: int) -> None: ...
    def add(self, start: int, stop: int) -> None: ...
    def mend(self) -> None: ...


class _IdleModel(LocalModel[_IdleReplica]):
    """A model of local mode whose steps only count their examples."""

    def __init__(self, variables: Sequence[Variable], on_pull: Callable[[], None]) -> None:
        super().__init__(variables)
        self._replica = _IdleReplica(on_pull)

    def replica(self, exchange: Exchange) -> _IdleReplica:
        return self._replica

    def local_step(
        self, replica: _IdleReplica, batch: Batch, indices: Indices, iteration: int, reference: int
    ) -> Update:
        return Update(0.0, len(indices))
