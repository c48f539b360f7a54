"""Fetching a part of the model, or rows of a table, from the servers that have it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.memory import TRANSFER_BYTES, Buffer, allocate
from heteps.protocol.messages.base import Request, accepted, retryable
from heteps.protocol.messages.commands import FetchSource
from heteps.protocol.messages.shards import Fetch, FetchCheckpoint, Offset, RowCursor, Scanned
from heteps.servers.stores.base import Store
from heteps.tables.chunks import RowChunk, scan
from heteps.tables.keys import mask_of, ranges_of
from heteps.tables.spec import Table

_TRIES = 3
_RETRY_SECONDS = 0.05


def fill(client: CoordinatorClient, sources: Sequence[FetchSource], section: int, store: Store) -> Coroutine[None]:
    """Give `store` all that the sources have of it."""
    buffer = allocate(min(store.size, TRANSFER_BYTES))
    for array in range(store.arrays):
        for source in sources:
            first, last = source.extents[section]
            first, last = max(first, store.start), min(last, store.start + store.size)
            for at in range(first, last, TRANSFER_BYTES):
                chunk = buffer[: last - at]
                yield from _ask(client, source, Offset(section, array, at), [chunk])
                store.write(array, at - store.start, chunk)


def fetch(client: CoordinatorClient, sources: Sequence[FetchSource], start: Offset, into: Buffer) -> Coroutine[None]:
    """Fill `into`, of at most TRANSFER_BYTES, from whichever sources have those bytes."""
    for source in sources:
        first, last = source.extents[start.section]
        first, last = max(first, start.byte), min(last, start.byte + into.size)
        if first < last:
            yield from _ask(client, source, start._replace(byte=first), [into[first - start.byte : last - start.byte]])


def fetch_rows(
    client: CoordinatorClient,
    sources: Sequence[FetchSource],
    table: Table,
    wanted: NDArray[np.bool_],
    take: Callable[[RowChunk], None],
) -> Coroutine[None]:
    """Give `take` every row in the `wanted` buckets, once."""
    for source in sources:
        buckets = ranges_of(wanted & mask_of(source.buckets))
        yield from scan(table.id, (table.depth, table.width), buckets, partial(_ask, client, source), take)


def _ask(
    client: CoordinatorClient, source: FetchSource, what: Offset | RowCursor, into: list[Buffer]
) -> Coroutine[Scanned]:
    """A silent source is an error at once: it may be dead."""
    message = FetchCheckpoint(what, source.checkpoint) if source.checkpoint else Fetch(what, source.snapshot)
    request, timeout = Request(message, client.context(source.plan, source.shard), into=into), client.deadlines.bulk
    for _ in range(_TRIES):
        began = client.awake()
        (answer,) = yield from send([(client.dialable(source.address), request)], timeout, bulk=True)
        if not retryable(answer) or client.timed_out(began, timeout):
            break
        yield _RETRY_SECONDS
    return accepted(answer)
