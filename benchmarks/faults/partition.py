"""The first server's machine is cut off from two others, and comes back: `python -m benchmarks.faults.partition`.

Each machine is a network namespace with a server and a worker, on a bridge in a namespace that this program makes.
"""

import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.faults.job import DEADLINE, SCRIPT, Job, counts_in, member, require_exact
from benchmarks.speed import isolation, processes
from benchmarks.speed.errors import BenchmarkError

_EPOCHS = 24
_ADDRESSES = [f"10.77.0.{machine + 1}:7070" for machine in range(3)]


def _machine(stack: ExitStack, number: int) -> list[str]:
    """Returns what runs a command on it."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    deadline = time.monotonic() + DEADLINE
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        if time.monotonic() > deadline:
            raise BenchmarkError("`unshare` has made no namespace.")
        time.sleep(0.01)
    isolation.configure(f"ip link add port{number} type veth peer name card netns {holder.pid}")
    isolation.configure(f"ip link set port{number} master switch up")
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    for command in (f"ip address add 10.77.0.{number + 1}/24 dev card", "ip link set card up", "ip link set lo up"):
        isolation.configure(command, inside)
    return inside


def main() -> None:
    isolation.enter()
    for command in ("link add switch type bridge", "address add 10.77.0.254/24 dev switch", "link set switch up"):
        isolation.configure(f"ip {command}")
    os.environ |= {"HETEPS_TOKEN": secrets.token_hex(16), "HETEPS_ADDRESS": ",".join(_ADDRESSES)}
    with ExitStack() as stack:
        folder, members = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for number, address in enumerate(_ADDRESSES):
            inside = _machine(stack, number)
            role = [f"--join={_ADDRESSES[0]}"] if number else ["--servers=3", "--workers=3", "--copies=2"]
            server = ["-m", "heteps", "server", f"--listen={address}", "--linger=0", *role]
            for name, arguments in {f"server-{number}": server, f"worker-{number}": [SCRIPT, str(_EPOCHS)]}.items():
                env, log = {**os.environ, "HETEPS_NAME": name}, folder / f"{name}.log"
                members[name] = stack.enter_context(processes.python(name, arguments, env, log, folder, inside))
        job = stack.enter_context(closing(Job(folder, members["server-1"], _ADDRESSES)))
        job.status(lambda status: status["state"] == "running", "its start")
        before, cut = job.training(), time.time()
        isolation.configure("ip link set port0 nomaster")

        job.until(lambda: job.pushes("worker-1")[-1] > cut + 1, "a push on the side of the majority")
        stall = min(at for at in job.pushes("worker-1") if at > cut + 1) - cut
        job.event("worker-0 has not answered", before)
        during = job.event("each with a copy", before)
        job.training()
        if during["coordinator"] == "server-0" or member(during, "server-0")["state"] != "lost":
            raise BenchmarkError("The server that was cut off still counts.")
        if late := [at for at in job.pushes("worker-0") if at > cut + 1]:
            raise BenchmarkError(f"The side that was cut off had {len(late)} pushes acknowledged.")

        isolation.configure("ip link set port0 master switch")
        job.event("server-0 is back", during)
        job.event("worker-0 is back", during)
        job.status(lambda status: member(status, "server-0")["bytes"], "a shard on the server that is back")
        job.training()
        (folder / "hurry").touch()
        for child in members.values():
            if child.process.wait(DEADLINE):
                raise child.failure(f"ended with status {child.process.returncode}")
        require_exact(counts_in(folder), _EPOCHS)
    print(f"The majority trained again {stall:.1f} s after the cut, and the minority not at all. The counts are exact.")


if __name__ == "__main__":
    main()
