"""`heteps.Client`: a worker that joins a job, or brings a server of its own."""

import atexit
import functools
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self

from heteps.config import settings
from heteps.config.address import LOOPBACK, Address
from heteps.config.cluster import Cluster
from heteps.config.deadlines import Deadlines
from heteps.config.job import JobConfig
from heteps.errors import HetepsError
from heteps.schedulers.discovery import ServerBinding, entry
from heteps.servers.server import Server
from heteps.transport.auth import tokens
from heteps.workers.client import NumpyClient
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator

_log = logging.getLogger("heteps")


class Client(NumpyClient):
    """A worker that trains NumPy arrays.

    It joins the job at `address` (HOST:PORT, or several with commas), else at HETEPS_ADDRESS, else that of the
    engine which has started it. With none of them it is the only worker, and runs a server inside this process.
    `name` picks a member of the cluster file.
    `timeout` is how many seconds any wait may last with no progress.
    """

    def __init__(self, address: str | None = None, *, name: str | None = None, timeout: float | None = None) -> None:
        for what, value in {"address": address, "name": name}.items():
            if not isinstance(value, str | None):
                raise HetepsError(f"The {what} must be a string, not {value!r}.")
        seconds = settings.timeout(timeout)
        addresses, name, hosted, evaluates = entry(address, name, seconds)
        self._embedded: Server | None = None
        self._hosts = bool(hosted)  # its server serves other workers too
        try:
            with ExitStack() as until_joined:
                if not addresses:
                    binding, cluster = hosted or (ServerBinding(Address(LOOPBACK, 0), []), Cluster.of())
                    with tokens.when_lacking("loopback" if hosted else "private"):
                        self._embedded = Server(binding.listen, seconds, JobConfig(cluster, Deadlines(seconds)))
                    own = self._embedded.address
                    addresses = [Address(LOOPBACK, own.port) if own.is_wildcard else own]
                    if binding.rendezvous:
                        until_joined.enter_context(binding.rendezvous.published(own))
                super().__init__((Evaluator if evaluates else Connection)(addresses, name, seconds))
        except BaseException:
            self._stop_embedded()
            raise
        self._pid, self._connection.alone = os.getpid(), bool(self._embedded and not hosted)
        atexit.register(self._at_exit)
        if not self._embedded:
            _swap_sigterm_handler(signal.SIG_DFL, self._at_sigterm)

    def close(self) -> None:
        """Leave the job, which ends when its last worker has left. Exiting Python does this too."""
        self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave(None if isinstance(error, SystemExit) and not error.code else error)

    def _at_exit(self) -> None:
        # An exception that ended the script is in `last_value`; at a prompt, that one ended nothing.
        self._leave(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _at_sigterm(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == self._pid:
            self._connection.resign("was told to stop")
        signal.raise_signal(number)

    def _leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:  # a forked child is not the worker
            return
        atexit.unregister(self._at_exit)
        _swap_sigterm_handler(self._at_sigterm, signal.SIG_DFL)
        # With a server of its own, nobody is left to take over from an interrupted worker.
        interrupted = isinstance(error, KeyboardInterrupt)
        self._connection.close(None if self._embedded and not self._hosts and interrupted else error)
        try:
            if self._embedded and self._hosts and not interrupted:
                self._embedded.wait()  # for the other workers. The coordinator has the deadlines
        except HetepsError as failure:
            if error is None:
                _log.warning("heteps: %s", failure)
        finally:
            self._stop_embedded()

    def _stop_embedded(self) -> None:
        server, self._embedded = self._embedded, None
        if server:
            server.stop()


def process_client() -> Client:
    """The process's one client, which all its strategies share while HETEPS_ADDRESS stays the same."""
    return _client(settings.text(settings.ADDRESS))


@functools.cache
def _client(address: str | None) -> Client:
    return Client()


def _swap_sigterm_handler(old: object, new: Any) -> None:
    """Only the main thread may set a handler, and a script's own stays."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == old:
        signal.signal(signal.SIGTERM, new)
