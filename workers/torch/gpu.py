"""The choice of this worker's GPU, among those that it shares with its machine's other workers."""

import torch

from heteps.config import devices


def keep_to_own_gpu() -> None:
    """Make "cuda" mean this worker's GPU, unless the script has chosen one: it would be the first on every worker."""
    places = devices.own_among_shared_gpus()
    chosen = torch.cuda.is_initialized() and torch.cuda.current_device()
    if places and places[0] < torch.cuda.device_count() and not chosen:
        torch.cuda.set_device(places[0])
