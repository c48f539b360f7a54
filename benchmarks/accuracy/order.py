"""The order of a job's pushes: recording it on each worker, and making the simulator follow it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from statistics import correlation, mean, pstdev
from typing import NamedTuple
from unittest import mock

from heteps.protocol.messages.shards import Pushed
from heteps.testing.script import Script
from heteps.workers.exchange import Exchange, Update
from heteps.workers.leases import Batch

TURN_SECONDS = 0.001  # between two pushes of a replay


class Push(NamedTuple):
    """One applied push, as the first shard saw it."""

    clock: int  # the examples applied, with its own
    worker: str
    staleness: float


class Staleness(NamedTuple):
    """The staleness of a job's pushes."""

    mean: float
    deviation: float
    most: float
    correlation: float  # with the same worker's push before, which is how well that one predicts it

    @classmethod
    def of(cls, order: list[Push]) -> "Staleness":
        own: defaultdict[str, list[float]] = defaultdict(list)
        for push in order:
            own[push.worker].append(push.staleness)
        before, after = zip(*(pair for values in own.values() for pair in pairwise(values)), strict=True)
        every = [push.staleness for push in order]
        return cls(mean(every), pstdev(every), max(every), correlation(before, after))


@contextmanager
def recorded() -> Iterator[list[Push]]:
    """A list that receives the pushes of this process's workers."""
    pushes: list[Push] = []
    accept = Exchange._accept

    def record(exchange: Exchange, update: Update, batch: Batch | None, replies: dict[int, Pushed]) -> None:
        pushes.append(Push(replies[0].clock, exchange.session.client.who, replies[0].staleness))
        accept(exchange, update, batch, replies)

    with mock.patch.object(Exchange, "_accept", record):
        yield pushes


def replayed(order: list[Push]) -> AbstractContextManager[object]:
    """Make each simulated step end at its worker's next turn in `order`, which starts again when it runs out.

    The simulated network must take no time. A worker that has no batch at its turn, as at an epoch's end, skips it.
    """
    turns: defaultdict[str, list[int]] = defaultdict(list)
    for turn, push in enumerate([*order, *order], 1):
        turns[push.worker].append(turn)

    def compute(script: Script, name: str, examples: int) -> float:
        now = script._members.network.loop.now / TURN_SECONDS % len(order)
        return (turns[name][bisect_right(turns[name], now + 0.5)] - now) * TURN_SECONDS

    return mock.patch.object(Script, "compute", compute)
