"""Reading a stretch of the model, or rows of a table, from the servers that have it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from heteps.effects import Send, Steps, passing
from heteps.links.line import Line
from heteps.message import TRANSFER_BYTES, Buffer, Header, Request, accepted, allocate
from heteps.servers.store import Store
from heteps.tables.keys import mask_of, ranges_of
from heteps.tables.pieces import Piece, Reader
from heteps.tables.spec import Table

_TRIES = 3
_RETRY_SECONDS = 0.05


def fill(line: Line, sources: Sequence[Header], section: int, store: Store) -> Steps[None]:
    """Give `store` all that the sources have of it."""
    buffer = allocate(min(store.size, TRANSFER_BYTES))
    for row in range(store.rows):
        for source in sources:
            first, last = source["pieces"][section]
            first, last = max(first, store.start), min(last, store.start + store.size)
            for at in range(first, last, TRANSFER_BYTES):
                part = buffer[: last - at]
                yield from fetch(line, [source], section, row, at, part)
                store.write(row, at - store.start, part)


def fetch(line: Line, sources: Sequence[Header], section: int, row: int, start: int, into: Buffer) -> Steps[None]:
    """Fill `into` with one row of the layout from `start` on. A silent source is an error: it may be dead."""
    for source in sources:
        first, last = source["pieces"][section]
        first, last = max(first, start), min(last, start + into.size)
        for at in range(first, last, TRANSFER_BYTES):
            header = {"op": "fetch", "job": line.job, **source["from"], "section": section, "row": row, "offset": at}
            request = Request(header, into=[into[at - start : min(at + TRANSFER_BYTES, last) - start]])
            yield from _ask(line, source, request)


def fetch_rows(
    line: Line, sources: Sequence[Header], table: Table, wanted: NDArray[np.bool_], take: Callable[[Piece], None]
) -> Steps[None]:
    """Give `take` every row in the `wanted` buckets, once."""
    for source in sources:
        reader = Reader(table.id, table.depth, table.width, ranges_of(wanted & mask_of(source["buckets"])))
        for request in reader.requests({"op": "fetch", "job": line.job, **source["from"]}):
            take(reader.accept((yield from _ask(line, source, request))))


def _ask(line: Line, source: Header, request: Request) -> Steps[Header]:
    for _ in range(_TRIES):
        began = line.now()
        (reply,) = yield Send([(line.dialable(source["address"]), request)], line.deadlines.bulk, bulk=True)
        if not passing(reply) or line.now() - began >= line.deadlines.bulk:
            break
        yield _RETRY_SECONDS
    return accepted(reply)
