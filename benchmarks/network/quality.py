"""The cases that measure the speed-up at equal quality, on workloads of the convergence benchmark."""

from statistics import mean

from msgspec.structs import replace

from benchmarks.convergence.results import baseline
from benchmarks.convergence.speedup import Curve, equivalent_length, speed_up
from benchmarks.convergence.workloads import MODELS, WORKLOADS
from benchmarks.errors import BenchmarkError
from benchmarks.network import runs
from benchmarks.network.settings import Settings
from benchmarks.network.training import Training
from benchmarks.report import Report, Target

GOAL = 1.7
CASES = {"quality-mlp": "MLP, Adam, cosine", "quality-transformer": "Transformer, Adam, cosine"}
_CROSSING = 10


def measure(title: str, settings: Settings) -> Report:
    workload = next(each for each in WORKLOADS if each.title == title)
    epochs, rest = divmod(steps := MODELS[workload.model].steps, settings.batches)
    if rest:
        raise BenchmarkError(f"A run of '{title}' has {steps:,} batches. Give --batches a number that divides that.")
    settings.baselines.complete(baseline(workload))
    images = str(settings.folders.images) if settings.folders.images else None
    training = Training(title, epochs, settings.batches, settings.step_seconds, images=images)
    peer = runs.plain(replace(training, epochs=2))
    rates = [runs.rate(peer.weight_bytes, settings.step_seconds, _CROSSING)] * len(runs.LAB)
    alone = epochs * peer.best_epoch_seconds

    rows = [
        ["Seed", "Mode", "Steps a round", "Loss", "One machine's part of the steps", "Seconds", "Speed", "Speed-up"]
    ]

    def add_row(start: list[str], curve: Curve, loss: float, seconds: float) -> float:
        figure, length = speed_up(curve, loss, seconds, alone), equivalent_length(curve, loss)
        rows.append(
            [*start, f"{loss:.4f}", f"{length:.2f}", f"{seconds:.1f}", f"{alone / seconds:.2f}", f"{figure:.2f}"]
        )
        return figure

    losses, times = [], []
    for seed, own in zip(settings.seeds, settings.baselines.each_seed(), strict=True):
        run = runs.on_hosts(replace(training, seed=seed), runs.LAB, rates)
        assert run.outcome.loss is not None
        losses.append(run.outcome.loss)
        times.append(sum(run.outcome.epoch_seconds))
        add_row([str(seed), run.report["mode"], f"{run.steps_a_round:.1f}"], own.curve(workload), losses[-1], times[-1])
    figure = add_row(["Mean", "", ""], settings.baselines.curve(workload), mean(losses), mean(times))
    target = Target(f"Speed-up at equal quality: at least {GOAL:g}", f"{figure:.2f}", figure >= GOAL)
    return Report(f"{title}, at 10:9:5 and a crossing of {_CROSSING} steps", rows, [target])
