"""The counting oracle, and a worker's script that trains on it: `counting.py [EPOCHS [ARRAYS [FOLDER [ARG...]]]]`.

The model is ARRAYS equal arrays of counters, with one counter for each example, so that every shard holds some of
each example's. Applying an example adds 1 to its counters: after N epochs, every counter must be N.

The script imports nothing of the tests, so it runs wherever heteps does. Files in FOLDER steer it:

    pace        The seconds that each step sleeps, in place of 0.02.
    NAME.stall  The seconds that this worker's next step sleeps, once.
    hold        An epoch, counted from 1. Workers wait in it for as long as the file exists.
    raise       Workers raise an exception.

The variable COUNTING_MODE may say `local`. Each worker writes in FOLDER too. NAME is its HETEPS_NAME, or else `rank-N`.

    NAME.starts      A line of JSON for each start: what the launcher gave it.
    NAME.pushes      The time of each push.
    NAME.held        Exists once the worker has waited for `hold`.
    NAME.counts.npy  The final counters.

A checkpoint in tests/compatibility is of this script, so its `declare`, `batches` and `barrier` calls must stay.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import heteps

Counters = NDArray[np.float32]

SCRIPT = __file__
EPOCHS, EXAMPLES, BATCH, ARRAYS = 3, 2048, 16, 16
MODE = "COUNTING_MODE"
_STEP_SECONDS = 0.02
_NOTED_VARIABLES = ("ODD_", "CUDA_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES", "OMP_NUM_THREADS")


def marks(weights: dict[str, Counters], indices: NDArray[np.intp]) -> dict[str, Counters]:
    """The mean gradient of a batch. Plain SGD, at a rate equal to the reference batch, then adds 1 for each example."""
    gradient = np.zeros_like(weights["counts"])
    gradient[:, indices] = -1 / len(indices)
    return {"counts": gradient}


def assert_counted(counts: ArrayLike, epochs: int, tolerance: float = 1e-4) -> None:
    """Every example was applied once in each epoch, at every shard, and at full size."""
    found = np.asarray(counts)
    if not (np.abs(found - epochs) <= tolerance).all():
        raise AssertionError(f"In {epochs} epochs, examples were applied {found.min():g} to {found.max():g} times.")


def assert_counted_as_reported(counts: Counters, report: dict[str, Any]) -> int:
    """As `assert_counted`, but in local mode a shard may have as many examples again as the report calls inexact.

    Returns that number.
    """
    epochs, inexact = len(report["epochs"]), sum(epoch["inexact_examples"] for epoch in report["epochs"])
    assert_counted(counts if report["mode"] != "local" else np.minimum(counts, epochs), epochs)
    if (again := (counts - epochs).mean(axis=0).sum()) > inexact:
        raise AssertionError(f"The shards have {again:g} examples more than once, and the report says {inexact}.")
    return int(inexact)


def final_counts(folder: Path) -> Counters:
    """The counters that the script's workers ended with, which must be the same for all of them."""
    first, *others = (np.load(path) for path in folder.glob("*.counts.npy"))
    for other in others:
        np.testing.assert_array_equal(other, first)
    return np.asarray(first, np.float32)


def starts(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """By worker, what it was given at each of its starts."""
    return {path.stem: list(map(json.loads, _whole_lines(path))) for path in sorted(folder.glob("*.starts"))}


def push_times(folder: Path, name: str = "*") -> list[float]:
    """When the workers whose names match have pushed, in order."""
    return sorted(float(line) for path in folder.glob(f"{name}.pushes") for line in _whole_lines(path))


def _whole_lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1]


def _number_in(path: Path, default: float) -> float:
    try:
        return float(path.read_text())
    except (FileNotFoundError, ValueError):  # it may be half written
        return default


def _note_start(client: heteps.Client, path: Path, arguments: list[str]) -> None:
    given = {key: getattr(client, key) for key in ("rank", "local_rank", "node_rank", "world_size")}
    given["variables"] = {name: value for name, value in os.environ.items() if name.startswith(_NOTED_VARIABLES)}
    with path.open("a") as file:
        print(json.dumps(given | {"pid": os.getpid(), "host": socket.gethostname(), "arguments": arguments}), file=file)


def _before_step(folder: Path, name: str, epoch: int) -> None:
    while _number_in(folder / "hold", 0) == epoch:
        (folder / f"{name}.held").touch()
        time.sleep(0.1)
    if (folder / "raise").exists():
        raise ValueError("a mistake in the script")
    if seconds := _number_in(stall := folder / f"{name}.stall", 0):
        stall.unlink()
        time.sleep(seconds)
    time.sleep(_number_in(folder / "pace", _STEP_SECONDS))


def main(epochs: str = str(EPOCHS), arrays: str = str(ARRAYS), where: str = ".", *arguments: str) -> None:
    folder, zeros = Path(where), {"counts": np.zeros((int(arrays), EXAMPLES), np.float32)}
    with heteps.Client() as client:
        name = os.environ.get("HETEPS_NAME", f"rank-{client.rank}")
        _note_start(client, folder / f"{name}.starts", list(arguments))
        mode: dict[str, Any] = {"mode": os.environ[MODE]} if MODE in os.environ else {}  # the first release has none
        client.declare(zeros, learning_rate=BATCH, batch_size=BATCH, correction="none", **mode)
        with (folder / f"{name}.pushes").open("a", buffering=1) as log:
            for epoch in range(1, int(epochs) + 1):
                for indices in client.batches(EXAMPLES):
                    _before_step(folder, name, epoch)
                    client.push(marks(zeros, indices))
                    print(time.time(), file=log)
        client.barrier()
        np.save(folder / f"{name}.counts.npy", client.pull()["counts"])
        print(f"{name} has counted.")


if __name__ == "__main__":
    main(*sys.argv[1:])
