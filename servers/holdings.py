"""All that one server holds: it obeys the coordinator's orders, and gives each request to its shard."""

from collections import defaultdict

from heteps.errors import NotFinite, ProtocolError
from heteps.message import TRANSFER_BYTES, Header, Request
from heteps.servers.shard import Shard

OPERATIONS = ("push", "pull", "assign")


class Holdings:
    """A plain object, like the shards in it."""

    def __init__(self) -> None:
        self._plan = 0
        self._shards: dict[int, Shard] = {}
        self._not_finite = 0
        self._workers: dict[str, Header] = defaultdict(
            lambda: {"examples": 0, "pushes": 0, "staleness_sum": 0.0, "staleness_max": 0.0}
        )

    def message_limit(self) -> int:
        """The most bytes that a request and its reply can rightly have."""
        return max([2 * TRANSFER_BYTES, *(shard.step_bytes for shard in self._shards.values())])

    def handle(self, request: Request) -> Header:
        if request.header["plan"] != self._plan:
            raise ProtocolError(f"A request is for plan {request.header['plan']}; the plan is {self._plan}.")
        if request.header["shard"] not in self._shards:
            raise ProtocolError(f"A request is for shard {request.header['shard']}, which this server does not hold.")
        try:
            return self._shards[request.header["shard"]].handle(request)
        except NotFinite:
            self._not_finite += 1
            raise

    def obey(self, order: Header) -> Header:
        """Carry out an order. Repeating one changes nothing."""
        if order["op"] == "settle":
            return {"shards": [s.settle(order["pass"], order["fenced"]) for s in self._shards.values()]}
        if order["plan"] > self._plan:
            self._plan, self._shards = order["plan"], {}  # free the old before taking the new
            self._shards = {
                spec["shard"]: Shard(spec, self._count if spec["counts"] else None) for spec in order["shards"]
            }
        return {}

    def statistics(self) -> Header:
        return {
            "bytes": sum(shard.nbytes for shard in self._shards.values()),
            "progress": [shard.progress for shard in self._shards.values()],
            "not_finite": self._not_finite,
            "workers": {name: dict(counts) for name, counts in self._workers.items()},
        }

    def _count(self, worker: str, examples: int, staleness: float) -> None:
        counts = self._workers[worker]
        counts["examples"] += examples
        counts["pushes"] += 1
        counts["staleness_sum"] += staleness
        counts["staleness_max"] = max(counts["staleness_max"], staleness)
