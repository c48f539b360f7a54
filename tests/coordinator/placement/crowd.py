"""All the workers of a job, as threads: `crowd.py ADDRESS WORKERS BYTES MODE`. Each trains with Adam."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import heteps
from heteps.workers import client, modes

address, workers, size, mode = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
values = {"w": np.ones(size // 4, np.float32)}
client.checked_mode = lambda *arguments: modes.checked_mode(*arguments[:3])  # so that it may declare sync mode


def train(_):
    with heteps.Client(address) as worker:
        worker.declare(values, "adam", batch_size=workers, mode=mode)
        if mode == "sync":
            for _ in worker.batches(2 * workers):
                worker.push(values)
        else:
            for _ in range(2):
                worker.push(values)
        worker.pull()
        worker.barrier()


with ThreadPoolExecutor(workers) as threads:
    list(threads.map(train, range(workers)))
