"""`heteps.torch.Strategy`: a PyTorch script's own training loop, across the job."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError(
        "heteps.torch needs PyTorch. Install the extra heteps[torch] (in a checkout: pip install '.[torch]')."
    )

from heteps.client import process_client
from heteps.workers.torch.strategy import TorchStrategy

__all__ = ["Strategy"]


class Strategy(TorchStrategy):
    """A strategy that trains PyTorch modules on the job at HETEPS_ADDRESS, on its engine's, or alone.

    Give `prepare` the model, its optimizer, its DataLoader and its scheduler, and keep the loop as it is. Each worker
    steps with its own optimizer, and weights are exchanged in the background. That is local mode, the only one here.
    Between epochs every worker holds the true weights.

    With `correction="none"` the servers add up the workers' changes as they are, for comparison.
    """

    def __init__(self, mode: str = "auto", *, correction: str = "full") -> None:
        super().__init__(process_client, mode, correction)
