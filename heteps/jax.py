"""`heteps.jax.Strategy`: a JAX script's own step, across the job."""

from collections.abc import Collection
from importlib.util import find_spec

if find_spec("jax") is None:
    raise ImportError("heteps.jax needs JAX. Install the extra heteps[jax] (in a checkout: pip install '.[jax]').")

from heteps.client import process_client
from heteps.workers.jax.strategy import JaxStrategy

__all__ = ["Strategy"]


class Strategy(JaxStrategy):
    """A strategy that trains any pytree of weights on the job at HETEPS_ADDRESS, on its engine's, or alone.

    Call `epoch` in place of the loop over batches. Each worker steps with its own optimizer, and weights are exchanged
    in the background. That is local mode, the only one here.

    `frozen` and `statistics` are keys in the pytree. Weights under the first do not travel. Those under the second, or
    under Flax's "batch_stats", are averaged. With `correction="none"` the servers add up the workers' changes as they
    are, for comparison.
    """

    def __init__(
        self,
        mode: str = "auto",
        *,
        frozen: Collection[str] = (),
        statistics: Collection[str] = (),
        correction: str = "full",
    ) -> None:
        super().__init__(process_client, mode, correction, frozen, statistics)
