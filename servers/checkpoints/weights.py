"""A checkpoint's weights as one safetensors file, by name."""

import json
from collections.abc import Sequence
from pathlib import Path

from heteps.message import TRANSFER_BYTES, allocate
from heteps.servers.checkpoints import tensors
from heteps.servers.checkpoints.saved import Saved
from heteps.servers.checkpoints.tensors import Tensor


def _keys(names: Sequence[str]) -> list[str]:
    """The names, with `#2`, `#3` and so on where one repeats."""
    taken = {tensors.RESERVED, *names}
    counts = {tensors.RESERVED: 1}
    keys = []
    for name in names:
        key, count = name, counts.get(name, 0) + 1
        if count > 1:
            while (key := f"{name}#{count}") in taken:
                count += 1
        counts[name] = count
        keys.append(key)
    return keys


def write_weights(saved: Saved, path: Path) -> None:
    keys = _keys([entry.name for entry in saved.entries])
    entries = sorted(saved.entries, key=lambda entry: -entry.itemsize)  # widest first, so that all are aligned
    held = {keys[entry.position]: Tensor.of(entry.dtype, entry.shape, entry.itemsize) for entry in entries}
    buffer = allocate(TRANSFER_BYTES)
    with path.open("xb") as file:
        file.write(tensors.header(held, {"order": json.dumps(keys), "checkpoint": saved.name}))
        for entry in entries:
            for start in range(0, entry.nbytes, buffer.size):
                piece = buffer[: entry.nbytes - start]
                saved.read_variable(entry.position, start, piece)
                file.write(piece.data)
    tensors.check(path)
