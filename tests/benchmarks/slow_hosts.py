"""A program that counts in local mode on three hosts, one of which has a link ten times slower than the others.

`python -m tests.benchmarks.slow_hosts` runs the job and prints its report. With a folder, it is a worker of that job.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import heteps
from benchmarks import program
from benchmarks.network import hosts
from tests.support import counting, namespaces

EPOCHS = 2
RATES = (20e6, 2e6, 20e6)  # bits a second


def work(folder):
    zeros = {"counts": np.zeros((counting.ARRAYS, counting.EXAMPLES), np.float32)}
    with heteps.Client() as client:
        client.declare(zeros, learning_rate=counting.BATCH, batch_size=counting.BATCH, correction="none", mode="local")
        for _ in range(EPOCHS):
            for indices in client.batches(counting.EXAMPLES):
                time.sleep(0.02)
                client.push(counting.marks(zeros, indices))
        np.save(folder / f"{client.rank}.counts.npy", client.pull()["counts"])
        client.barrier()


def run():
    namespaces.enter()
    with hosts.job(RATES, range(len(RATES)), len(RATES)) as job:
        for number in range(len(RATES)):
            job.start_worker(number, "-m", "tests.benchmarks.slow_hosts", str(job.commands.folder))
        report = job.finish()
        counting.assert_counted(counting.final_counts(job.commands.folder), EPOCHS)
    print(json.dumps(report))


if __name__ == "__main__":
    program.run(lambda: work(Path(sys.argv[1])) if sys.argv[1:] else run())
