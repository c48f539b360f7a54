"""Reading a stretch of the model from the servers that have it."""

from collections.abc import Sequence

from heteps.effects import Send, Steps, passing
from heteps.links.line import Line
from heteps.message import TRANSFER_BYTES, Buffer, Header, Request, accepted, allocate
from heteps.servers.store import Store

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
            for _ in range(_TRIES):
                began = line.now()
                (reply,) = yield Send([(line.dialable(source["address"]), request)], line.deadlines.bulk, bulk=True)
                if not passing(reply) or line.now() - began >= line.deadlines.bulk:
                    break
                yield _RETRY_SECONDS
            accepted(reply)
