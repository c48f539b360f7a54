"""A plan or a status, as text for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from heteps.message import Header
from heteps.units import show_bytes

_EVENTS_SHOWN = 5


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell in (None, "") else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def plan_lines(plan: Header) -> list[str]:
    servers = [server for server in plan["servers"] if "reason" in server]
    total = sum(server["weight_bytes"] for server in servers)
    server_rows = [
        [
            s["name"],
            f"{s['weight_bytes'] / total:.1%}",
            *map(show_bytes, (s["bytes"], s["buffer_bytes"])),
            s["reason"] + (f"; copy on {s['copy_on']}" if s.get("copy_on") else ""),
        ]
        for s in servers
    ]
    return [
        f"Plan for {plan['name']}: {show_bytes(total)} of weights"
        + (f", reference batch {plan['reference_batch']}" if plan["reference_batch"] else ""),
        *table([["server", "part", "holds", "buffers", "why"], *server_rows]),
        *table([["worker", "batch"], *([w["name"], w["batch_size"]] for w in plan["workers"])]),
    ]


def worker_lines(status: Header) -> list[str]:
    rows = [
        [
            *(worker[key] for key in ("name", "state", "pid", "batch_size", "examples", "pushes")),
            f"{worker['staleness_mean']:.1f} / {worker['staleness_max']:.1f}",
            ",".join(sorted(set(worker["links"].values()))),
        ]
        for worker in status["workers"]
    ]
    return table([["worker", "state", "pid", "batch", "examples", "pushes", "staleness mean / max", "link"], *rows])


def status_lines(status: Header) -> list[str]:
    detail = status["error"] or (status["waiting_for"] and f"waiting for {status['waiting_for']}")
    servers = [[s["name"], s["state"], s["pid"], s["address"], show_bytes(s["bytes"])] for s in status["servers"]]
    return [
        f"{status['name']}: {status['state']}" + (f", {detail}" if detail else ""),
        *map(epoch_line, status["epochs"][-1:]),
        *table([["server", "state", "pid", "address", "holds"], *servers]),
        *(worker_lines(status) if status["workers"] else []),
        *(f"At {event['seconds']:.1f} s: {event['text']}" for event in status["events"][-_EVENTS_SHOWN:]),
    ]


def epoch_name(epoch: Header) -> str:
    return f"Epoch {epoch['epoch']}" + (f"/{epoch['epochs']}" if epoch["epochs"] else "")


def logs_text(logs: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in logs.items() if isinstance(value, float))


def epoch_line(epoch: Header) -> str:
    rate = epoch["examples"] / max(epoch["seconds"], 1e-3)
    size = "" if epoch["size"] is None else f"/{epoch['size']:,}"
    done = f"{epoch['examples']:,}{size} examples  {epoch['seconds']:.1f} s  {rate:,.0f}/s"
    return f"{epoch_name(epoch)}  {done}  {logs_text(epoch['logs'])}".rstrip()
