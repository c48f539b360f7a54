"""A worker's script whose weights count how often each example was applied: `counting.py EPOCHS [ROWS]`.

It is steered by files in the working directory. It takes 20 ms a step until `hurry` exists, and `NAME.stall` makes
that worker's next step take as many seconds as the file says. Each worker logs the times of its pushes.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import heteps

EXAMPLES, BATCH, ROWS = 2048, 16, 16
STEP_SECONDS = 0.02


def main() -> None:
    epochs, rows = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else ROWS
    name = os.environ.get("HETEPS_NAME", "guest")
    stall, gradient = Path(f"{name}.stall"), np.zeros((rows, EXAMPLES), np.float32)
    with heteps.Client() as client, open(f"{name}.pushes", "a", buffering=1) as log:
        client.declare({"counts": gradient}, learning_rate=BATCH, batch_size=BATCH, correction="none")
        for _ in range(epochs):
            for batch in client.batches(EXAMPLES):
                if stall.exists():
                    seconds = float(stall.read_text())
                    stall.unlink()
                    time.sleep(seconds)
                if not Path("hurry").exists():
                    time.sleep(STEP_SECONDS)
                gradient[:, batch] = -1 / len(batch)
                client.push({"counts": gradient})
                gradient[:, batch] = 0
                print(time.time(), file=log)
        client.barrier()
        if client.is_chief:
            np.save("counts.npy", client.pull()["counts"])


if __name__ == "__main__":
    main()
