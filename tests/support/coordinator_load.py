"""What a simulated job costs its coordinator, by the kind of request."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import msgspec
import numpy as np

from heteps.servers.consensus.election import Election
from heteps.servers.consensus.leader import Leader
from heteps.testing import Result, SimulatedCluster

BATCH = 32
TICK, FOLLOW = "Its own tick", "Follow"


@dataclass
class Cost:
    """The totals of one kind of request."""

    requests: int = 0
    spent: float = 0.0  # in the meter's unit, with the replies that these requests have set off
    sent: int = 0  # bytes of their own replies


class Load(NamedTuple):
    """A job's result, and its coordinator's costs."""

    result: Result
    costs: dict[str, Cost]


Meter = Callable[[Cost], AbstractContextManager[object]]  # adds what its block takes to `spent`


def measure(
    meter: Meter, workers: int, servers: int, *, epochs: int, steps: int, step_seconds: float, **job: Any
) -> Load:
    """Train a small model with a shard on every server. Each worker makes about `steps` in an epoch."""
    mode, weights = job.pop("mode", "async"), {"w": np.zeros(1024 * servers, np.float32)}
    gradient = {"w": np.ones_like(weights["w"])}
    cluster = SimulatedCluster(servers=servers, workers=workers, speed=BATCH / step_seconds, jitter=0.05, **job)
    with _metered(meter) as costs:
        result = cluster.train(
            lambda weights, indices: gradient,
            weights,
            BATCH * workers * steps,
            batch_size=BATCH,
            epochs=epochs,
            mode=mode,
        )
    return Load(result, dict(costs))


@contextmanager
def _metered(meter: Meter) -> Iterator[dict[str, Cost]]:
    costs: dict[str, Cost] = defaultdict(Cost)
    replies: list[tuple[Cost, object]] = []

    def run(kind: str, call: Callable[[Any], object], respond: Any = None) -> None:
        def reply(answer: object) -> None:
            replies.append((cost, answer))
            respond(answer)

        cost = costs[kind]
        cost.requests += 1
        with meter(cost):
            call(reply)
        while replies:
            own, answer = replies.pop()
            own.sent += len(msgspec.msgpack.encode(answer))

    def metered_forward(self: Election, handler: Any, request: Any, respond: Any) -> None:
        run(type(request.message).__name__, lambda reply: forward(self, handler, request, reply), respond)

    def metered_follow(self: Leader, follower: str, poll: Any, respond: Any) -> None:
        run(FOLLOW, lambda reply: follow(self, follower, poll, reply), respond)

    def metered_tick(self: Leader, connected: Any) -> None:
        run(TICK, lambda reply: tick(self, connected))

    forward, follow, tick = Election.forward, Leader.serve_follower, Leader.tick
    with (
        patch.object(Election, "forward", metered_forward),
        patch.multiple(Leader, serve_follower=metered_follow, tick=metered_tick),
    ):
        yield costs
