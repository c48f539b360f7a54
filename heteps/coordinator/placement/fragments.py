"""The fragments of local mode: each server's part of the model, cut into several shards.

Workers exchange one fragment after another. So a reply is only a fraction of a round late, and sending, applying and
replying overlap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from heteps.protocol.layout import Layout
from heteps.protocol.memory import ALIGNMENT
from heteps.protocol.messages.base import Range

FRAGMENTS = 8  # of a model, about. Each costs a worker a request in every round
SMALLEST_BYTES = 1 << 10  # of weights that are pushed. A tiny model has fewer fragments,
LARGEST_BYTES = 16 << 20  # and a large one more,
MOST_FRAGMENTS = 128  # up to so many


class Fragment(NamedTuple):
    """One shard of local mode."""

    part: int  # the index of the server's part that it is cut from
    extents: list[Range]
    bytes: int  # weights and the outer rule's state


def cut(layout: Layout, parts: Sequence[Sequence[Range]]) -> list[Fragment]:
    """Cut the extents of each part. In the result the parts take turns, so that consecutive pushes use all servers."""
    wanted, turns = _wanted(layout), []
    for part, extents in enumerate(parts):
        size = sum(
            stop - start for (start, stop), each in zip(extents, layout.sections, strict=True) if each.rule.pushed
        )
        count = max(min(round(wanted * size / layout.pushed_size), size // SMALLEST_BYTES), 1)
        for index in range(count):
            own = [(_edge(extent, index / count), _edge(extent, (index + 1) / count)) for extent in extents]
            held = sum((b - a) * (1 + len(each.rule.slots)) for (a, b), each in zip(own, layout.sections, strict=True))
            turns.append(((index + 0.5) / count, Fragment(part, own, held)))
    return [fragment for _, fragment in sorted(turns)]


def largest(layout: Layout) -> int:
    """The most pushed bytes that a fragment can have: a part of just under one and a half fragments stays whole."""
    even = max(math.ceil(1.5 * layout.pushed_size / _wanted(layout)), 2 * SMALLEST_BYTES)
    return even + ALIGNMENT * len(layout.sections)


def _wanted(layout: Layout) -> float:
    return min(max(FRAGMENTS, layout.pushed_size / LARGEST_BYTES), MOST_FRAGMENTS)


def _edge(extent: Range, fraction: float) -> int:
    start, stop = extent
    return start + ALIGNMENT * math.ceil(fraction * ((stop - start) // ALIGNMENT))
