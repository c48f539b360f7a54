"""The studies of the convergence benchmark. Each trains what it lacks, and reports on the given workloads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from statistics import stdev

from benchmarks.convergence.ablations import ABLATIONS
from benchmarks.convergence.fleets import FLEETS, UPSET_AT
from benchmarks.convergence.results import Results, baseline
from benchmarks.convergence.speedup import LENGTHS
from benchmarks.convergence.trial import Trial
from benchmarks.convergence.workloads import OTHER_OPTIMIZERS, Workload
from benchmarks.report import Report, Target

LEAST_SPEED_UP = {"lab": 2.1, "equal8": 5.5, "equal16": 8.0, "mixed8": 2.1}
LEAST_ON_A_NETWORK = {"lab_10": 1.7, "equal8_10": 3.5, "giant_10": 0.95, "thin_10": 0.95}
LEAST_ON_OTHER_NETWORKS = dict.fromkeys(["lab_50", "equal2_10", "equal16_10", "mixed8_10"], 0.95)
LEAST_OF_SYNC = 0.9
LEAST_SPREADS = 3  # by which half a run must be worse than a whole one. On a flatter curve, noise is any speed-up
HIGH_RATE = 3
RATE_STEP = math.sqrt(2)  # between the rates that are tried for sync mode
SIMPLE_CORRECTIONS = {"divide": '`correction="divide"`', "none": '`correction="none"`'}

Workloads = Sequence[Workload]


def curves(results: Results, workloads: Workloads) -> Report:
    """One machine's losses, which show that its rate is near the best and that its curve is steep enough."""
    others = {workload: [Trial(workload).at_rate(factor) for factor in (0.5, 2)] for workload in workloads}
    _complete(results, workloads, [trial for trials in others.values() for trial in trials])
    rows, spreads, gains = [["", "Rate", "T/8", "T/4", "T/2", "T", "Spread", "Half the rate", "Twice"]], {}, {}
    for workload in workloads:
        curve, losses = results.curve(workload), results.losses(Trial(workload))
        spread, rivals = stdev(losses) if losses[1:] else math.nan, [results.loss(each) for each in others[workload]]
        rows.append([workload.title, f"{workload.rate:g}", *(f"{x:.4f}" for x in (*curve.values(), spread, *rivals))])
        spreads[workload.title] = (curve[0.5] - curve[1]) / spread
        gains[workload.title] = (curve[0.5] - curve[1]) / max(curve[1] - min(rivals), 1e-9)
    targets = [
        Target.at_least("T/2 is worse than T, in spreads of the seeds", spreads, LEAST_SPREADS),
        Target.at_least("Twice the steps gain more than another rate, as a ratio", gains, 3),
    ]
    return Report("One machine's held-out loss, in runs of up to T steps", rows, targets[not losses[1:] :])


def speed_ups(results: Results, workloads: Workloads) -> Report:
    """The main table."""
    return _with_targets("Speed-up at equal quality", results, workloads, LEAST_SPEED_UP)


def network(results: Results, workloads: Workloads) -> Report:
    """The main table of local mode, which auto mode chooses here. It cannot train tables."""
    dense = [workload for workload in workloads if workload.model != "recommender"]
    return _with_targets("Speed-up where the weights take 10 steps to cross a link", results, dense, LEAST_ON_A_NETWORK)


def other_networks(results: Results, workloads: Workloads) -> Report:
    return _with_targets(
        "Speed-up of other fleets on a network", results, _searched(workloads), LEAST_ON_OTHER_NETWORKS
    )


def sync(results: Results, workloads: Workloads) -> Report:
    """Sync mode at its best rate, against async mode at one machine's."""
    tuned = _tuned_for_sync(results.with_one_seed(), list(product(workloads, LEAST_SPEED_UP)))
    _complete(results, workloads, [*tuned.values(), *(Trial(*case) for case in tuned)])
    rows, shares = [["", *(FLEETS[fleet].title for fleet in LEAST_SPEED_UP)]], {}
    for workload in workloads:
        rows.append([workload.title])
        for fleet in LEAST_SPEED_UP:
            theirs, ours = (results.speed_up(workload, t) for t in (tuned[workload, fleet], Trial(workload, fleet)))
            rows[-1].append(f"{_shown(theirs, fleet)} ({tuned[workload, fleet].workload.rate / workload.rate:.2g})")
            shares[f"{workload.title}; {FLEETS[fleet].title}"] = ours / theirs if theirs else math.inf
    target = Target.at_least("Async mode's speed-up over sync mode's", shares, LEAST_OF_SYNC)
    return Report("Sync mode's speed-up, with the factor on its rate", rows, [target])


def high_rate(results: Results, workloads: Workloads) -> Report:
    """A run has collapsed if it ends worse than one machine at the usual rate does in an eighth of the steps."""
    fleets = ["one", *LEAST_SPEED_UP]
    trials = {case: Trial(*case).at_rate(HIGH_RATE) for case in product(workloads, fleets)}
    _complete(results, workloads, list(trials.values()))
    rows, own = [["", *(FLEETS[fleet].title for fleet in fleets)]], []
    for workload in workloads:
        worst = {fleet: max(results.losses(trials[workload, fleet])) for fleet in fleets}
        collapsed = [fleet for fleet in fleets if worst[fleet] > results.curve(workload)[LENGTHS[0]]]
        rows.append(
            [workload.title, *(f"{worst[fleet]:.3f}{', collapsed' * (fleet in collapsed)}" for fleet in fleets)]
        )
        own += [f"{workload.title}; {FLEETS[fleet].title}" for fleet in collapsed if "one" not in collapsed]
    target = Target("No collapse that one machine does not have", ". ".join(own) or "None", not own)
    return Report(f"The worst seed's held-out loss at {HIGH_RATE} times the rate", rows, [target])


def large_fleets(results: Results, workloads: Workloads) -> Report:
    """Fleets on which a run has only a few hundred rounds, or fewer."""
    cosine = [workload for workload in workloads if workload.schedule == "cosine"]
    return _speed_ups("Speed-up of large fleets", results, cosine, ["equal32", "equal64"])


def other_optimizers(results: Results, workloads: Workloads) -> Report:
    others = [other for other in OTHER_OPTIMIZERS if any(other.model == workload.model for workload in workloads)]
    return _speed_ups("Speed-up with the other optimizers", results, others, ["lab", "equal8", "equal16"])


def parts(results: Results, workloads: Workloads) -> Report:
    methods = {"full": "The whole rule"} | {name: each.title for name, each in ABLATIONS.items()} | SIMPLE_CORRECTIONS
    chosen = _searched(workloads)
    _complete(results, chosen, [Trial(workload, "equal16", method) for workload in chosen for method in methods])
    rows = [["", *(workload.title for workload in chosen)]]
    for method, title in methods.items():
        rows.append([title, *(_shown(results.speed_up(w, Trial(w, "equal16", method)), "equal16") for w in chosen)])
    return Report("Speed-up of 16 equal workers, with one part of the rule taken out", rows, [])


def upsets(results: Results, workloads: Workloads) -> Report:
    chosen, fleets = _searched(workloads), ("equal16", "return", "double", "grow")
    trials = {case: Trial(*case, watched=True) for case in product(chosen, fleets)}
    _complete(results, chosen, list(trials.values()))

    def cell(workload: Workload, trial: Trial) -> str:
        pairs = (pair for outcome in results.outcomes(trial) for pair in pairwise(outcome.readings))
        rises = [after.loss / before.loss - 1 for before, after in pairs if after.examples > UPSET_AT * trial.examples]
        return f"{results.equivalent_length(workload, trial):.2f}; {max(rises, default=math.inf):+.0%}"

    rows = [[FLEETS[fleet].title, *(cell(each, trials[each, fleet]) for each in chosen)] for fleet in fleets]
    title = (
        "The part of its examples that one machine needs for the same loss; and the loss's worst rise after an upset"
    )
    return Report(title, [["", *(workload.title for workload in chosen)], *rows], [])


STUDIES: dict[str, Callable[[Results, Workloads], Report]] = {
    "speed-up": speed_ups,
    "network": network,
    "other-networks": other_networks,
    "high-rate": high_rate,
    "sync": sync,
    "curves": curves,
    "large": large_fleets,
    "optimizers": other_optimizers,
    "parts": parts,
    "upsets": upsets,
}


def _complete(results: Results, workloads: Workloads, trials: list[Trial]) -> None:
    results.complete([*(trial for workload in workloads for trial in baseline(workload)), *trials])


def _searched(workloads: Workloads) -> Workloads:
    return [each for each in workloads if each.model in ("mlp", "transformer") and each.schedule == "cosine"]


def _with_targets(title: str, results: Results, workloads: Workloads, targets: Mapping[str, float]) -> Report:
    report = _speed_ups(title, results, workloads, list(targets))
    for fleet, least in targets.items() if workloads else ():
        found = {workload.title: results.speed_up(workload, Trial(workload, fleet)) for workload in workloads}
        report.targets.append(Target.at_least(f"Speed-up at {FLEETS[fleet].title}", found, least))
    return report


def _speed_ups(title: str, results: Results, workloads: Workloads, fleets: list[str]) -> Report:
    """A table of speed-ups. Beside each stand the least and the greatest of the seeds, each against its own curve."""
    _complete(results, workloads, [Trial(*case) for case in product(workloads, fleets)])

    def cell(workload: Workload, fleet: str) -> str:
        found, *seeds = (each.speed_up(workload, Trial(workload, fleet)) for each in (results, *results.each_seed()))
        extremes = " to ".join(_shown(extreme(seeds), fleet, decimals=1) for extreme in (min, max))
        return _shown(found, fleet) + (f" ({extremes})" if seeds[1:] and any(seeds) else "")

    heading = [["", *(FLEETS[fleet].title for fleet in fleets)], ["Limit", *(f"{FLEETS[f].limit:g}" for f in fleets)]]
    return Report(title, heading + [[each.title, *(cell(each, fleet) for fleet in fleets)] for each in workloads], [])


def _tuned_for_sync(results: Results, cases: list[tuple[Workload, str]]) -> dict[tuple[Workload, str], Trial]:
    """For each workload and fleet, a trial of sync mode at a rate that is better than the next higher and lower one.

    The rates are tried on one machine with the batch of a whole round, which computes what the round does, sooner.
    """

    def alone(workload: Workload, fleet: str, power: int) -> Trial:
        return Trial(workload, batch=FLEETS[fleet].round).at_rate(RATE_STEP**power)

    powers = {case: round(math.log2(FLEETS[case[1]].round)) for case in cases}  # the root of the batch's growth
    before = None
    while powers != before:
        around = {case: {p: alone(*case, p) for p in (power, power - 1, power + 1)} for case, power in powers.items()}
        results.complete(trial for trials in around.values() for trial in trials.values())
        losses = {case: {power: results.loss(t) for power, t in trials.items()} for case, trials in around.items()}
        powers, before = {case: min(found, key=found.__getitem__) for case, found in losses.items()}, powers
    return {case: replace(alone(*case, power), fleet=case[1], method="sync", batch=1) for case, power in powers.items()}


def _shown(speed_up: float, fleet: str, decimals: int = 2) -> str:
    """A speed-up as text. One of 0 stands for a loss that is worse than any on one machine's curve."""
    return f"{speed_up:.{decimals}f}" if speed_up else f"under {FLEETS[fleet].limit * LENGTHS[0]:.2g}"
