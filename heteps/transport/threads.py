"""Daemon threads, which never keep a finished script alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_Mailbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


def spawn(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True, name="heteps")
    thread.start()
    return thread


class DaemonExecutor(Executor):
    """An executor that starts each task at once, on a daemon thread. The standard pool can hang at exit.

    If it is `lasting`, a thread waits for another task until `shutdown`. Otherwise it ends with its task.
    """

    def __init__(self, *, lasting: bool = False) -> None:
        self._lasting = lasting
        self._idle: list[_Mailbox] = []  # of the threads that wait

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            mailbox = self._idle.pop()
        except IndexError:
            spawn(self._work, mailbox := _Mailbox())
        mailbox.put((partial(fn, *args, **kwargs), future))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Let each thread end once it is idle. It never waits for them."""
        self._lasting = False
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _work(self, mailbox: _Mailbox) -> None:
        while task := mailbox.get():
            try:
                finish = partial(task[1].set_result, task[0]())
            except Exception as error:
                finish = partial(task[1].set_exception, error)
            self._idle.append(mailbox)  # before the caller hears, so that its next task finds this thread
            finish()
            del task, finish
            if not self._lasting:
                self.shutdown()
