"""A job's speed-up in words: whether the job was worth its machines, and if not, what would help."""

from typing import NamedTuple

from heteps.protocol.status import Status

_SHARED = "Its workers share a machine's cores, so one alone may be faster than measured, and the true figure lower."


class Verdict(NamedTuple):
    """A line on a job's speed-up, and a second if the figure may flatter."""

    text: str
    warns: bool


def verdict(status: Status) -> Verdict | None:
    """None until the speed-up is known."""
    if status.speedup is None:
        return None
    runs, times = "ran" if status.ended else "runs", f"{speedup_text(status.speedup)} times as fast as"
    whom = "its only worker would without a server" if status.lone else "its fastest worker alone"
    if status.slower_than_alone:
        remedy = status.bottleneck and status.bottleneck.remedy
        advice = f"{remedy}, or train on that worker alone" if remedy else "train on that worker alone"
        text = f"Warning: the job {runs} only {times} {whom}. To go faster, {advice}."
    else:
        text = f"The job {runs} {times} {whom}{'. One worker cannot exceed 1' if status.lone else ''}."
    return Verdict(f"{text}\n{_SHARED}" if status.shares_cores else text, status.slower_than_alone)


def speedup_text(speedup: float) -> str:
    """Two significant digits below 1, and one decimal from there on."""
    rounded = float(f"{speedup:.2g}")
    return f"{rounded:g}" if rounded < 1 else f"{speedup:,.1f}"
