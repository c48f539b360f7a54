"""One job of a check: its folder, its commands, and whether it has trained exactly."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checks.hosts.sandbox import DEADLINE, fail, until

EPOCHS = 3
LAB = """\
name: lab
servers:
  big: {memory: 2Gi, bandwidth: 25Gbit}
  small: {memory: 1Gi, bandwidth: 10Gbit}
workers:
  new: {replicas: 2, batch_size: 20}
  old: {batch_size: 8}
"""


class Trial:
    def __init__(self, home: Path, title: str) -> None:
        self.folder, self._home, self._title = Path(tempfile.mkdtemp(dir=home)), home, title
        self._started: list[tuple[str, subprocess.Popen[bytes], Path]] = []
        self._since = time.monotonic()
        shutil.copy(Path(__file__).with_name("train.py"), self.folder)
        (self.folder / "lab.yaml").write_text(LAB)

    def start(self, line: str, inside: Sequence[str] = ()) -> Path:
        """A line of bash. Returns its log."""
        log = self.folder / f"{len(self._started)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*inside, "bash", "-c", line], cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        self._started.append((line, process, log))
        return log

    def expect(self, pattern: str, count: int) -> list[Path]:
        """Wait for so many files, unless a command fails first."""

        def found() -> bool:
            self.require(not any(process.poll() for _, process, _ in self._started), "a command has failed")
            return len(list(self.folder.glob(pattern))) >= count

        until(found, f"{count} of {pattern}")
        return sorted(self.folder.glob(pattern))

    def wait(self, *, last: bool = False, succeeds: bool = True) -> None:
        for line, process, _ in self._started[-1 if last else 0 :]:
            try:
                code = process.wait(DEADLINE)
            except subprocess.TimeoutExpired:
                self.require(False, f"`{line}` has not ended in {DEADLINE:g} s")
            self.require((code == 0) == succeeds, f"`{line}` has ended with {code}")

    def trained(self, workers: int, epochs: int = EPOCHS) -> list[dict[str, Any]]:
        """Every worker has pushed, and every example was applied once an epoch. Returns what each has seen, by rank."""
        seen = [json.loads(path.read_text()) for path in sorted(self.folder.glob("worker-*.json"))]
        self.require(len(seen) == workers, f"{len(seen)} workers have finished, not {workers}")
        for each in seen:
            exact = all(abs(count - epochs) < 0.01 for count in each["counts"])
            self.require(exact and each["pushes"], f"a worker has seen {each}")
        self.require(not list(self._home.glob(".local/state/heteps/*")), "the first server has left its file behind")
        return seen

    def lab(self) -> dict[str, Any]:
        """The report of a job on LAB, whose groups must have had their settings."""
        self.trained(3)
        report: dict[str, Any] = json.loads((self.folder / "run.json").read_text())
        sizes = {worker["name"]: worker["batch_size"] for worker in report["workers"]}
        self.require(sizes == {"new-0": 20, "new-1": 20, "old-0": 8}, f"the batch sizes are {sizes}")
        held = {server["name"]: server["weight_bytes"] for server in report["servers"]}
        self.require(list(held) == ["big-0", "small-0"] and held["big-0"] > held["small-0"] > 0, f"servers held {held}")
        return report

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            logs = [*self.folder.glob("*.log"), *self.folder.glob("*.out")]
            fail(f"{self._title}: {problem}.\n" + "".join(f"--- {log.name}\n{log.read_text()[-3000:]}" for log in logs))

    def passed(self) -> None:
        print(f"ok  {self._title} ({time.monotonic() - self._since:.0f} s)", flush=True)
