"""Starts a cluster on this machine, watches it, and leaves nothing behind."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from heteps import settings
from heteps.address import Address
from heteps.cluster import Cluster
from heteps.errors import HetepsError
from heteps.launch import environment, report, tables
from heteps.launch.display import Display
from heteps.launch.process import Process
from heteps.links.control import Control
from heteps.message import Header

LISTENING = "heteps server listening on "
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 5.0


def run(cluster: Cluster, script: Sequence[str], timeout: float, to: Path | None) -> int:
    """Run `script` on every worker, and return the exit code."""
    environment.check_local(cluster)
    settings.link()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="heteps-")))
        lifeline, held = os.pipe()
        stack.callback(os.close, lifeline)
        stack.callback(os.close, held)
        display = stack.enter_context(Display(timeout))
        job = _LocalJob(cluster, timeout, folder, lifeline, display)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, job.interrupt))
        try:
            job.start(script)
            job.watch()
        finally:
            job.stop()
        code = job.conclude()
        if to and job.status:
            report.write(to, job.status)
        return code


class _LocalJob:
    def __init__(self, cluster: Cluster, timeout: float, folder: Path, lifeline: int, display: Display) -> None:
        self.status: Header = {}
        self._cluster, self._timeout, self._folder = cluster, timeout, folder
        self._lifeline, self._display = lifeline, display
        self._environments = environment.environments(cluster, timeout)
        self._servers: list[Process] = []
        self._workers: list[Process] = []
        self._address: str | None = None
        self._control: Control | None = None
        self._signal = 0
        self._failed: dict[Process, int] = {}  # those that ended badly by themselves, with their codes
        self._report = folder / "report.json"

    def interrupt(self, number: int, frame: object) -> None:
        self._signal = number

    def start(self, script: Sequence[str]) -> None:
        for remark in environment.remarks(self._cluster):
            self._display.warn(f"heteps: {remark}")
        first, *others = self._cluster.server_members
        copy = self._folder / "cluster.yaml"  # the user's file may be a pipe, which can be read only once
        copy.write_text(self._cluster.to_yaml(), encoding="utf-8")
        self._start_server(first, ["--cluster", str(copy), "--report", str(self._report)])
        self._until(lambda: bool(self._address or self._signal or self._servers[0].code is not None), self._timeout)
        if not self._address:
            if self._servers[0].code is None and not self._signal:
                raise HetepsError(f"{first} has not started in {self._timeout:g} s. Raise --timeout.")
            return
        self._control = Control("heteps run", Address.parse(self._address), _GRACE_SECONDS)
        counts = f"{1 + len(others)} server(s), {len(self._cluster.worker_members)} worker(s)"
        self._display.say(f"Job {self._cluster.name} at {self._address}: {counts}")
        for name in others:
            self._start_server(name, ["--join", self._address])
        for name in self._cluster.worker_members:
            self._environments[name][settings.ADDRESS] = self._address
            self._workers.append(self._start(name, script, self._display.say))

    def watch(self) -> None:
        """Until every worker has ended, or any member has ended badly."""
        running = list(self._workers)
        while not self._signal:
            ended = [worker for worker in running if worker.code == 0]
            self._failed = {p: code for p in (*self._workers, *self._servers) if (code := p.code)}
            if self._failed:
                return
            for worker in ended:
                running.remove(worker)
                self._ask({"op": "exited", "name": worker.name})
            if not running:
                return
            self._refresh()
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        if self._failed:
            # The member at fault may still be on its way out, while those that heard of it have gone.
            self._until(lambda: self._cause_known() or all(w.code is not None for w in self._workers), _GRACE_SECONDS)
            self._failed |= {p: code for p in (*self._workers, *self._servers) if (code := p.code)}
        if self._failed or any(worker.code is None for worker in self._workers) or not self._workers:
            self._ask({"op": "abort", "reason": self._headline()})
            for worker in self._workers:
                worker.signal(signal.SIGTERM)
            self._until(lambda: all(worker.code is not None for worker in self._workers), _GRACE_SECONDS)
            for worker in self._workers:
                self._ask({"op": "exited", "name": worker.name})
        elif self._servers:
            self._until(lambda: all(server.code is not None for server in self._servers), self._timeout, heed=True)
            self._failed = {server: code for server in self._servers if (code := server.code)}
        if self._control:
            self._until(lambda: self._servers[0].code is not None, _GRACE_SECONDS)
            self._control.close()
        for process in (*self._workers, *self._servers):
            process.reap()

    def conclude(self) -> int:
        with suppress(OSError):
            self.status = json.loads(self._report.read_text())
        if self.status:
            self._display.update(self.status)
        if self._signal or self._failed:
            note = self._cause().note if self._failed else None
            if note and not note["plain"]:
                self._display.warn(f"heteps: {self._cause().name} raised an exception:\n{note['text']}")
            else:
                self._display.warn(f"heteps: {self._headline()}")
            if self.status and self.status["state"] != "failed":
                self.status |= {"state": "failed", "error": self._headline()}
            code = self._failed[self._cause()] if self._failed else -self._signal
            return code if code > 0 else 128 - code
        if any(worker["pid"] for worker in self.status["workers"]):
            self._display.say("\n".join(tables.worker_lines(self.status)))
        else:
            self._display.warn("heteps: no worker joined the job. Does the script make a heteps.Strategy or Client?")
        return 0

    def _cause(self) -> Process:
        return min(self._failed, key=lambda process: (process.note or {"doubt": 0})["doubt"])

    def _cause_known(self) -> bool:
        return any(p.code and not (p.note or {}).get("doubt") for p in (*self._workers, *self._servers))

    def _headline(self) -> str:
        if not self._failed:
            return f"Stopped by {signal.Signals(self._signal).name}." if self._signal else "The launcher failed."
        cause = self._cause()
        code, note = self._failed[cause], cause.note
        if note:
            return str(note["text"] if note["plain"] else f"{cause.name} raised {note['text'].splitlines()[-1]}")
        how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"{cause.name} {how}, so the job has stopped."

    def _start_server(self, name: str, flags: Sequence[str]) -> None:
        def on_output(line: str) -> None:
            if line.startswith(LISTENING):
                self._address = self._address or line.removeprefix(LISTENING)

        self._servers.append(
            self._start(name, ["--server", f"--name={name}", "--listen=127.0.0.1:0", *flags], on_output)
        )

    def _start(self, name: str, command: Sequence[str], on_output: Callable[[str], None]) -> Process:
        def on_error(line: str) -> None:
            self._display.warn(f"[{name}] {line}")

        return Process(name, command, self._environments[name], self._folder, self._lifeline, on_output, on_error)

    def _refresh(self) -> None:
        if reply := self._ask({"op": "status", "epochs_from": (skipped := self._display.epochs_shown)}):
            self._display.update(reply["status"], skipped)

    def _ask(self, header: Header) -> Header:
        """The first server's process is watched too, so its silence needs no error of its own."""
        with suppress(HetepsError):
            if self._control and self._servers[0].code is None:
                return self._control.ask_once(header)
        return {}

    def _until(self, done: Callable[[], bool], seconds: float, *, heed: bool = False) -> None:
        """Wait, at most so long. With `heed`, a signal ends the wait too."""
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline and not (heed and self._signal):
            time.sleep(0.02)
