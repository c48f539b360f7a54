"""The comparison on one fleet and workload: everyone's time to one machine's final loss."""

import math
from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from msgspec.structs import asdict

from benchmarks.peers.choices import Choice
from benchmarks.peers.lengths import Bracket, bracket
from benchmarks.peers.runs import Runs, loss_of
from benchmarks.peers.spaces import SPACES
from benchmarks.peers.workloads import BATCHES, EPOCHS
from benchmarks.report import Report, Target

OVER_DDP = 5
_SAMPLE_ROUNDS = 3  # to learn how many fit into the next
_PART_SECONDS = 12  # that are timed of a run that is not timed whole
_FIRST_EPOCHS = 12  # of heteps


class Row(NamedTuple):
    """One contender's result. It has no `length` if no run reached the target."""

    title: str
    length: Bracket | None
    seconds: float = math.inf
    timed: str = ""
    settings: str = ""


def peer_length(runs: Runs, name: str, choice: Choice) -> Bracket | None:
    """An untuned DDP has one machine's arithmetic but for batch normalisation, so one seed does for it."""
    seeds = range(runs.fleet.seeds if SPACES[name].knobs else 1)

    def gaps(epochs: int) -> list[float]:
        rounds = choice.engine.rounds(epochs * runs.workload.examples)
        return [runs.loss(choice.engine, rounds, seed) - runs.loss_alone(EPOCHS, seed) for seed in seeds]

    return bracket(gaps, choice.epochs)


def measure(runs: Runs, choices: Mapping[str, Choice], goals: bool) -> Report:
    lengths = {name: peer_length(runs, name, choice) for name, choice in choices.items()}
    alone = EPOCHS * runs.epoch_seconds_alone()
    peers = {name: _peer(runs, name, choice, lengths[name], whole=False) for name, choice in choices.items()}
    best = min(peers, key=lambda name: peers[name].seconds)
    peers[best] = _peer(runs, best, choices[best], lengths[best], whole=True)
    ours = _heteps(runs)

    rows = [["", "Epochs", "Seconds", "Speed-up", "Of the limit", "Timed", "Settings"]]
    step = f"a step takes {1000 * alone / (EPOCHS * BATCHES):.1f} ms"
    rows.append(["The fastest worker alone", str(EPOCHS), f"{alone:.1f}", "1", "", f"1 epoch, where {step}", ""])
    for row in sorted([ours, *peers.values()], key=lambda each: each.seconds):
        figures = ["Never reached", "", "", ""]
        if row.length:
            error, speed_up = f" ± {row.length.error:.0%}" if row.length.error else "", alone / row.seconds
            figures = [f"{row.length.epochs:.1f}{error}", f"{row.seconds:.1f}", f"{speed_up:.2f}"]
            figures.append(f"{speed_up / runs.fleet.limit:.0%}")
        rows.append([row.title, *figures, row.timed, row.settings])

    def target(aim: str, peer: Row, least: float) -> Target:
        ratio = peer.seconds / ours.seconds
        return Target(aim, f"{ratio:.2f} times as fast ({peer.title})", ratio > least)

    targets = [target("Faster than the best peer", min(peers.values(), key=lambda each: each.seconds), 1)]
    targets += [target(f"{OVER_DDP} times as fast as DDP", peers[n], OVER_DDP) for n in peers if n.endswith("ddp")]
    loss = mean(runs.loss_alone(EPOCHS, seed) for seed in range(runs.fleet.seeds))
    title = f"{runs.workload.title}, {runs.fleet.title}: the time to a held-out loss of {loss:.4f}"
    return Report(f"{title}. The limit is {runs.fleet.limit:g}.", rows, targets if goals else [])


def _peer(runs: Runs, name: str, choice: Choice, length: Bracket | None, whole: bool) -> Row:
    engine, title = choice.engine, SPACES[name].title
    settings = ", ".join(f"{key} {value}" for key, value in asdict(engine).items())
    if not length:
        return Row(title, None, settings=settings)
    rounds = timed = engine.rounds(length.epochs * runs.workload.examples)
    if not whole:
        timed = min(max(round(_PART_SECONDS / runs.timed(engine, _SAMPLE_ROUNDS).seconds[-1]), _SAMPLE_ROUNDS), rounds)
    outcome = runs.timed(engine, timed)
    if timed == rounds:
        return Row(title, length, sum(outcome.seconds), f"All {rounds:,} rounds, to {loss_of(outcome):.4f}", settings)
    seconds = sum(outcome.seconds) + (rounds - timed) * mean(outcome.seconds[2:])
    return Row(title, length, seconds, f"{timed:,} of {rounds:,} rounds", settings)


def _heteps(runs: Runs) -> Row:
    """Its losses depend on timing, so every run is a real one, and its seconds are interpolated like its length."""
    seeds = range(runs.fleet.seeds)
    length = bracket(
        lambda epochs: [loss_of(runs.with_heteps(epochs, seed)) - runs.loss_alone(EPOCHS, seed) for seed in seeds],
        _FIRST_EPOCHS,
    )
    if not length:
        return Row("heteps", None)
    short, long = ([runs.with_heteps(epochs, seed) for seed in seeds] for epochs in (length.short, length.long))
    least, most = (mean(sum(outcome.seconds) for outcome in outcomes) for outcomes in (short, long))
    seconds = least + (most - least) * (length.epochs - length.short) / (length.long - length.short)
    timed = f"Whole runs of {length.short} and {length.long} epochs, in {least:.1f} and {most:.1f} s"
    timed += f", after {mean(outcome.set_up_seconds for outcome in short + long):.1f} s of set-up"
    return Row("heteps", length, seconds, timed, f"None. It chose {short[0].mode} mode")
