"""NumPy clients that do nothing but push, and what that costs their server."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.speed import timing
from benchmarks.speed.memory import peak_memory
from benchmarks.speed.workloads import LEARNING_RATE
from heteps import Client
from heteps.optimizers.kernels.gather import Gather
from heteps.workers.exchange import Update

_BATCH = 32


class Costs(NamedTuple):
    """The time and memory that one client's pushes have cost its server."""

    pushes: int  # of this client, while it was timed
    seconds: float
    server_seconds: float  # of processor time, meanwhile
    first_applied: float  # by the monotonic clock
    resident: int  # the server's bytes at the end
    peak: int


class _Client(Client):
    """A client that can also push with no work of its own."""

    def push_again(self) -> None:
        """The last gradient. It is in the link's buffer already, so nearly all of the time is the server's."""
        self._run(self._exchange.apply(Update(LEARNING_RATE, _BATCH, scanned=True)))


def push(server: int, parameters: int, variables: int, seconds: float, whole: bool = False) -> Costs:
    """Push to Adam for `seconds`. With `whole`, each is a call of `Client.push`, with its checks and copies."""
    process = psutil.Process(server)
    gradients = {f"w{index}": np.full(parameters // variables, 0.01, np.float32) for index in range(variables)}
    # Loading the client's kernels is no part of a server's start.
    Gather([(1,)], [0], np.zeros(1, np.uint32))([np.zeros(1, np.float32)])
    with _Client() as client:
        client.declare(gradients, "adam", learning_rate=LEARNING_RATE, batch_size=_BATCH)
        client.push(gradients)
        first_applied = time.monotonic()
        client.barrier()
        before = sum(process.cpu_times()[:2])
        pushes, took = timing.repeat((lambda: client.push(gradients)) if whole else client.push_again, seconds)
        client.barrier()
        used, resident = sum(process.cpu_times()[:2]) - before, process.memory_info().rss
        peak = peak_memory(server)
        if not all(-math.inf < values[-1] < 0.01 for values in client.pull().values()):
            raise BenchmarkError("The server has not applied the pushes.")
    return Costs(pushes, took, used, first_applied, resident, peak)


def memory_bandwidth(size: int, seconds: float) -> float:
    """Bytes a second, read and written, on every core: by a copy or by an update in place, whichever moves more."""
    cores = len(os.sched_getaffinity(0))
    parts = [np.ones((2, size // cores // 4), np.float32) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:

        def rate(sweep: Callable[[np.ndarray[tuple[int, int], np.dtype[np.float32]]], object], moved: int) -> float:
            return moved * timing.repeat(lambda: list(pool.map(sweep, parts)), seconds).steps_per_second

        return max(
            rate(lambda part: np.copyto(part[0], part[1]), 2 * size),
            rate(lambda part: np.negative(part, part), 4 * size),
        )
