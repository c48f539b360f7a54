"""A forecast as text for a terminal. Members are shown by group, so that a large cluster fits a screen."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

from heteps.config.printable import printable
from heteps.config.units import show_bandwidth, show_bytes
from heteps.monitoring.text import Row, table
from heteps.prediction.forecast import Forecast, ServerForecast, WhatIf, WorkerForecast
from heteps.testing.groups import group_of

Member = TypeVar("Member", ServerForecast, WorkerForecast)

_SATURATED = 0.8
_PARTS = {"processor": "processor", "incoming": "incoming link", "outgoing": "outgoing link"}


def forecast_lines(forecast: Forecast) -> list[str]:
    busiest = forecast.bottleneck
    bottleneck = f"the {_PARTS[busiest.part]} of {busiest.name}, busy {busiest.busy:.0%} of the time"
    if busiest.busy < _SATURATED:
        bottleneck = f"none is saturated, as a step waits for its parts in turn. The busiest is {bottleneck}"
    servers = [
        {
            "servers": name,
            "count": len(group),
            "a push": show_bytes(fmean(server.push_bytes for server in group)),
            "card": show_bandwidth(fmean(server.bandwidth for server in group)),
            **_busy(group, "applying"),
        }
        for name, group in _by_group(forecast.servers).items()
    ]
    workers = [
        {
            "workers": name,
            "count": len(group),
            "batch": f"{fmean(worker.batch_size or 0 for worker in group):.0f}",
            "speed": _rate(fmean(worker.speed for worker in group)),
            "examples/s": _rate(fmean(worker.examples_per_second for worker in group)),
            "staleness": f"{fmean(worker.staleness_mean for worker in group):.1f}",
            **_busy(group, "computing"),
        }
        for name, group in _by_group(forecast.workers).items()
    ]
    return [
        f"Forecast for {printable(forecast.name)}: {show_bytes(forecast.push_bytes)} a push, "
        f"reference batch {forecast.reference_batch}, {forecast.mode} mode",
        f"Examples a second: {_rate(forecast.examples_per_second)}",
        f"Bottleneck: {bottleneck}",
        f"Staleness: mean {forecast.staleness_mean:.1f}, max {forecast.staleness_max:.1f} reference batches",
        "",
        *table(servers),
        "",
        *table(workers),
    ]


def what_if_lines(cases: Sequence[WhatIf]) -> list[str]:
    rows = [
        {
            "one more": f"{case.role} in {case.group}",
            "examples/s": None if case.examples_per_second is None else _rate(case.examples_per_second),
            "gain": case.error or f"{case.gain:+z.1%}",
        }
        for case in cases
    ]
    return ["", *table(rows)]


def _by_group(members: Sequence[Member]) -> dict[str, list[Member]]:
    groups = defaultdict(list)
    for member in members:
        groups[group_of(member.name)].append(member)
    return groups


def _busy(group: Sequence[Member], work: str) -> Row:
    processor, incoming, outgoing = (fmean(member.busy[part] for member in group) for part in _PARTS)
    return {work: f"{processor:.0%}", "link in / out": f"{incoming:.0%} / {outgoing:.0%}"}


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
