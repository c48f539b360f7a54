"""A study's results as Markdown."""

import math
from itertools import pairwise
from statistics import mean

from benchmarks.convergence.fleets import UPSET_AT
from benchmarks.convergence.results import Results
from benchmarks.convergence.studies import RACE_TO, Study
from benchmarks.convergence.trial import Curve


def table(study: Study, results: Results) -> str:
    cell = {"accuracy": _accuracy, "seconds": _seconds, "upset": _upset}[study.shows]
    columns = list(next(iter(study.rows.values())))
    rows = [[label, *(cell(results.curves(row[column])) for column in columns)] for label, row in study.rows.items()]
    return markdown(["", *columns], rows)


def markdown(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def _spread(values: list[float]) -> str:
    return f"{mean(values):.1f} ± {(max(values) - min(values)) / 2:.1f}"


def _accuracy(curves: list[Curve]) -> str:
    if diverged := sum(curve.diverged for curve in curves):
        return f"NaN in {diverged} of {len(curves)}"
    return _spread([curve.accuracy for curve in curves])


def _seconds(curves: list[Curve]) -> str:
    seconds = [curve.seconds_to(RACE_TO) for curve in curves]
    return "not reached" if math.inf in seconds else _spread(seconds)


def _upset(curves: list[Curve]) -> str:
    """With the worst fall between two readings after the upset, and the stalest push, in any seed."""
    pairs = (pair for curve in curves for pair in pairwise(curve.readings) if pair[1].examples > UPSET_AT)
    fall = max((before.accuracy - after.accuracy for before, after in pairs), default=0.0)
    stalest, refused = max(curve.stalest for curve in curves), sum(curve.refused for curve in curves)
    return f"{_accuracy(curves)}; worst fall {max(fall, 0.0):.1f}; stalest {stalest:.0f}; {refused} refused"
