"""Hosts behind slow links, as network namespaces, and the servers of a job on them."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from tests.support import namespaces
from tests.support.commands import Command, Commands, temporary_commands

_PORT = 7070  # nothing else is in the namespace
_QUEUE = "50ms"  # the longest that a packet waits, in each direction
_LEAST_BURST_BYTES = 3200  # two packets
_BURST_SECONDS = 5e-4  # a fast link would not reach its rate with less


class Job:
    """A job with a server on each of some hosts. It is told how many members there are, and nothing about them."""

    def __init__(
        self, commands: Commands, hosts: Sequence[namespaces.Machine], servers: Sequence[int], workers: int
    ) -> None:
        self.commands, self._hosts = commands, hosts
        first = f"{hosts[servers[0]].address}:{_PORT}"
        self._env = {"HETEPS_ADDRESS": first, "HETEPS_TOKEN": secrets.token_hex(16)}
        sizes = [f"--servers={len(servers)}", f"--workers={workers}", "--report=report.json"]
        for number in servers:
            options = [f"--name=server-{number}", f"--listen={hosts[number].address}:{_PORT}", "--linger=0"]
            role = sizes if number == servers[0] else [f"--join={first}"]
            commands.heteps("server", *options, *role, env=self._env, inside=hosts[number].inside)

    def start_worker(self, number: int, *arguments: str, env: dict[str, str] | None = None) -> Command:
        """Run Python with these arguments on the host of that number."""
        env = self._env | {"HETEPS_NAME": f"worker-{number}"} | (env or {})
        return self.commands.python(*arguments, env=env, inside=self._hosts[number].inside)

    def finish(self, seconds: float | None = None) -> dict[str, Any]:
        """Wait for every member to succeed. Returns the job's report."""
        for command in reversed(self.commands.started):
            command.succeed(seconds)
        report: dict[str, Any] = json.loads((self.commands.folder / "report.json").read_text())
        return report


@contextmanager
def job(rates: Sequence[float | None], servers: Sequence[int], workers: int) -> Iterator[Job]:
    """A job on hosts that are `linked` at these rates. `servers` are numbers of hosts."""
    with linked(rates) as hosts, temporary_commands() as commands:
        yield Job(commands, hosts, servers, workers)


@contextmanager
def linked(rates: Sequence[float | None]) -> Iterator[list[namespaces.Machine]]:
    """A host for each rate, whose link carries so many bits a second each way."""
    with closing(namespaces.Switch()) as switch:
        hosts = [switch.add(f"host-{number}") for number in range(len(rates))]
        for host, rate in zip(hosts, rates, strict=True):
            # Cubic is Linux's default, and this machine may have another.
            route = f"{namespaces.NETWORK} dev card proto kernel scope link src {host.address}"
            namespaces.configure(f"ip route change {route} congctl cubic", host.inside)
            if rate:
                _limit(host, rate)
        yield hosts


def _limit(host: namespaces.Machine, rate: float) -> None:
    burst = max(_LEAST_BURST_BYTES, rate / 8 * _BURST_SECONDS)
    limit = f"root tbf rate {rate:.0f}bit burst {burst:.0f} latency {_QUEUE}"
    namespaces.configure(f"tc qdisc add dev {host.port} {limit}")
    namespaces.configure(f"tc qdisc add dev card {limit}", host.inside)
