"""The case that measures how much more memory a worker needs in local mode than plain `fit` does."""

from msgspec.structs import replace

from benchmarks.network import runs
from benchmarks.network.settings import Settings
from benchmarks.network.training import Training
from benchmarks.report import Report, Target

MOST_COPIES = 2
_MODELS = {"Tiny": (64, 64, 10), "Large": (64, *[2048] * 9, 10)}
_EPOCHS, _BATCHES = 2, 40  # enough for some rounds within an epoch
_RATE = 1e9  # bits a second


def measure(settings: Settings) -> Report:
    """The job has two workers, since a lone one neither rounds its changes nor merges those of others.

    By default malloc keeps freed blocks, which adds several copies to either side, and not the same number each time.
    """
    rows, extra, weights = [["Model", "Weights", "Plain Keras", "Local mode", "More"]], {}, {}
    for name, widths in _MODELS.items():
        training = Training(widths, _EPOCHS, _BATCHES, returns_memory=True)
        peer = runs.plain(training)
        local = runs.on_hosts(replace(training, mode="local"), [1, 1], [_RATE, _RATE]).outcome
        extra[name], weights[name] = local.peak_bytes - peer.peak_bytes, peer.weight_bytes
        sizes = (peer.weight_bytes, peer.peak_bytes, local.peak_bytes, extra[name])
        rows.append([name, *(f"{size / 2**20:.1f}" for size in sizes)])
    copies = round((extra["Large"] - extra["Tiny"]) / (weights["Large"] - weights["Tiny"]), 1)
    aim = f"More copies of the weights, beyond the tiny model's overhead: at most {MOST_COPIES}"
    return Report("A worker's peak resident memory, in MiB", rows, [Target(aim, f"{copies}", copies <= MOST_COPIES)])
