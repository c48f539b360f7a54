"""The processes of a run: a peer's workers, one machine's script, or that script as a job of heteps."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.errors import BenchmarkError
from benchmarks.network import hosts
from benchmarks.peers.fleets import Fleet
from benchmarks.peers.training import DiLoCo, Outcome, PeerTraining, ScriptTraining
from benchmarks.peers.workloads import WORKLOADS
from tests.support.commands import ROOT, Command, Commands, temporary_commands, until

TORCHFT = ROOT / "build" / "torchft"
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
_PEER_ENVIRONMENT = _ENVIRONMENT | {"PYTHONPATH": f"{ROOT}:{TORCHFT}", "TORCHFT_USE_OTEL": "false", "RUST_LOG": "error"}
# For what is not timed. Each command has a session, and where Linux schedules those as groups, nice alone does nothing.
# Three groups at 5 weigh as much as one other program.
_NICE = ("sh", "-c", '{ echo 5 > /proc/self/autogroup; } 2> /dev/null; exec nice -n 19 "$@"', "sh")
_SECONDS = 3600  # far above what any run takes


class Workers:
    """A peer's worker processes, which train one run after another. Each has a prefix and an address on `device`."""

    def __init__(
        self, commands: Commands, places: Sequence[tuple[Sequence[str], str]], device: str, images: Path
    ) -> None:
        self._runs = 0
        self._workers = [
            commands.python(
                *("-m", "benchmarks.peers.worker", str(rank), str(len(places)), address, str(images)),
                env=_PEER_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": device},
                inside=inside,
                stdin=subprocess.PIPE,
            )
            for rank, (inside, address) in enumerate(places)
        ]

    def train(self, training: PeerTraining) -> Outcome:
        if isinstance(training.engine, DiLoCo) and not TORCHFT.is_dir():
            raise BenchmarkError(
                "DiLoCo needs torchft. Install it with "
                f"`pip install --no-deps --target {TORCHFT} -r benchmarks/peers/requirements.txt`."
            )
        self._runs += 1
        for worker in self._workers:
            assert worker.process.stdin
            worker.process.stdin.write(msgspec.json.encode(training) + b"\n")
            worker.process.stdin.flush()
        until(self._finished, lambda: f"Wanted the end of {training}. {self._workers[0]}", _SECONDS, every=0.1)
        return _outcome(self._workers[0])

    def _finished(self) -> bool:
        for worker in self._workers:
            if worker.process.poll() is not None:
                raise BenchmarkError(f"A worker has ended. {worker}")
        return all(worker.out.count("}\n") == self._runs for worker in self._workers)


@contextmanager
def on_loopback(workers: int, images: Path, nice: bool = True) -> Iterator[Workers]:
    with temporary_commands() as commands:
        yield Workers(commands, [(_NICE if nice else (), "127.0.0.1")] * workers, "lo", images)


@contextmanager
def on_hosts(fleet: Fleet, workload: str, images: Path) -> Iterator[Workers]:
    with hosts.linked(fleet.rates(workload)) as machines, temporary_commands() as commands:
        yield Workers(commands, [(machine.inside, machine.address) for machine in machines], "card", images)


def alone(training: ScriptTraining, images: Path) -> Outcome:
    with temporary_commands() as commands:
        script = commands.python(
            *_arguments(training, images), env=_ENVIRONMENT, inside=() if training.step_seconds else _NICE
        )
        script.succeed(_SECONDS)
        return _outcome(script)


def with_heteps(training: ScriptTraining, fleet: Fleet, images: Path) -> Outcome:
    """Train with a server and a worker on each host."""
    count = len(fleet.speeds)
    with hosts.job(fleet.rates(training.workload), range(count), count) as job:
        paced = (replace(training, step_seconds=seconds) for seconds in fleet.step_seconds)
        workers = [job.start_worker(n, *_arguments(each, images), env=_ENVIRONMENT) for n, each in enumerate(paced)]
        report, outcome = job.finish(_SECONDS), _outcome(workers[0])
    applied = [epoch["examples"] for epoch in report["epochs"]]
    if applied != (expected := [WORKLOADS[training.workload].examples] * training.epochs):
        raise BenchmarkError(f"The epochs applied {applied} examples, not {expected}.")
    return replace(outcome, mode=report["mode"])


def _arguments(training: ScriptTraining, images: Path) -> list[str]:
    return ["-m", "benchmarks.peers.script", msgspec.json.encode(training).decode(), str(images)]


def _outcome(script: Command) -> Outcome:
    return msgspec.json.decode(script.out.splitlines()[-1], type=Outcome)
