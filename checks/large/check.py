"""`make large-check`: a tensor of over 2 GiB through whole jobs, and one of over 4 GiB through their parts."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from checks.large import values
from checks.large.parts import PARTS
from checks.large.values import OVER_2_GIB, OVER_4_GIB
from heteps.config.settings import LINK, LINKS
from tests.support.commands import ROOT, Command, Commands, temporary_commands
from tests.support.errors import HarnessError

DEADLINE = 600.0
TRAIN = [str(Path(__file__).with_name("train.py")), "w.npy"]
RUN = ["run", "--max-restarts", "0", "--report", "run.json"]
PATH = {"PYTHONPATH": str(ROOT)}
# One shard has the whole tensor. The third server only votes, and is too small for a new backup after the kill.
COPIES = """\
servers:
  voter: {memory: 1Mi, share: 1}
  primary: {memory: 20Gi, share: 1000000000}
  backup: {memory: 20Gi, share: 1}
"""


def job(link: str, commands: Commands) -> None:
    """Declare, push, pull and checkpoint. Then resume, do all that again, and export."""
    _write_tensor(commands)
    run = [*RUN, "--checkpoint-dir", "saved", "--checkpoint-every", "3600", *TRAIN]
    for resumed in range(2):
        report = _report(commands, commands.heteps(*run, "--resumed", str(resumed), env=PATH | {LINK: link}))
        _require(list(report["workers"][0]["links"].values()) == [link], "The worker has used another link", report)
        _require(bool(report["checkpoints"]["resumed_from"]) == resumed, "The job has not resumed", report)
        _require(not report["events"][resumed:], "The job has met a fault", report)
    _export(commands, OVER_2_GIB, steps=2)


def copies(commands: Commands) -> None:
    """Push, kill the primary, and pull from what was its backup."""
    _write_tensor(commands)
    cluster = commands.write("cluster.yaml", COPIES)
    run = commands.heteps(*RUN, "--cluster", cluster, "--copies", "2", *TRAIN, "--pull-after", "killed", env=PATH)
    run.until(lambda: "Pushed." in run.output, "a push", DEADLINE)
    (status := commands.heteps("status", run.address, "--json")).succeed()
    (primary,) = (server for server in json.loads(status.out)["servers"] if server["name"] == "primary-0")
    _require(primary["weight_bytes"] > 1 << 31, "The shard is not over 2 GiB", primary)
    os.kill(primary["pid"], signal.SIGKILL)
    commands.write("killed", "")
    _report(commands, run)


def local(commands: Commands) -> None:
    _write_tensor(commands)
    report = _report(commands, commands.heteps(*RUN, *TRAIN, "--mode", "local", env=PATH))
    _require(report["mode"] == "local" and not report["events"], "The job has met a fault", report)


def parts(commands: Commands) -> None:
    for part in PARTS:
        commands.python("-m", "checks.large.parts", part, env=PATH).succeed(DEADLINE)
    _export(commands, OVER_4_GIB, steps=0)


def _write_tensor(commands: Commands) -> None:
    """The worker maps this file, so that the tensor takes none of its memory."""
    values.fill(np.lib.format.open_memmap(commands.folder / "w.npy", "w+", np.float32, (OVER_2_GIB,)))


def _report(commands: Commands, run: Command) -> Any:
    run.succeed(DEADLINE)
    return json.loads((commands.folder / "run.json").read_text())


def _export(commands: Commands, count: int, steps: int) -> None:
    commands.heteps("export", "saved", "--output", "w.safetensors").succeed(DEADLINE)
    with safe_open(commands.folder / "w.safetensors", "numpy") as exported:
        values.require(exported.get_tensor("w"), count, steps, "The exported tensor")


def _require(holds: bool, problem: str, evidence: object) -> None:
    if not holds:
        raise HarnessError(f"{problem}: {json.dumps(evidence, indent=1)}")


def main() -> None:
    cases: dict[str, Callable[[Commands], None]] = {link: partial(job, link) for link in LINKS}
    cases |= {"copies": copies, "local": local, "parts": parts}
    if unknown := set(sys.argv[1:]) - cases.keys():
        sys.exit(f"There is no case {min(unknown)}. Choose from: {', '.join(cases)}.")
    for name in sys.argv[1:] or cases:
        since = time.monotonic()
        with temporary_commands() as commands:
            cases[name](commands)
        print(f"ok  {name} ({time.monotonic() - since:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
