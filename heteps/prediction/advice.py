"""The warnings and the advice that go with a forecast. Each function returns its lines, and often there are none."""

from statistics import fmean

from heteps.coordinator.mode_choice import CLEAR_GAIN
from heteps.prediction.forecast import Forecast, WhatIf

SATURATED = 0.8  # of the time that a processor or a link is busy
_EVEN = 0.995  # a speed-up above this is shown as 1.0 or more
_USUAL_ALONE = 0.8  # a speed-up above this is no fault with one worker, which cannot reach 1
_LONG_END = 0.2  # of an epoch
_LEAST_GAIN = 1.03  # that is not lost in the jitter


def on_the_job(forecast: Forecast) -> list[str]:
    """Whether the job would be worth its machines, and what would help."""
    lines = []
    if forecast.speedup <= (_USUAL_ALONE if len(forecast.workers) == 1 else _EVEN):
        lines.append("Warning: the job would be slower than its fastest worker alone.")
    elif len(forecast.workers) > 1 and forecast.speedup_at_equal_quality <= _EVEN:
        lines.append("Warning: at equal quality the job may be slower than its fastest worker alone.")
    if _needs_local_mode(forecast):
        lines.append(
            f"Workers spend {forecast.exchange:.0%} of their time on the exchange. "
            "Try --mode local, in which no step waits for the network."
        )
    if (forecast.epoch.end_seconds or 0.0) > _LONG_END * forecast.epoch.seconds:
        lines.append("An epoch's end takes about as long whatever the epoch's length, so longer epochs would help.")
    return lines


def on_more_workers(forecast: Forecast) -> list[str]:
    """Why the gains of another worker are no reason to add one, if that is so in every group."""
    cases = [case for case in forecast.what_if if case.role == "worker" and case.speedup_at_equal_quality]
    if not cases:
        return []
    # Each speed-up is over its own cluster's fastest worker, who may be the new one.
    learning = forecast.examples_per_second * forecast.speedup_at_equal_quality / forecast.speedup
    gaining = [case for case in cases if _learning(case) > _LEAST_GAIN * learning]
    if not gaining:
        quality = " at equal quality" * any(case.mode == "local" for case in cases)
        return [f"Another worker would not help{quality}."]
    if all((case.speedup_at_equal_quality or 0.0) <= _EVEN for case in gaining):
        return ["Another worker would not help: the fastest one alone would still be faster than the job."]
    return []


def _learning(case: WhatIf) -> float:
    """The examples a second from which one machine would learn as much."""
    return (case.examples_per_second or 0.0) * (case.speedup_at_equal_quality or 0.0) / (case.speedup or 1.0)


def _needs_local_mode(forecast: Forecast) -> bool:
    """Whether the network holds the job back, by clearly more than local mode would lose in quality.

    Auto mode has weighed that already.
    """
    if forecast.mode == "local" or forecast.mode_reason:
        return False
    busiest = forecast.bottleneck
    if (busiest.role, busiest.part) == ("server", "processor") and busiest.busy >= SATURATED:
        return False
    # Otherwise the workers of sync or bounded mode lose their time to each other, which async mode mends.
    computing = fmean(worker.busy["processor"] for worker in forecast.workers)
    is_network = forecast.exchange > (1 - computing) / 2
    return is_network and forecast.local_speedup_limit > CLEAR_GAIN * forecast.speedup
