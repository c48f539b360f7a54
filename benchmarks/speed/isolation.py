"""A network namespace that has only loopback.

TensorFlow's servers listen on every interface and run any graph that they are sent.
And a limit on the rate of loopback must not touch the rest of the machine.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.speed.errors import BenchmarkError

ENTERED = "HETEPS_BENCHMARK_ISOLATED"
_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFREQ = struct.Struct("16sH22x")


def enter() -> None:
    """Run this command again, from the top, in a new namespace; there, bring loopback up and return."""
    if ENTERED not in os.environ:
        command = [*_unshare(), sys.executable, *sys.orig_argv[1:]]
        os.execve(command[0], command, {**os.environ, ENTERED: "1"})
    require()
    try:
        if not _flags("lo") & _IFF_UP:
            _ioctl(_SIOCSIFFLAGS, "lo", _flags("lo") | _IFF_UP)
    except OSError as error:
        raise _refusal(f"loopback could not be brought up ({error})") from error


def require() -> None:
    """Refuse to go on if another machine could reach this process."""
    # Some kernels put tunnel devices into every new namespace. They are down, so they carry nothing.
    others = [name for _, name in socket.if_nameindex() if name != "lo" and _flags(name) & _IFF_UP]
    if others:
        raise _refusal(f"this process also has {', '.join(others)}")


def configure(command: str, inside: Sequence[str] = ()) -> None:
    """Run `ip` or `tc`: in this process's namespace, or under the command `inside`."""
    if ENTERED not in os.environ:
        raise _refusal("this process has not entered one")
    program, *arguments = command.split()
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        raise _refusal(f"`{program}` is not installed (it is in iproute2)")
    done = subprocess.run([*inside, path, *arguments], capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise _refusal(f"`{command}` failed: {done.stderr.strip()}")


def _unshare() -> list[str]:
    program = shutil.which("unshare")
    if program is None:
        raise _refusal("`unshare` is not installed")
    command = [program, "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    try:
        trial = subprocess.run([*command, sys.executable, "-c", ""], capture_output=True, timeout=30)
    except subprocess.TimeoutExpired as error:
        raise _refusal("`unshare` did not finish in 30 s") from error
    if trial.returncode != 0:
        raise _refusal(f"none could be made ({trial.stderr.decode(errors='replace').strip()})")
    return command


def _flags(interface: str) -> int:
    return _ioctl(_SIOCGIFFLAGS, interface, 0)


def _ioctl(request: int, interface: str, flags: int) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        reply = fcntl.ioctl(handle, request, _IFREQ.pack(interface.encode(), flags))
    return int(_IFREQ.unpack(reply)[1])


def _refusal(reason: str) -> BenchmarkError:
    return BenchmarkError(
        f"This benchmark runs only in a network namespace that has only loopback, but {reason}. "
        "Run it on Linux with util-linux, as root or with user namespaces allowed."
    )
