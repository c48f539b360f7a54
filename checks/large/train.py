"""A worker that trains one large tensor, with one step an epoch, and checks all that it gets back."""

import argparse
import time
from pathlib import Path

import numpy as np

import heteps
from checks.large import values


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("tensor", type=Path)
    parser.add_argument("--mode", default="async")
    parser.add_argument("--resumed", type=int, default=0, help="The epochs that a checkpoint has.")
    parser.add_argument("--pull-after", type=Path, help="A file to wait for before the last pull.")
    given = parser.parse_args()
    tensor, done = np.load(given.tensor, mmap_mode="r"), given.resumed

    with heteps.Client() as client:
        declared = client.declare({"w": tensor}, learning_rate=values.RATE, batch_size=1, mode=given.mode)
        values.require(declared.pop("w"), tensor.size, done, "What declare returns")
        for _ in range(given.resumed + 1):
            for _ in client.batches(1):
                done += 1
                values.require(client.push({"w": tensor})["w"], tensor.size, done, "What push returns")
        print("Pushed.", flush=True)
        while given.pull_after and not given.pull_after.exists():
            time.sleep(0.1)
        values.require(client.pull()["w"], tensor.size, given.resumed + 1, "What pull returns")


if __name__ == "__main__":
    main()
