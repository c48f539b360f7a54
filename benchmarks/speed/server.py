"""The part `server`: what one server costs to start, to keep, and for each push."""

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.speed import heteps_job, pushers
from benchmarks.speed.pushers import Costs
from benchmarks.speed.results import Turns, aim, number, share, table
from benchmarks.speed.workloads import cores
from tests.support import forks

_MIB = 1 << 20
_SMALL, _LARGE = 100_000, 64_000_000  # parameters. The large model is far beyond any processor's cache
_ADAM_BYTES = 32  # for each parameter: it reads the gradient, the weight and two moments, and writes three and a reply
_CLIENTS = (4, 16, 64)
_VARIABLES = (10, 100, 1000)
_SIZES = (16_000_000, _LARGE, 250_000_000)
_HELD_WORKERS = 2


def measure(turns: Turns) -> str:
    seconds = turns.seconds / 3
    _push(_SMALL, 0.1)  # its kernels are now cached
    for _ in turns:
        _footprint(turns, seconds)
        for clients in _CLIENTS:
            costs, _ = _push(_SMALL, turns.seconds, clients=clients)
            turns.note(f"{clients} clients, server us", 1e6 * costs[0].server_seconds / sum(c.pushes for c in costs))
        for variables in _VARIABLES:
            (cost,), _ = _push(_SMALL, seconds, variables=variables)
            turns.note(f"{variables} variables, server us", 1e6 * cost.server_seconds / cost.pushes)
            (cost,), _ = _push(_SMALL, seconds, variables=variables, whole=True)
            turns.note(f"{variables} variables, whole us", 1e6 * cost.seconds / cost.pushes)
        for size in _SIZES:
            (cost,), _ = _push(size, seconds)
            turns.note(f"{size} parameters, ns each", 1e9 * cost.seconds / cost.pushes / size)
        (cost,), _ = _push(_LARGE, seconds, threads=1)
        turns.note("one thread, ns each", 1e9 * cost.seconds / cost.pushes / _LARGE)
        turns.note("memory GB/s", _memory_bandwidth(seconds / 2) / 1e9)
    return f"{_limits(turns)}\n\n{_scaling(turns)}"


def _footprint(turns: Turns, seconds: float) -> None:
    started = time.monotonic()
    (tiny,), _ = _push(16, 0.1)
    turns.note("start s", tiny.first_applied - started)
    turns.note("idle MiB", tiny.resident / _MIB)
    costs, report = _push(_LARGE, seconds, clients=_HELD_WORKERS, link="socket")
    (server,) = report["servers"]
    turns.note("held over state", (costs[0].peak - server["buffer_bytes"]) / server["bytes"])


def _limits(turns: Turns) -> str:
    each, memory = turns[f"{_LARGE} parameters, ns each"], turns["memory GB/s"]
    start, idle, held = turns["start s"], turns["idle MiB"], turns["held over state"]
    many = turns[f"{_VARIABLES[-1]} variables, whole us"] / turns[f"{_VARIABLES[0]} variables, whole us"]
    rows = [
        ["From its command to the first applied push", aim(f"{start:.2f} s", "2 s", start < 2)],
        ["Resident memory, with a tiny model", aim(f"{idle:.0f} MiB", "200 MiB", idle < 200)],
        [
            "Peak resident memory less the plan's buffers, over weights and state",
            aim(f"{held:.2f}x", "1.3x", held <= 1.3),
        ],
        [
            f"Adam moves {_ADAM_BYTES / each:.1f} GB/s, of the memory's {memory:.1f}",
            share(_ADAM_BYTES / each / memory, 0.6),
        ],
        [f"One push on {cores()} cores, against one core", f"{turns['one thread, ns each'] / each:.2f}x as fast"],
        [
            f"A client's push of {_VARIABLES[-1]:,} variables, over {_VARIABLES[0]}",
            aim(f"{many:.2f}x", "2x", many <= 2),
        ],
    ]
    return table(("A server", "Measured (aim)"), rows)


def _scaling(turns: Turns) -> str:
    def row(title: str, counts: tuple[int, ...], label: str) -> list[str]:
        return [title, " / ".join(f"{n:,}" for n in counts), " / ".join(number(turns[f"{n} {label}"]) for n in counts)]

    rows = [
        row("Server's processor time, µs, by clients", _CLIENTS, "clients, server us"),
        row("Server's processor time, µs, by variables", _VARIABLES, "variables, server us"),
        row("A whole `Client.push`, µs, by variables", _VARIABLES, "variables, whole us"),
        row("Time for each parameter, ns, by parameters", _SIZES, "parameters, ns each"),
    ]
    return table(("One push", "At", "Costs"), rows)


def _push(
    parameters: int,
    seconds: float,
    *,
    clients: int = 1,
    variables: int = 1,
    whole: bool = False,
    link: str = "shm",
    threads: int | None = None,
) -> tuple[list[Costs], dict[str, Any]]:
    env = {"HETEPS_LINK": link, "OMP_NUM_THREADS": str(threads or cores())}
    with heteps_job.job({"server": {}}, {"client": {"replicas": clients}}, env) as job:
        return job.work(
            partial(pushers.push, job.servers[0].process.pid, parameters, variables, seconds, whole), seconds
        )


def _memory_bandwidth(seconds: float) -> float:
    task = partial(pushers.memory_bandwidth, 8 * _LARGE, seconds)
    with TemporaryDirectory(prefix="heteps-speed-") as folder, forks.forked("memory", task, {}, Path(folder)) as fork:
        return float(forks.results([fork], seconds)[0])
