"""Records what the plain NumPy reference of the update rule makes of a sequence of stale, unequal pushes.

`python -m tests.unit.recording` writes the recording again. It needs the reference beside the repository.
"""

import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

REFERENCE = Path(__file__).resolve().parents[3] / "shared/reference/update_rule.py"
RECORDING = Path(__file__).with_name("update_rule.json")

BATCHES = (80, 72, 40, 7)
# Whose push arrives next. The last worker's are so stale that the limit on looking ahead applies.
TURNS = [int(worker) for worker in "0120102101201201021012010213001122013"]
LAG = 1.75
_random = np.random.RandomState(0)
WEIGHTS = _random.normal(size=4).astype(np.float32)
GRADIENTS = (_random.normal(0.3, 1, (len(TURNS), 4)) * [1, 1e-3, 10, 1e-7]).astype(np.float32)


def record():
    module = importlib.util.spec_from_file_location("update_rule", REFERENCE)
    reference = importlib.util.module_from_spec(module)
    with mock.patch.dict(os.environ), mock.patch("sys.dont_write_bytecode", True):
        module.loader.exec_module(reference)
    recording = {}
    for name, rate in reference.RATES.items():
        shard, pulled_at, rows = reference.Shard(WEIGHTS.astype(float), name, LAG), [0.0] * len(BATCHES), []
        for worker, gradient in zip(TURNS, GRADIENTS.astype(float), strict=True):
            staleness = shard.push(gradient, BATCHES[worker], pulled_at[worker])
            pulled_at[worker] = shard.clock
            rows.append([round(float(number), 8) for number in (staleness, *shard.w, *shard.pull(staleness))])
        recording[name] = {"rate": rate, "staleness_weights_reply": rows}
    return recording


if __name__ == "__main__":
    RECORDING.write_text(json.dumps(record()).replace("[[", "[\n[").replace("], [", "],\n[") + "\n")
