"""Stand-ins for containers: each has its own address, host name, processes and root, but this machine's Python."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")

GATEWAY = "10.88.0.1"
DEADLINE = 240.0
_HERE = Path(__file__).resolve().parent
_OWN = ("etc", "proc", "dev", "checkpoints")
_IMAGE = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": str(_HERE.parents[1])}
_numbers = itertools.count(2)


def until(found: Callable[[], T | None], what: Callable[[], str]) -> T:
    deadline = time.monotonic() + DEADLINE
    while not (value := found()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {DEADLINE:g} s in vain. {what()}")
        time.sleep(0.2)
    return value


def make_network() -> None:
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]:
        raise RuntimeError("This check needs a new network namespace. Run it with `make kubernetes-check`.")
    _ip(["link set lo up", "link add name pods type bridge", f"address add {GATEWAY}/16 dev pods", "link set pods up"])


def _ip(lines: Sequence[str], inside: Sequence[str] = ()) -> None:
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True, timeout=DEADLINE)


class Names:
    """In place of DNS: one hosts file that all machines share, and no name server."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "hosts"
        self._text = ""
        self.publish({})

    def publish(self, addresses: Mapping[str, str]) -> None:
        text = "".join(f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **addresses}.items())
        if text != self._text:
            self.path.write_text(text)
            self._text = text


class Machine:
    def __init__(self, host: str, names: Names, log: Path) -> None:
        number = next(_numbers)
        self.host, self.address, self.log = host, f"10.88.{number // 250}.{number % 250 + 1}", log
        self._names = names
        self._process: subprocess.Popen[bytes] | None = None
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep inf"], stdout=subprocess.PIPE
        )
        assert self._holder.stdout
        self._holder.stdout.readline()
        self._inside = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        pair = f"link add name pod{number} type veth peer name eth0 netns {self._holder.pid}"
        _ip([pair, f"link set pod{number} master pods up"])
        _ip(["link set lo up", f"address add {self.address}/16 dev eth0", "link set eth0 up"], self._inside)

    def start(self, command: Sequence[str], variables: Mapping[str, str], mounts: Mapping[str, Path]) -> None:
        bound = {str(path): path for path in Path("/").iterdir() if path.name not in _OWN and path.is_dir()}
        bound |= {str(path): path for name in ("ld.so.cache", "alternatives") if (path := Path("/etc", name)).exists()}
        bound |= {"/etc/hosts": self._names.path, **mounts}
        options = ["--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", self.host]
        options += [word for inside, path in bound.items() for word in ("--bind", str(path), inside)]
        options += ["--proc", "/proc", "--dev", "/dev", "--chdir", str(_HERE), "--clearenv"]
        for name, value in {**_IMAGE, "HOSTNAME": self.host, "NO_GCE_CHECK": "true", **variables}.items():
            options += ["--setenv", name, value]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*self._inside, "bwrap", *options, "--", *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def code(self) -> int | None:
        """As a container's: 128 plus the number of a signal."""
        return self._process.poll() if self._process else None

    def signal(self, number: signal.Signals) -> None:
        """To the command, which is the child of the sandbox's process 1."""
        with suppress(psutil.Error):
            for first in psutil.Process(self._process.pid).children() if self._process else ():
                for command in first.children():
                    command.send_signal(number)

    def close(self) -> None:
        if self.code is None:
            self.signal(signal.SIGKILL)
        for process in filter(None, (self._process, self._holder)):
            process.kill()
            process.communicate(timeout=DEADLINE)
