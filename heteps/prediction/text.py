"""A forecast as text for a terminal. Members are shown by group, so that a large cluster fits a screen."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import TypeVar

from heteps.config.printable import printable
from heteps.config.units import show_bandwidth, show_bytes
from heteps.monitoring.text import Row, table
from heteps.monitoring.verdict import speedup_text
from heteps.prediction import advice
from heteps.prediction.forecast import Forecast, ServerForecast, WhatIf, WorkerForecast
from heteps.testing.groups import group_of

Member = TypeVar("Member", ServerForecast, WorkerForecast)

_PARTS = {"processor": "processor", "incoming": "incoming link", "outgoing": "outgoing link"}


def forecast_lines(forecast: Forecast) -> list[str]:
    busiest = forecast.bottleneck
    bottleneck = f"the {_PARTS[busiest.part]} of {busiest.name}, busy {busiest.busy:.0%} of the time"
    if forecast.mode == "local":
        bottleneck = f"steps wait only at the epoch's end. The busiest is {bottleneck}"
    elif busiest.busy < advice.SATURATED:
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
        *([forecast.mode_reason] if forecast.mode_reason else []),
        f"Examples a second: {_rate(forecast.examples_per_second)}",
        *_speedup_lines(forecast),
        *_epoch_lines(forecast),
        f"Bottleneck: {bottleneck}",
        f"Staleness: mean {forecast.staleness_mean:.1f}, max {forecast.staleness_max:.1f} reference batches",
        *advice.on_the_job(forecast),
        "",
        *table(servers),
        "",
        *table(workers),
    ]


def what_if_lines(forecast: Forecast) -> list[str]:
    modes = {forecast.mode, *(case.mode for case in forecast.what_if if case.mode)}
    rows = [_what_if_row(case, modes) for case in forecast.what_if]
    return ["", *table(rows), *advice.on_more_workers(forecast)]


def _speedup_lines(forecast: Forecast) -> list[str]:
    line = f"Speed-up: {speedup_text(forecast.speedup)} times as fast as its fastest worker alone"
    if forecast.speedup_at_equal_quality == forecast.speedup:
        return [line]
    return [
        line,
        f"At equal quality: roughly {speedup_text(forecast.speedup_at_equal_quality)} times. "
        "Local mode learns less from each example, so examples a second overstate its gain",
    ]


def _epoch_lines(forecast: Forecast) -> list[str]:
    epoch = forecast.epoch
    if epoch.end_seconds is None:
        return []
    return [
        f"Epoch: assumed to be {epoch.examples:,} examples (set by --steps). It takes {_rate(epoch.seconds)} s, "
        f"and its end {epoch.end_seconds / epoch.seconds:.0%} of that"
    ]


def _what_if_row(case: WhatIf, modes: Collection[str]) -> Row:
    """`modes` are those of all the cases, and of the cluster as it is."""
    row: dict[str, object] = {"one more": f"{case.role} in {case.group}"}
    if len(modes) > 1:
        row["mode"] = case.mode
    row["examples/s"] = case.examples_per_second and _rate(case.examples_per_second)
    row["speed-up"] = case.speedup and speedup_text(case.speedup)
    if "local" in modes:
        row["at equal quality"] = case.speedup_at_equal_quality and speedup_text(case.speedup_at_equal_quality)
    return row | {"gain": case.error or f"{case.gain:+z.1%}"}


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
