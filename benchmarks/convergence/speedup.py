"""Speed-up at equal quality: one machine's time to a held-out loss, over a fleet's time to it.

Steps a second flatter a rule that learns less from each step. This does not.
"""

import math
from collections.abc import Mapping
from itertools import pairwise

LENGTHS = (1 / 8, 1 / 4, 1 / 2, 1.0)  # of one machine's runs, as fractions of the fleet's

Curve = Mapping[float, float]  # one machine's final loss, by the length of its run


def equivalent_length(curve: Curve, loss: float) -> float:
    """The shortest run that brings one machine to `loss`, interpolated in the logarithm of the length.

    It is at most the longest run of the curve. It is 0 for a loss that even the shortest one beats.
    """
    points = sorted(curve.items())
    if not loss <= points[0][1]:
        return 0.0
    for (short, worse), (long, better) in pairwise(points):
        if better < loss:
            return short * math.pow(long / short, (worse - loss) / (worse - better))
    return points[-1][0]


def speed_up(curve: Curve, loss: float, seconds: float, seconds_alone: float) -> float:
    """Of a fleet that reached `loss` in `seconds`, where its fastest worker takes `seconds_alone` over a whole run."""
    return equivalent_length(curve, loss) * seconds_alone / seconds
