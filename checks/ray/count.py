"""A script whose result is exact: each example adds 1 to a weight of its own. `count.py EPOCHS [GATE]`.

Until the file GATE exists, steps are slow and the last epoch does not start.
"""

import json
import os
import sys
import time

import numpy as np

import heteps

EXAMPLES, BATCH = 2000, 20


def held() -> bool:
    return len(sys.argv) > 2 and not os.path.exists(sys.argv[2])


client = heteps.Client()
place = {key: getattr(client, key) for key in ("rank", "local_rank", "node_rank")}
seen = {key: os.environ[key] for key in ("CUDA_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES", "OMP_NUM_THREADS")}
print("I am", json.dumps({"name": os.environ["HETEPS_NAME"], **place, **seen}))
client.declare({"w": np.zeros(EXAMPLES)}, learning_rate=BATCH, batch_size=BATCH, correction="none")
for left in reversed(range(int(sys.argv[1]))):
    while held() and not left:
        time.sleep(0.1)
    for rows in client.batches(EXAMPLES):
        time.sleep(0.3 * held())
        client.push({"w": -np.bincount(rows, minlength=EXAMPLES) / len(rows)})
counts = np.unique(client.pull()["w"].round(2))
print("counts", counts.tolist())
