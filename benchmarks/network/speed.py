"""The cases that count a job's examples a second, over those of plain Keras on its fastest host."""

from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.network import runs
from benchmarks.network.settings import Settings
from benchmarks.report import Report, Target
from tests.support.counting_job import member


class Case(NamedTuple):
    """Three hosts at 10:9:5, and what their job is to do."""

    title: str
    crossings: tuple[float, float, float]  # of each host's link
    goal: float | None = None
    chooses: str | None = None  # the mode that auto mode must choose
    mode: str | None = None  # that the script names
    shortened: int = 1  # the times by which its epochs are shorter


CASES = {
    "crossing-10": Case("A crossing of 10 steps", (10, 10, 10), goal=2.05),
    "crossing-50": Case("A crossing of 50 steps", (50, 50, 50), goal=1.9),
    "async": Case('A crossing of 10 steps, with mode="async"', (10, 10, 10), mode="async", shortened=10),
    "slow-host": Case("A crossing of 10 steps, and of 100 for the second host", (10, 100, 10)),
    "fast-link": Case("A crossing of 0.1 steps", (0.1, 0.1, 0.1), chooses="async"),
}


def measure(case: Case, settings: Settings) -> Report:
    peer = runs.plain(replace(settings.paced, epochs=2))
    training = replace(settings.paced, mode=case.mode, batches=max(settings.batches // case.shortened, 1))
    rates = [runs.rate(peer.weight_bytes, settings.step_seconds, crossing) for crossing in case.crossings]
    run = runs.on_hosts(training, runs.LAB, rates)
    report, step_alone = run.report, peer.best_epoch_seconds / settings.batches
    figure = step_alone * training.batches / run.outcome.seconds_an_epoch
    weights = [member(report, f"server-{number}")["weight_bytes"] for number in range(len(rates))]
    rows = [
        ["", "Measured"],
        ["Examples a second, over the fastest alone", f"{figure:.2f}"],
        ["The report's `speedup`, which includes the first epoch", f"{report['speedup']:.2f}"],
        ["Mode", report["mode"]],
        ["Auto mode's line", report["mode_reason"] or ""],
        ["Links, in Mbit/s", ", ".join(f"{rate / 1e6:.3g}" for rate in rates)],
        ["Servers' parts of the weights", ", ".join(f"{each / sum(weights):.0%}" for each in weights)],
        ["The fastest worker's steps a round", f"{run.steps_a_round:.1f}"],
        ["Seconds of each epoch", ", ".join(f"{seconds:.2f}" for seconds in run.outcome.epoch_seconds)],
        ["Seconds of a step of plain Keras", f"{step_alone:.4f}"],
    ]
    events = " ".join(event["text"] for event in report["events"])
    targets = [Target("No false alarm", events or "none", not events)]
    if case.goal:
        aim = f"Examples a second, over the fastest alone: at least {case.goal:g}"
        targets.append(Target(aim, f"{figure:.2f}", figure >= case.goal))
    if case.chooses:
        targets.append(Target(f"Auto mode chooses {case.chooses}", report["mode"], report["mode"] == case.chooses))
    return Report(f"{case.title}, at 10:9:5", rows, targets)
