"""A soak test: random kills for a long time, after which the counts must be exact and memory flat.

`python -m benchmarks.faults.soak [OPTION...]`. One server and one worker are never killed, so that there are
processes in which a leak would add up.
"""

import argparse
import json
import os
import random
import signal
import time
from collections import Counter
from statistics import median

import psutil

from benchmarks import program
from benchmarks.errors import BenchmarkError
from benchmarks.faults import conditions
from tests.support.commands import temporary_commands
from tests.support.counting import assert_counted_as_reported
from tests.support.counting_job import CountingJob, Status, member, run

_FLAGS = "--servers=4 --workers=3 --copies=2 --max-restarts=10000 --checkpoint-dir=saved --checkpoint-every=5"
_SPARED = ("server-3", "worker-2")
_ARRAYS = 128  # a mebibyte of weights, so that one kept buffer for each fault would show
_FOREVER = 10**9
_GROWTH = 1.10


def _mended(job: CountingJob) -> None:
    def whole(status: Status) -> bool:
        there = all(each["state"] == "joined" for each in (*status["servers"], *status["workers"]))
        return there and status["copies"] == 2 and all(server["bytes"] for server in status["servers"])

    job.status(whole, "all its members")
    job.training()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    conditions.add_mode(parser)
    conditions.add_rate(parser)
    options = parser.parse_args()
    conditions.set_up(options.mode, options.megabits)
    chance, seconds = random.Random(options.seed), 60 * options.minutes
    kills: Counter[str] = Counter()
    with temporary_commands() as commands, run(commands, _FLAGS, _FOREVER, _ARRAYS) as job:
        status, end = job.training(), time.monotonic() + seconds
        watched = {name: psutil.Process(member(status, name)["pid"]) for name in _SPARED}
        watched["heteps run"] = psutil.Process(job.command.process.pid)
        samples: dict[str, list[tuple[float, int, int]]] = {name: [] for name in watched}
        victims = [m["name"] for m in (*status["servers"], *status["workers"]) if m["name"] not in _SPARED]
        while time.monotonic() < end:
            _mended(job)
            time.sleep(chance.uniform(0, 3))
            for name, process in watched.items():
                samples[name].append((process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()))
            victim, status = chance.choice(victims), job.status()
            kills["coordinator" if victim == status["coordinator"] else victim.partition("-")[0]] += 1
            os.kill(member(status, victim)["pid"], signal.SIGKILL)
            job.event(f"{victim} has started again", status)
        job.command.process.terminate()
        job.command.wait()
        report = json.loads((commands.folder / "report.json").read_text())
        with run(commands, _FLAGS, epochs := len(report["epochs"]), _ARRAYS) as resumed:  # to that epoch's end
            report, counts = resumed.finish()
    inexact = assert_counted_as_reported(counts, report)
    print(f"Kills: {dict(kills)}. All {epochs} epochs are whole, with {inexact} inexact examples.")
    print(
        "| Process | MiB, second quarter | MiB, last quarter | Threads | Open files |\n| --- | --- | --- | --- | --- |"
    )
    grown = []
    for name, series in samples.items():
        quarter = max(len(series) // 4, 1)
        early, late = (
            [*map(median, zip(*part, strict=True))] for part in (series[quarter:][:quarter], series[-quarter:])
        )
        print(
            f"| {name} | {early[0]:.0f} | {late[0]:.0f} | {early[1]:g} to {late[1]:g} | {early[2]:g} to {late[2]:g} |"
        )
        grown += [name] * (late[0] > _GROWTH * early[0])
    if grown:
        raise BenchmarkError(f"The memory of {', '.join(grown)} has grown by more than {_GROWTH - 1:.0%}.")


if __name__ == "__main__":
    program.run(main)
