"""Namespaces from which nothing outside can be reached, and whose processes all end with the check."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).absolute().parents[2]
DEADLINE = 300.0


def fail(problem: str) -> NoReturn:
    sys.exit(f"FAILED: {problem}")


def until(found: Callable[[], object], what: str, seconds: float = DEADLINE) -> None:
    deadline = time.monotonic() + seconds
    while not found():
        if time.monotonic() > deadline:
            fail(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.2)


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    if done.returncode:
        fail(f"`{' '.join(command)}`: {done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def entered() -> Iterator[Path]:
    """Run this program again as process 1 of new namespaces. There, give it loopback and an empty home."""
    if os.getpid() != 1:
        spaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = ["unshare", *spaces, *(["--map-root-user"] if os.geteuid() else [])]
        run(*command, "true")
        os.execvp(command[0], [*command, sys.executable, *sys.orig_argv[1:]])
    # The cloud's and the shell's variables must not pass for an engine's.
    kept = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ.clear()
        os.environ.update(kept, HOME=home, TMPDIR=home, PYTHONPATH=str(ROOT), NO_GCE_CHECK="true")
        if run("ip", "route", "show", "table", "all").strip():
            fail("This check runs only in a network namespace of its own, but this one has routes.")
        run("ip", "link", "set", "lo", "up")
        _name("base", Path(home), [], "127.0.0.1")
        yield Path(home)


@contextmanager
def hosts(home: Path, names: Sequence[str]) -> Iterator[dict[str, list[str]]]:
    """Machines on one switch, each with its own network and name. Gives what runs a command on each."""
    table = [f"10.78.0.{number} {name}" for number, name in enumerate(names, 1)]
    run("ip", "link", "add", "switch", "type", "bridge")
    run("ip", "link", "set", "switch", "up")
    with ExitStack() as stack:
        machines = {}
        for number, name in enumerate(names, 1):
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not (holder.stdout and holder.stdout.readline()):
                fail("`unshare` has made no namespace.")
            run("ip", "link", "add", f"port{number}", "type", "veth", "peer", "name", "card", "netns", str(holder.pid))
            run("ip", "link", "set", f"port{number}", "master", "switch", "up")
            inside = machines[name] = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount", "--wd=."]
            for words in (f"address add 10.78.0.{number}/24 dev card", "link set card up", "link set lo up"):
                run(*inside, "ip", *words.split())
            # As on Debian, a machine's own name is loopback to itself.
            _name(name, home, [line for line in table if line.split()[1] != name], "127.0.1.1", inside)
        yield machines


def _name(name: str, home: Path, others: list[str], own: str, inside: Sequence[str] = ()) -> None:
    table = home / f"hosts-of-{name}"
    table.write_text("\n".join(["127.0.0.1 localhost", f"{own} {name}", *others, ""]))
    run(*inside, "mount", "--bind", str(table), "/etc/hosts")
    run(*inside, "hostname", name)
