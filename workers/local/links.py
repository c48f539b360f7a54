"""A worker's measurements of its links to the servers."""

import math
from collections.abc import Mapping

import numpy as np

from heteps.config.address import is_loopback
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.memory import TRANSFER_BYTES
from heteps.protocol.messages.base import Failure, Request
from heteps.protocol.messages.local import MOST_MEASURED, LinkSpeed, Probe
from heteps.workers.session import Session

_FIRST_BYTES = 16 << 10
_GROWTH = 4  # from one probe to the next
_ENOUGH_SECONDS = 0.06  # beyond the round trip. A link may let a short burst pass at once
_ENOUGH_ROUND_TRIPS = 4  # since TCP starts slowly
_PINGS = 3
_ATTEMPTS = 4
_MOST_PROBES = 4  # of one size
_AGREE = 1.15  # the ratio of two times that confirm each other
_FRESH_SECONDS = 60.0  # a script that calls `fit` again and again measures no more often


class Links:
    """The speeds of a worker's links, from probes that grow until one takes long enough to be timed."""

    def __init__(self, session: Session) -> None:
        self._session, self._client = session, session.client
        self.speeds: dict[str, LinkSpeed] = {}  # by address. A link over shared memory has none
        self._servers = 0
        self._measured: tuple[list[str], float] = [], -math.inf  # which servers there were, and when

    def measure(self) -> Coroutine[Mapping[str, LinkSpeed]]:
        """Each worker begins with another server, so that they get in each other's way as little as they can."""
        client, addresses = self._client, sorted(self._client.announced)
        if addresses != self._measured[0] or client.now() - self._measured[1] > _FRESH_SECONDS:
            first, self.speeds = self._session.position.rank % max(len(addresses), 1), {}
            chosen = (addresses[first:] + addresses[:first])[:MOST_MEASURED]
            for address in chosen:
                if speed := (yield from self._probe(client.dialable(address))):
                    self.speeds[address] = speed
            self._servers, self._measured = len(chosen), (addresses, client.now())
        return self.speeds

    @property
    def delay(self) -> float:
        """The longest round trip."""
        return max((speed.round_trip for speed in self.speeds.values()), default=0.0)

    def round_seconds(self, size: int) -> float:
        """About how long so many bytes take to all the servers and back, as far as that has been measured."""
        return sum(2 * size / self._servers / speed.rate for speed in self.speeds.values())

    def _probe(self, address: str) -> Coroutine[LinkSpeed | None]:
        """None for shared memory, and for a server that does not answer: the job's deadlines deal with that."""
        pings = []
        for _ in range(_PINGS):
            pings.append((yield from self._time(address, 0)))
            if pings[-1] == math.inf or self._session.link_kind(address) == "shm":
                return None
        round_trip, size = min(pings), _FIRST_BYTES
        enough = round_trip + max(_ENOUGH_SECONDS, _ENOUGH_ROUND_TRIPS * round_trip)
        while (seconds := (yield from self._shortest(address, size, enough))) < enough and size < TRANSFER_BYTES:
            size *= _GROWTH
        if seconds == math.inf:
            return None
        rate = 2 * size / max(seconds - round_trip, 1e-9)
        return LinkSpeed(max(rate, 1.0), round_trip, is_loopback(address.rpartition(":")[0].strip("[]")))

    def _shortest(self, address: str, size: int, enough: float) -> Coroutine[float]:
        """The least time of some probes of one size, since a busy machine or another worker's probe only adds to it.

        They end when the best two agree, or when one is shorter than `enough` and a larger size is to follow.
        """
        times: list[float] = []
        for _ in range(_MOST_PROBES):
            times = sorted([*times, (yield from self._time(address, size))])
            if (times[0] < enough and size < TRANSFER_BYTES) or (len(times) > 1 and times[1] <= _AGREE * times[0]):
                break
        return times[0]

    def _time(self, address: str, size: int) -> Coroutine[float]:
        """The seconds in which so many bytes go there, and as many come back. A link that breaks is tried again."""
        client, buffers = self._client, [np.zeros(size, np.uint8)] if size else []
        request, deadline = Request(Probe(), client.context(), buffers, buffers), client.now() + client.deadlines.bulk
        for _ in range(_ATTEMPTS):
            started = client.now()
            (answer,) = yield from send([(address, request)], client.deadlines.bulk, bulk=True)
            self._session.statistics.activity += 1
            if not isinstance(answer, Failure):
                return client.now() - started
            if client.now() >= deadline:
                break
        return math.inf
