"""The choice of this worker's GPU, among those that it shares with its machine's other workers."""

import jax

from heteps.config import devices


def keep_to_own_gpu() -> None:
    """Make this worker's GPU the default device, unless the script has chosen one: every worker would use the first."""
    places = devices.own_among_shared_gpus()
    if places and jax.default_device.value is None and places[0] < len(every := jax.local_devices()):
        jax.config.update("jax_default_device", every[places[0]])
