"""A worker's own random streams in a loop that the script has written, where heteps cannot see what is drawn for what.

Only the libraries that a launcher has seeded are set apart. A script that seeds one may rely on all drawing alike.
"""

import zlib
from contextlib import AbstractContextManager

from heteps.workers import randomness
from heteps.workers.worker import Worker


def late_start(worker: Worker) -> int:
    """Just after a declaration: 0 if training starts now, else a number that tells this start from earlier ones."""
    exchange, client = worker.exchange, worker.session.client
    if not (exchange.replaying or any(map(any, exchange.clocks))):
        return 0
    return zlib.crc32(f"{client.job} {client.incarnation}".encode()) | 1 << 32


def diverge(worker: Worker, *, again: bool = False) -> bool:
    """Draw from this worker's own streams from now on. Returns whether any has changed."""
    return randomness.diverge(_key(worker), again=again)


def own(worker: Worker) -> AbstractContextManager[None]:
    """Draw from this worker's own streams for a while."""
    return randomness.branched((_key(worker), worker.place), randomness.left_to_heteps())


def _key(worker: Worker) -> tuple[int, int]:
    return worker.session.position.rank, late_start(worker)
