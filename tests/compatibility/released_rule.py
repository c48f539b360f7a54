"""The staleness correction of the release, which later ones improve on.

With it in place of today's, a seeded run with stale pushes must still give the release's weights. That holds all
else: the leases, the order of pushes, the clock, and the kernels.
"""

from unittest import mock

from heteps.optimizers.staleness import Step, StepCoefficients

BETA_2 = 0.999  # of every seeded run. The release lengthened only a momentum's memory


def _memory(step, beta):
    return 1 / (1 - beta) + (0 if beta == BETA_2 else 10 * step.lag)


def _keep(step, beta):
    return (1 - 1 / _memory(step, beta)) ** step.size


def _coefficients(step, beta):
    if not step.lag:
        return StepCoefficients(step.rate_scale * step.size)
    scale, memory = step.span ** (-0.25 if step.adaptive else -0.5), _memory(step, beta)
    horizon = min(step.staleness, 4 * step.span)
    coast = memory * (1 - (1 - 1 / memory) ** horizon)
    return StepCoefficients(step.size * scale, along=scale * coast, towards=scale * (horizon - coast))


def released_rule():
    return mock.patch.multiple(Step, keep=_keep, coefficients=_coefficients)
