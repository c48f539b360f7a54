"""Ablations: the update rule with one part taken out, to show what that part is worth."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

from heteps.optimizers import staleness
from heteps.optimizers.staleness import Step, StepCoefficients

Patch = Callable[[], AbstractContextManager[object]]

_whole = Step.coefficients


class Ablation(NamedTuple):
    """A change to the rule, which lasts as long as the context that `patch` gives."""

    title: str
    patch: Patch


def _constants(**values: float) -> Patch:
    return partial(mock.patch.multiple, staleness, **values)


def _coefficients(changed: Callable[[Step, float], StepCoefficients]) -> Patch:
    return partial(mock.patch.object, Step, "coefficients", changed)


def _full_step(step: Step, beta: float) -> StepCoefficients:
    stride, lead, along, towards = _whole(step, beta)
    return StepCoefficients(step.size, lead, along * step.size / stride, towards * step.size / stride)


def _straight(step: Step, beta: float) -> StepCoefficients:
    stride, lead, along, towards = _whole(step, beta)
    return StepCoefficients(stride, lead, along + towards)


ABLATIONS = {
    "no_growth": Ablation("The whole memory and a full step from the start", _constants(MEMORY_GROWTH=1e9)),
    "full_step": Ablation("A full step while the memory grows", _coefficients(_full_step)),
    "no_lead": Ablation("No lead", _constants(LEAD_LAGS=0.0)),
    "no_look_ahead": Ablation("No look-ahead", _constants(HORIZON_LAGS=0.0)),
    "straight": Ablation("Look-ahead in a straight line", _coefficients(_straight)),
    "custom_loop": Ablation(
        "Replies of the true weights, as in a custom loop",
        _coefficients(lambda step, beta: _whole(step._replace(ahead=False), beta)),
    ),
}


def ablated(method: str) -> AbstractContextManager[object]:
    return ABLATIONS[method].patch() if method in ABLATIONS else nullcontext()
