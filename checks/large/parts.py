"""A tensor of over 4 GiB in each part of heteps by itself, since a whole job with one needs over 30 GiB."""

import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from checks.large import values
from checks.large.values import OVER_4_GIB
from heteps.config.address import LOOPBACK, Address
from heteps.config.settings import LINKS
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.kernels.gather import Gather
from heteps.optimizers.sgd import SGD
from heteps.optimizers.staleness import Step
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.memory import TRANSFER_BYTES, aligned, allocate
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.members import Drain
from heteps.servers.checkpoints.pending import PendingCheckpoint
from heteps.servers.stores.base import HostStore
from heteps.transport.dial import fastest_link
from heteps.transport.listener import Listener
from heteps.transport.shared_memory import Segment
from tests.support.errors import HarnessError

SIZE = 4 * OVER_4_GIB
_SECONDS = 120.0


def link(kind: str) -> None:
    """One request takes the tensor to a listener, and its reply brings it back after a step."""

    def step(request: Request[Any]) -> str:
        (given,), (reply,) = request.buffers, request.into
        np.multiply(given.view(np.float32), np.float32(1 - values.RATE), out=reply.view(np.float32))
        return ""

    segment = Segment(2 * aligned(SIZE)) if kind == "shm" else None
    sent, reply = (segment.bytes[:SIZE], segment.bytes[-SIZE:]) if segment else 2 * (allocate(SIZE),)
    values.fill(sent.view(np.float32))
    with (
        closing(Listener(Address(LOOPBACK, 0), step, lambda: 3 * SIZE)) as listener,
        closing(fastest_link("The listener", listener.address, _SECONDS, segment, kind)) as opened,
    ):
        opened.call(Request(Drain(""), buffers=[sent], into=[reply]))
    values.require(reply.view(np.float32), OVER_4_GIB, 1, f"The reply over {kind}")


def store() -> None:
    """The kernels of a push: staging, the search for NaN, and the update."""
    rule, initial, gradient = SGD(), allocate(SIZE), allocate(SIZE)
    values.fill(initial.view(np.float32))
    Gather([(initial.size // 4,)], [0], gradient.view(np.uint32))([initial.view(np.float32)])
    initial.view(np.float32)[-1] = np.nan
    if all_finite(initial.view(np.uint32)):
        raise HarnessError("A NaN in the last element was not found.")
    del initial
    held = HostStore(rule, 0, SIZE, rule.scalars(0))
    held.write(0, 0, gradient)
    held.apply(Step(values.RATE, 1.0, 0.0, 0.0), gradient, gradient)
    values.require(gradient.view(np.float32), OVER_4_GIB, 1, "The store's reply")


def checkpoint() -> None:
    """Write a checkpoint of the tensor as the folder `saved`."""
    variables = [Variable("w", (OVER_4_GIB,), "float32", 4, SGD().spec())]
    tensor = allocate(Layout(variables).size)
    values.fill(tensor[:SIZE].view(np.float32))

    def publish(path: Path) -> None:
        path.rename("saved")

    pending = PendingCheckpoint(Path(), variables, b"", publish)
    for array in range(1 + len(SGD().slots)):
        for at in range(0, tensor.size, TRANSFER_BYTES):
            pending.write(array, at, tensor[at : at + TRANSFER_BYTES])
    pending.commit()


PARTS: dict[str, Callable[[], None]] = {kind: partial(link, kind) for kind in LINKS}
PARTS |= {"store": store, "checkpoint": checkpoint}

if __name__ == "__main__":
    PARTS[sys.argv[1]]()
