"""The benchmark of what each fault costs: `python -m benchmarks.faults [OPTION...]`."""

import argparse
import os
import signal
import time
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks import program
from benchmarks.errors import BenchmarkError
from benchmarks.faults import conditions
from tests.support import counting
from tests.support.commands import temporary_commands
from tests.support.counting_job import member, run

_EPOCHS = 16
_LIMITED_EPOCHS = 4  # in async mode on a limited link, where they take far longer
_COPIES, _SAVED = "--copies=2 --max-restarts=0", "--checkpoint-dir=saved --checkpoint-every=2"


class Case(NamedTuple):
    """A fault to measure: the job's flags, and which member gets which signal."""

    flags: str
    victim: str | None
    number: signal.Signals
    mended: str  # the event that ends the wait


CASES = {
    "None": Case("", None, signal.SIGCONT, ""),
    "None, with copies": Case(_COPIES, None, signal.SIGCONT, ""),
    "None, with a checkpoint every 2 s": Case(_SAVED, None, signal.SIGCONT, ""),
    "The chief is killed": Case("", "worker-0", signal.SIGKILL, "has died"),
    "A worker gets SIGTERM": Case("", "worker-1", signal.SIGTERM, "handed its examples back"),
    "A worker is paused": Case("", "worker-1", signal.SIGSTOP, "go to the others"),
    "A server is drained": Case("", "server-1", signal.SIGTERM, "is drained"),
    "The first server is drained": Case("", "server-0", signal.SIGTERM, "is drained"),
    "A server is killed, with copies": Case(_COPIES, "server-1", signal.SIGKILL, "each with a copy"),
    "The first server is killed, with copies": Case(_COPIES, "server-0", signal.SIGKILL, "each with a copy"),
    "A server is paused, with copies": Case(_COPIES, "server-1", signal.SIGSTOP, "each with a copy"),
    "The first server is paused, with copies": Case(_COPIES, "server-0", signal.SIGSTOP, "each with a copy"),
    "A server is killed, with checkpoints": Case(_SAVED, "server-1", signal.SIGKILL, "goes back"),
    "The first server is killed, with checkpoints": Case(_SAVED, "server-0", signal.SIGKILL, "goes back"),
}


def measure(case: Case, epochs: int, arrays: int) -> tuple[float, float, int, int]:
    """The longest time with no push anywhere, that until the fault was mended, updates undone, inexact examples."""
    with (
        temporary_commands() as commands,
        run(commands, f"--servers=3 --workers=3 {case.flags}", epochs, arrays) as job,
    ):
        job.training()
        time.sleep(2.5)
        before, start = job.training(), time.time()
        if case.victim:
            os.kill(member(before, case.victim)["pid"], case.number)
            job.event(case.mended, before)
        mended = time.time() - start
        time.sleep(1 if case.victim else 5)
        job.until(lambda: job.pushes()[-1] > start + mended, "a push")
        stall = max(later - earlier for earlier, later in pairwise(job.pushes()) if later > start)
        report, counts = job.finish()
    if len(report["epochs"]) != epochs:
        raise BenchmarkError(f"The report has {len(report['epochs'])} of {epochs} epochs.")
    undone = report["checkpoints"]["undone_updates"] if report["checkpoints"] else 0
    return stall, mended, undone, counting.assert_counted_as_reported(counts, report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1.0, help="of weights")
    parser.add_argument("--repeats", type=int, default=3, help="of each case, of which the median is shown")
    conditions.add_mode(parser)
    conditions.add_rate(parser)
    options = parser.parse_args()
    conditions.set_up(options.mode, options.megabits)
    epochs = _LIMITED_EPOCHS if options.megabits and options.mode == "async" else _EPOCHS
    arrays = max(counting.ARRAYS, round(options.megabytes * 2**20 / 4 / counting.EXAMPLES))
    print("| Fault | Longest stall | Mended after | Updates trained again | Inexact examples |\n" + "| --- " * 5 + "|")
    for name, case in CASES.items():
        runs = [measure(case, epochs, arrays) for _ in range(options.repeats)]
        stall, mended, undone, inexact = map(median, zip(*runs, strict=True))
        after = f"{mended:.1f} s" if case.victim else ""
        print(f"| {name} | {stall:.2f} s | {after} | {undone:g} | {inexact:g} |", flush=True)


if __name__ == "__main__":
    program.run(main)
