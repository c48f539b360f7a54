"""Jobs on full, slow links: no healthy member may be lost, a dead one must be, and a drain must be short.

Run it as `python -m benchmarks.faults.thin_link [--mode local] [CASE...]`. Each server has a network namespace,
whose link is limited in both directions. Every TCP starts as Reno, which fills any queue.
"""

import argparse
import os
import secrets
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from benchmarks import program
from benchmarks.errors import BenchmarkError
from benchmarks.faults import conditions
from tests.support import counting, namespaces
from tests.support.commands import Commands, temporary_commands
from tests.support.counting_job import CountingJob, member

_WATCHED_SECONDS = 60
_ALARMS = ("without it", "now coordinates", "has not answered")
# Somebody else's download and upload, over one connection.
_OTHER_TRAFFIC = """
import socket, sys, threading, time
listens, address = sys.argv[1] == "listen", (sys.argv[2], 7000)
time.sleep(0 if listens else 1)
link = socket.create_server(address).accept()[0] if listens else socket.create_connection(address)
def read():
    while link.recv(1 << 16): pass
threading.Thread(target=read, daemon=True).start()
end = time.monotonic() + 300
while time.monotonic() < end: link.sendall(bytes(1 << 16))
"""


class Network(NamedTuple):
    """The servers' links."""

    megabits: int
    queue: str  # the longest that a packet waits, in each direction


@contextmanager
def _job(
    network: Network, servers: int, workers: int, megabytes: float, *flags: str
) -> Iterator[tuple[CountingJob, Commands, Sequence[namespaces.Machine]]]:
    with closing(namespaces.Switch()) as switch, temporary_commands() as commands:
        *machines, fast = [switch.add(f"machine-{number}") for number in range(servers + 1)]
        limit = f"root tbf rate {network.megabits}mbit burst 128k latency {network.queue}"
        for machine in machines:
            namespaces.configure(f"tc qdisc add dev {machine.port} {limit}")
            namespaces.configure(f"tc qdisc add dev card {limit}", machine.inside)
        for machine in (*machines, fast):
            reno = "echo reno > /proc/sys/net/ipv4/tcp_congestion_control"
            commands.start("sh", "-c", reno, inside=machine.inside).succeed()
        first = f"{machines[0].address}:7070"
        os.environ |= {"HETEPS_TOKEN": secrets.token_hex(16), "HETEPS_ADDRESS": first}
        started = []
        for number, machine in enumerate(machines):
            role = [f"--join={first}"] if number else [f"--servers={servers}", f"--workers={workers}", *flags]
            options = [f"--name=server-{number}", f"--listen={machine.address}:7070", *role]
            started.append(commands.heteps("server", *options, inside=machine.inside))
        arrays = str(round(megabytes * 1e6 / 4 / counting.EXAMPLES))
        for number in range(workers):
            commands.python(
                counting.SCRIPT, "9999", arrays, env={"HETEPS_NAME": f"worker-{number}"}, inside=fast.inside
            )
        with closing(CountingJob(commands.folder, started[0], [first])) as job:
            job.command.until(lambda: len(job.pushes()) >= workers, "its first pushes", seconds=300)
            yield job, commands, [*machines, fast]


def _watch(job: CountingJob, victim: str) -> str:
    """Let the job train, and then stop one member."""
    pushes = len(job.pushes())
    time.sleep(_WATCHED_SECONDS)
    pushes, before = len(job.pushes()) - pushes, job.status()
    if alarms := [event["text"] for event in before["events"] if any(word in event["text"] for word in _ALARMS)]:
        raise BenchmarkError(f"Healthy members were lost: {alarms}")
    os.kill(member(before, victim)["pid"], signal.SIGSTOP)
    stopped = time.monotonic()
    job.command.expect(f"{victim} has (stopped answering|not answered)")
    seconds = time.monotonic() - stopped
    return f"{pushes} pushes in {_WATCHED_SECONDS} s, nobody lost. A stopped {victim} is lost after {seconds:.1f} s."


def copies() -> str:
    """3 servers with backups at 20 Mbit/s with queues of 1 s, 3 workers, 10 MB"""
    with _job(Network(20, "1s"), 3, 3, 10, "--copies=2") as (job, _, _):
        return _watch(job, "server-1")


def shared() -> str:
    """The same with 2 MB, while other traffic keeps every queue full"""
    with _job(Network(20, "1s"), 3, 3, 2, "--copies=2") as (job, commands, (*machines, fast)):
        for machine in machines:
            commands.python("-c", _OTHER_TRAFFIC, "listen", machine.address, inside=machine.inside)
            commands.python("-c", _OTHER_TRAFFIC, "connect", machine.address, inside=fast.inside)
        return _watch(job, "server-1")


def crowd() -> str:
    """1 server at 20 Mbit/s with queues of 1 s, 24 workers, 2 MB"""
    with _job(Network(20, "1s"), 1, 24, 2) as (job, _, _):
        return _watch(job, "worker-5")


def drain() -> str:
    """2 servers at 100 Mbit/s, 6 workers, 25 MB, and one server is drained"""
    with _job(Network(100, "50ms"), 2, 6, 25) as (job, _, _):
        time.sleep(2)
        seconds = member(job.status(), "server-1")["bytes"] * 8 / 100e6
        job.signal("server-1", signal.SIGTERM)
        event = job.command.expect(r"The pushes under way.*held for .* s\.")[0]
        return f"{event} Its weights and optimizer state need {seconds:.2f} s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    conditions.add_mode(parser)
    options = parser.parse_args()
    namespaces.enter()
    conditions.set_up(options.mode)
    cases = {case.__name__: case for case in (copies, shared, crowd, drain)}
    if unknown := set(options.cases) - cases.keys():
        raise BenchmarkError(f"There is no case {unknown.pop()}. Choose from: {', '.join(cases)}.")
    for name in options.cases or cases:
        print(f"{cases[name].__doc__}: {cases[name]()}", flush=True)


if __name__ == "__main__":
    program.run(main)
