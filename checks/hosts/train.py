"""The script of the checks on engines. Its weights count how often each example was applied: `train.py EPOCHS`.

Each worker writes what it has seen to `worker-RANK.json`, and then stays for as long as the file `hold` exists.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np

import heteps

EXAMPLES, BATCH, ROWS = 2048, 16, 16

client = heteps.Client()
gradient, pushes = np.zeros((ROWS, EXAMPLES), np.float32), 0
client.declare({"counts": gradient}, learning_rate=BATCH, batch_size=BATCH, correction="none")
for _ in range(int(sys.argv[1])):
    for batch in client.batches(EXAMPLES):
        time.sleep(0.02)
        gradient[:, batch] = -1 / len(batch)
        client.push({"counts": gradient})
        gradient[:, batch] = 0
        pushes += 1
        if pushes == 1:
            Path(f"worker-{client.rank}.pid").write_text(str(os.getpid()))
counts = client.pull()["counts"]
seen = {"host": socket.gethostname(), "pushes": pushes, "counts": [float(counts.min()), float(counts.max())]}
seen |= {"local_rank": client.local_rank, "node_rank": client.node_rank, "world_size": client.world_size}
Path(f"worker-{client.rank}.json").write_text(json.dumps(seen))
while Path("hold").exists():
    time.sleep(0.1)
