"""The course of `heteps run`: start a cluster on this machine, watch it, stop it, and say how it went."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from heteps import settings
from heteps.cluster import Cluster
from heteps.errors import HetepsError
from heteps.launch import environment, report, tables
from heteps.launch.display import Display
from heteps.launch.fleet import Fleet
from heteps.launch.outcome import Outcome
from heteps.message import Header

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 5.0
_LEAST_START_SECONDS = 30.0  # imports from a cold disk may outlast a short timeout


def run(cluster: Cluster, script: Sequence[str], timeout: float, to: Path | None) -> int:
    """Run `script` on every worker, and return the exit code."""
    environment.check_local(cluster)
    settings.link()
    signals: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, lambda got, _: signals.append(got)))
        stack.enter_context(environment.job_token())
        display = stack.enter_context(Display(timeout))
        with Fleet(cluster, timeout, display) as fleet:
            job = _Job(fleet, display, timeout, signals)
            outcome = job.start(cluster, script) or job.watch()
            if outcome:
                job.abort(outcome)
            status = fleet.last_status() or job.status
        if status and outcome:
            status |= {"state": "failed", "error": outcome.reason}
        _conclude(display, status, outcome)
        if to and status:
            report.write(to, status)
    return outcome.code if outcome else 0


def _conclude(display: Display, status: Header, outcome: Outcome | None) -> None:
    if status:
        display.update(status)
    if outcome:
        display.warn(f"heteps: {outcome.text}")
    elif any(worker["pid"] for worker in status["workers"]):
        display.say("\n".join(tables.worker_lines(status)))
    else:
        display.warn("heteps: no worker joined the job. Does the script make a heteps.Strategy or Client?")


class _Job:
    """`start` and `watch` return an outcome only if the job must end early."""

    def __init__(self, fleet: Fleet, display: Display, timeout: float, signals: Sequence[int]) -> None:
        self.status: Header = {}
        self._fleet, self._display, self._timeout, self._signals = fleet, display, timeout, signals

    def start(self, cluster: Cluster, script: Sequence[str]) -> Outcome | None:
        fleet = self._fleet
        for remark in environment.remarks(cluster):
            self._display.warn(f"heteps: {remark}")
        fleet.start_first()
        seconds = max(self._timeout, _LEAST_START_SECONDS)
        if not _until(lambda: fleet.address or self._signals or fleet.failures(), seconds):
            raise HetepsError(f"{fleet.servers[0].name} has not started in {seconds:g} s. Raise --timeout.")
        if outcome := self._trouble():
            return outcome
        counts = f"{len(cluster.server_members)} server(s), {len(cluster.worker_members)} worker(s)"
        self._display.say(f"Job {cluster.name} at {fleet.address}: {counts}")
        fleet.start_others(script)
        return None

    def watch(self) -> Outcome | None:
        """Until every member has ended. The coordinator has the deadlines of a job that is under way."""
        fleet = self._fleet
        busy = time.monotonic()
        while True:
            running = [process for process in (*fleet.workers, *fleet.servers) if not process.ended]
            if (outcome := self._trouble()) or not running:
                return outcome
            for worker in fleet.workers:
                if worker not in running:
                    fleet.excuse(worker)
            self._refresh()
            if any(worker in running for worker in fleet.workers) or self._has_guests():
                busy = time.monotonic()
            elif time.monotonic() - busy > self._timeout:
                reason = f"{running[0].name} has not answered for {self._timeout:g} s. Run the job again."
                return Outcome(1, reason, reason)
            time.sleep(_POLL_SECONDS)

    def abort(self, outcome: Outcome) -> None:
        """Give the workers time to end, and the first server time to write its report."""
        fleet = self._fleet
        if not fleet.workers:
            return
        for worker in fleet.workers:
            worker.signal(signal.SIGTERM)
        for process in (*fleet.workers, *fleet.servers):
            process.signal(signal.SIGCONT)
        _until(lambda: not fleet.servers[0].paused, _GRACE_SECONDS)
        fleet.ask({"op": "abort", "reason": outcome.reason})
        _until(lambda: all(worker.ended for worker in fleet.workers), _GRACE_SECONDS)
        for worker in fleet.workers:
            fleet.excuse(worker)
        _until(lambda: fleet.servers[0].ended, _GRACE_SECONDS)

    def _trouble(self) -> Outcome | None:
        if self._signals:
            return Outcome.of_signal(self._signals[0])
        if not self._fleet.failures():
            return None
        # The member at fault may still be on its way out, while those that heard of it have gone.
        _until(lambda: self._signals or self._cause_known(), _GRACE_SECONDS)
        return Outcome.of_failures(self._fleet.failures().values()) if self._fleet.failures() else None

    def _cause_known(self) -> bool:
        certain = (process.ended and not failure.doubt for process, failure in self._fleet.failures().items())
        return any(certain) or all(worker.ended or worker.paused for worker in self._fleet.workers)

    def _has_guests(self) -> bool:
        """Whether a worker that was started by hand is still in the job."""
        own = {worker.name for worker in self._fleet.workers}
        return any(w["state"] == "joined" and w["name"] not in own for w in self.status.get("workers", ()))

    def _refresh(self) -> None:
        known = self.status.get("epochs", [])[: self._display.epochs_shown]
        if reply := self._fleet.ask({"op": "status", "epochs_from": len(known)}):
            self.status = reply["status"] | {"epochs": known + reply["status"]["epochs"]}
            self._display.update(self.status)


def _until(done: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
