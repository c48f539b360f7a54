"""The program that wrote `released` and `adapters`: `python -m tests.compatibility.record CHECKOUT`.

CHECKOUT is a folder with the released source, such as `git worktree add CHECKOUT 7501b2c` makes. Only `heteps` comes
from there. What is stored already is left as it is, so this only ever adds files.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import heteps
from tests.compatibility import ADAPTERS, RELEASED, jobs, long_job, seeded_runs, surface
from tests.support import counting
from tests.support.commands import ROOT, temporary_commands, until


def _keep_checkpoint(commands, target):
    """Kill a job that stands still, once a checkpoint has all that it did. Keep that one, and the journal."""
    time.sleep(5)
    commands.kill()
    newest = max((commands.folder / "saved").glob("checkpoint-*"))
    shutil.copytree(newest, target / newest.name)
    shutil.copy(newest.with_name("heteps.journal"), target)


def client_checkpoint(target):
    with temporary_commands() as commands:
        job = jobs.start(commands, "--servers=2", "--workers=2", *jobs.COUNTING)
        steps = counting.EXAMPLES // counting.BATCH
        until(lambda: len(counting.push_times(commands.folder)) > 1.4 * steps, job.__repr__)
        commands.write("pace", "999")
        _keep_checkpoint(commands, target)


def keras_checkpoint(kind, target):
    """A checkpoint from the middle of an epoch, and beside it the result of a job that nothing interrupted."""
    with temporary_commands() as commands:
        jobs.finish(commands, jobs.start(commands, jobs.KERAS_SCRIPT, kind))
        shutil.copy(commands.folder / "result.npz", target.with_suffix(".npz"))
        if kind == "tables":
            shutil.copy(commands.folder / "tables.keras", RELEASED)
    with temporary_commands() as commands:
        commands.write("hold", "")
        job = jobs.start(commands, jobs.KERAS_SCRIPT, kind)
        until((commands.folder / "held").exists, job.__repr__)
        _keep_checkpoint(commands, target)


def long_checkpoint(kind, target):
    """One from the second pass of `long_job.py`, and beside it the batches of a job that nothing interrupted."""
    with temporary_commands() as commands:
        jobs.finish(commands, jobs.start_long(commands, kind, HETEPS_SEED="7"))
        batches = (commands.folder / "batches.txt").read_text()
    with temporary_commands() as commands:
        commands.write("hold", f"{long_job.STEPS + 7} 0.4")
        job = jobs.start_long(commands, kind, HETEPS_SEED="7")
        job.until((commands.folder / "held").exists, "a worker that waits")
        assert batches.startswith((commands.folder / "batches.txt").read_text())
        _keep_checkpoint(commands, target)
    target.with_suffix(".txt").write_text(batches)


def report(target):
    """Of a job with a table, a loss and a worker's history."""
    with temporary_commands() as commands:
        jobs.finish(commands, jobs.start(commands, "--servers=2", "--workers=2", jobs.KERAS_SCRIPT, "tables"))
        shutil.copy(commands.folder / "report.json", target)


def plan(target):
    target.write_text(json.dumps(json.loads(surface.plan()), indent=2) + "\n")


def weights(run, target):
    np.savez(target, **run())


def facts(part, target):
    with temporary_commands() as commands:
        target.write_text("".join(f"{fact}\n" for fact in sorted(set(part(commands)))))


FILES = {
    "checkpoints/client": client_checkpoint,
    **{f"checkpoints/{kind}": partial(keras_checkpoint, kind) for kind in ("fit", "loop", "tables")},
    **{f"long/{kind}": partial(long_checkpoint, kind) for kind in ("client", "fit")},
    "report.json": report,
    "plan.json": plan,
    **{f"weights/{name}.npz": partial(weights, run) for name, run in seeded_runs.RUNS.items()},
    **{f"surface/{name}.txt": partial(facts, part) for name, part in surface.PARTS.items()},
}
ADAPTER_FILES = {f"long/{kind}": partial(long_checkpoint, kind) for kind in ("loader", "torch", "jax")}


def main(checkout):
    package = Path(checkout, "heteps").resolve(strict=True)
    if Path(heteps.__file__).resolve().parent != package:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "heteps").symlink_to(package)
            path = os.pathsep.join([folder, str(ROOT)])
            again = [sys.executable, "-P", "-m", __spec__.name, checkout]
            sys.exit(os.spawnve(os.P_WAIT, again[0], again, os.environ | {"PYTHONPATH": path, "NO_GCE_CHECK": "true"}))
    stored, files = (ADAPTERS, ADAPTER_FILES) if (package / "torch.py").exists() else (RELEASED, FILES)
    for name, write in files.items():
        if not (target := stored / name).exists():
            print(name, flush=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            write(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
