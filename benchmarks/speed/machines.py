"""Machines with slow network cards: namespaces on a bridge in the benchmark's own, each behind `tc tbf`."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.speed import isolation
from benchmarks.speed.errors import BenchmarkError

_NETWORK = "10.77.0"
_PACKET_BYTES = 9000
_DEADLINE_SECONDS = 30


class Machine(NamedTuple):
    host: str
    inside: list[str]  # what runs a command on it


@contextmanager
def limited(megabits: Sequence[int]) -> Iterator[list[Machine]]:
    """Each has so many megabits a second in each direction. This namespace, which has the workers, has no limit."""
    isolation.require()
    with ExitStack() as stack:
        isolation.configure(f"ip link add switch mtu {_PACKET_BYTES} type bridge")
        stack.callback(isolation.configure, "ip link delete switch")
        isolation.configure(f"ip address add {_NETWORK}.254/24 dev switch")
        isolation.configure("ip link set switch up")
        yield [_machine(stack, number, rate) for number, rate in enumerate(megabits, 1)]


def _machine(stack: ExitStack, number: int, megabits: int) -> Machine:
    # A name of its own, or placement would take the workers to share its card.
    command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname machine-{number} && exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        if time.monotonic() > deadline:
            raise BenchmarkError("`unshare` has made no namespace.")
        time.sleep(0.01)
    inside, port = ["nsenter", f"--target={holder.pid}", "--net", "--uts"], f"port{number}"
    isolation.configure(f"ip link add {port} type veth peer name card netns {holder.pid}")
    stack.callback(isolation.configure, f"ip link delete {port}")
    isolation.configure(f"ip link set {port} master switch")
    isolation.configure(f"ip address add {_NETWORK}.{number}/24 dev card", inside)
    isolation.configure("ip link set lo up", inside)
    # How TCP shares a full link changes what a job gets of it, so the machine's own choice is not left to count.
    for device, route, where in (
        ("card", f"{_NETWORK}.0/24 dev card", inside),
        (port, f"{_NETWORK}.{number} dev switch", []),
    ):
        isolation.configure(f"ip link set {device} mtu {_PACKET_BYTES} up", where)
        isolation.configure(f"tc qdisc add dev {device} root tbf rate {megabits}mbit burst 32kb latency 200ms", where)
        isolation.configure(f"ip route replace {route} congctl cubic", where)
    return Machine(f"{_NETWORK}.{number}", inside)
