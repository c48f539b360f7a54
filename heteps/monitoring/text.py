"""A status or a plan as text for a terminal. The HTML report words its figures with the same functions."""

import textwrap
from collections.abc import Callable, Mapping, Sequence

from heteps.config.printable import printable
from heteps.config.units import show_bandwidth, show_bytes
from heteps.monitoring.verdict import verdict
from heteps.protocol.status import PHASES, STEP_PHASES, EpochStatus, PlannedServer, PlanPreview, Status

Row = Mapping[str, object]  # cells, by the heading of their column

_EVENTS_SHOWN = 5
_LEAST_SHOWN = 0.005  # of a worker's time, for a phase outside the step to get a column
_SPARE = ("pid", "pushes", "examples", "address", "link", "other", "waiting")  # a narrow terminal loses them in turn


def table(rows: Sequence[Row], width: int | None = None) -> list[str]:
    """Aligned columns under their headings. Spare columns are dropped while the table is wider than `width`."""
    columns = {head: [head, *(_cell(row[head]) for row in rows)] for head in (rows[0] if rows else ())}
    widths = {head: max(map(len, cells)) for head, cells in columns.items()}

    def lines() -> list[str]:
        padded = ([cell.ljust(widths[head]) for cell in cells] for head, cells in columns.items())
        return ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]

    for spare in _SPARE:
        if width and max(map(len, lines()), default=0) > width:
            columns.pop(spare, None)
    return lines()


def plan_lines(plan: Status | PlanPreview) -> list[str]:
    servers = [server for server in plan.servers if server.reason]
    total = sum(server.weight_bytes for server in servers)
    has_tables = any(server.table_share is not None for server in servers)
    rows = [
        {
            "server": server.name,
            "device": server.device,
            "part": f"{server.weight_bytes / (total or 1):.1%}",
            **({"rows": _shown(server.table_share, "{:.1%}".format)} if has_tables else {}),
            "holds": show_bytes(server.bytes),
            "buffers": show_bytes(server.buffer_bytes),
            "why": reason_text(server),
        }
        for server in servers
    ]
    reference = f", reference batch {plan.reference_batch}" if plan.reference_batch else ""
    return [
        f"Plan for {printable(plan.name)}: {show_bytes(total)} of weights{reference}",
        *table(rows),
        *table([{"worker": worker.name, "batch": worker.batch_size} for worker in plan.workers]),
    ]


def status_lines(status: Status, width: int | None = None) -> list[str]:
    """The whole status. What matters most comes first, since `--watch` shows one screen."""
    detail = status.error or (status.waiting_for and f"waiting for {status.waiting_for}")
    lines = [f"{status.name}: {status.state}" + (f", {detail}" if detail else ""), *map(epoch_line, status.epochs[-1:])]
    if status.state != "starting":
        lines += _wrapped(status.mode_reason or f"Mode: {status.mode}", width)
    for part in (
        finding_lines(status, width),
        _server_lines(status, width),
        table([{"table": t.name, "rows": f"{t.rows:,}", "holds": show_bytes(t.bytes)} for t in status.tables]),
        worker_lines(status, width),
        [f"At {event.seconds:.1f} s: {event.text}" for event in status.events[-_EVENTS_SHOWN:]],
    ):
        if part:
            lines += ["", *part]
    return lines


def finding_lines(status: Status, width: int | None = None) -> list[str]:
    """The bottleneck, and then the speed-up."""
    texts = [text for found in (status.bottleneck, verdict(status)) if found for text in found.text.split("\n")]
    return [line for text in texts for line in _wrapped(text, width)]


def worker_lines(status: Status, width: int | None = None) -> list[str]:
    workers = status.workers
    phases = [p for p in PHASES if p in STEP_PHASES or any(worker.share(p) >= _LEAST_SHOWN for worker in workers)]
    rows = [
        {
            "worker": worker.name,
            "state": worker.state + (", slow" if worker.slowdown else ""),
            "pid": worker.pid,
            "device": worker.pid and devices_text(worker.devices),
            "batch": worker.batch_size,
            "examples": worker.examples,
            "pushes": worker.pushes,
            "rate": _shown(worker.rate, rate_text),
            "staleness": f"{worker.staleness_mean:.1f} / {worker.staleness_max:.1f}",
            **{phase: _shown((worker.time or {}).get(phase), "{:.0%}".format) for phase in phases},
            "link": ",".join(sorted(set(worker.links.values()))),
        }
        for worker in workers
    ]
    return table(rows, width)


def _server_lines(status: Status, width: int | None) -> list[str]:
    rows = [
        {
            "server": server.name,
            "state": server.state + (", coordinates" if server.name == status.coordinator else ""),
            "pid": server.pid,
            "address": server.address,
            "device": server.device,
            "holds": show_bytes(server.bytes),
            **({"tables": show_bytes(server.table_bytes)} if status.tables else {}),
            "in": server.traffic and traffic_text(server.traffic.received),
            "out": server.traffic and traffic_text(server.traffic.sent),
            "load": _shown(server.load, "{:.0%}".format),
        }
        for server in status.servers
    ]
    return table(rows, width)


def epoch_line(epoch: EpochStatus) -> str:
    rate = epoch.examples / max(epoch.seconds, 1e-3)
    size = "" if epoch.size is None else f"/{epoch.size:,}"
    done = f"{epoch.examples:,}{size} examples  {epoch.seconds:.1f} s  {rate:,.0f}/s"
    if epoch.settled and not epoch.examples:  # a loop of the script's has only evaluated
        done = f"no training  {epoch.seconds:.1f} s"
    return f"{epoch_name(epoch)}  {done}  {logs_text(epoch.logs)}".rstrip()


def epoch_name(epoch: EpochStatus) -> str:
    return f"Epoch {epoch.epoch}" + (f"/{epoch.epochs}" if epoch.epochs else "")


def logs_text(logs: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in logs.items() if isinstance(value, float))


def devices_text(devices: Mapping[str, Sequence[str]] | None) -> str:
    return " ".join(f"{kind}:{','.join(ids)}" for kind, ids in (devices or {}).items()) or "cpu"


def rate_text(examples_a_second: float) -> str:
    return f"{examples_a_second:,.{0 if examples_a_second >= 10 or not examples_a_second else 2}f}/s"


def reason_text(server: PlannedServer) -> str:
    """Why a server holds what it does. The plan's own reason may call one with only rows or a backup unused."""
    use = "only rows:" if server.table_share else "only a copy:" if server.bytes else "unused:"
    reason = server.reason.replace("unused:", use)
    backup = f"; copy on {server.copy_on}" if server.copy_on else ""
    return (reason or "-") + backup


def traffic_text(bytes_a_second: float) -> str:
    """Traffic in bits a second, the unit of a server's `bandwidth`."""
    return show_bandwidth(float(f"{8 * bytes_a_second:.3g}"))


def _wrapped(text: str, width: int | None) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False) if width else [text]


def _shown(value: float | None, show: Callable[[float], str]) -> str | None:
    return None if value is None else show(value)


def _cell(value: object) -> str:
    return "-" if value in (None, "") else str(value)
