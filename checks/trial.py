"""One job of a check on an engine, and whether it has trained exactly."""

import json
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tests.support import counting, counting_loops
from tests.support.commands import Command, Commands, until
from tests.support.counting import EPOCHS
from tests.support.errors import HarnessError

DEADLINE = 300.0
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
    """A folder that holds the counting script as `train.py` and LAB as `lab.yaml`, and the commands run in it."""

    def __init__(self, home: Path, title: str) -> None:
        self.folder, self._home, self._title = Path(tempfile.mkdtemp(dir=home)), home, title
        self._commands, self._since = Commands(self.folder), time.monotonic()
        shutil.copy(counting.SCRIPT, self.folder / "train.py")
        (self.folder / "lab.yaml").write_text(LAB)

    def start(self, line: str, inside: Sequence[str] = ()) -> Command:
        """Start a line of bash."""
        return self._commands.start("bash", "-c", line, inside=inside)

    def until(self, found: Callable[[], object], what: str) -> None:
        """Wait for something, unless a command fails first."""

        def found_in_time() -> object:
            self.require(not any(each.process.poll() for each in self._commands.started), "a command has failed")
            return found()

        until(found_in_time, lambda: self._explained(f"it has not shown {what}"), DEADLINE, every=0.2)

    def expect(self, pattern: str, count: int) -> None:
        """Wait for so many files that match."""
        self.until(lambda: len(list(self.folder.glob(pattern))) >= count, f"{count} of {pattern}")

    def pid_in_training(self, name: str, workers: int) -> int:
        """Wait until so many workers have pushed. Returns the process id of the one called `name`."""
        self.until(lambda: sum(path.stat().st_size > 0 for path in self.folder.glob("*.pushes")) >= workers, "pushes")
        return int(counting.starts(self.folder)[name][-1]["pid"])

    def wait(self, *, last: bool = False, succeeds: bool = True) -> None:
        """Wait for the end of every command, or only of the last."""
        for command in self._commands.started[-1 if last else 0 :]:
            code = command.wait(DEADLINE)
            self.require((code == 0) == succeeds, f"`{command.process.args!r}` has ended with {code}")

    def trained(self, workers: int, epochs: int = EPOCHS) -> list[dict[str, Any]]:
        """Require that so many workers pushed and finished, with exact counts. Returns their last starts, by rank."""
        starts = counting.starts(self.folder)
        finished = [name for name in starts if (self.folder / f"{name}.counts.npy").exists()]
        self.require(len(finished) == workers, f"{len(finished)} workers have finished, not {workers}")
        self.require(all(counting.push_times(self.folder, name) for name in finished), "a worker has never pushed")
        counting.assert_counted(counting.final_counts(self.folder), epochs)
        self.require(not list(self._home.glob(".local/state/heteps/*")), "the first server has left its file behind")
        return sorted((starts[name][-1] for name in finished), key=lambda start: start["rank"])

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
            raise HarnessError(self._explained(problem))

    def passed(self) -> None:
        print(f"ok  {self._title} ({time.monotonic() - self._since:.0f} s)", flush=True)

    def _explained(self, problem: str) -> str:
        logs = sorted([*self.folder.glob("*.out"), *self.folder.glob("*.err")])
        return f"{self._title}: {problem}.\n" + "".join(f"--- {log.name}\n{log.read_text()[-3000:]}" for log in logs)


def train_in_each_framework(home: Path, launcher: str) -> None:
    """Run a PyTorch and a JAX script under a command that starts three tasks: a server and two workers."""
    for framework in counting_loops.FRAMEWORKS:
        trial = Trial(home, f"heteps.{framework}")
        trial.start(
            f"{launcher} heteps node --servers 1 --workers 2 {shlex.quote(counting_loops.SCRIPT)} {framework} ."
        )
        trial.wait()
        counting_loops.assert_counted(trial.folder, 2)
        trial.passed()
