"""`train.py FOLDER [ARG...]` counts each example once an epoch, and notes in FOLDER what each worker was given.

While FOLDER/hold exists, workers stop in the middle of the second epoch. If FOLDER/raise exists, they then fail.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import heteps

EPOCHS, EXAMPLES, ROWS, BATCH = 3, 2400, 64, 40


def main() -> None:
    folder, name = Path(sys.argv[1]), os.environ["HETEPS_NAME"]
    odd = {variable: value for variable, value in os.environ.items() if variable.startswith("ODD_")}
    (folder / f"{name}.json").write_text(json.dumps({"arguments": sys.argv[2:], "variables": odd}))
    gradient = np.zeros((ROWS, EXAMPLES), np.float32)
    with heteps.Client() as client:
        client.declare({"counts": gradient}, learning_rate=BATCH, batch_size=BATCH, correction="none")
        for epoch in range(EPOCHS):
            for rows in client.batches(EXAMPLES):
                if epoch == 1:
                    _hold(folder, name)
                time.sleep(0.02)
                gradient[:, rows] = -1 / len(rows)
                client.push({"counts": gradient})
                gradient[:, rows] = 0
        client.barrier()
        if client.is_chief:
            np.save(folder / "counts.npy", client.pull()["counts"])


def _hold(folder: Path, name: str) -> None:
    while (folder / "hold").exists():
        (folder / f"{name}.held").touch()
        time.sleep(0.2)
    if (folder / "raise").exists():
        raise ValueError("a mistake in the script")


if __name__ == "__main__":
    main()
