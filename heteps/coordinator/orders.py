"""Orders to the servers. Servers ask for theirs, so the coordinator only ever replies."""

from collections.abc import Callable, Mapping

from heteps.message import Header


class Orders:
    """One round at a time: an order for each server, and what to do once all have reported."""

    def __init__(self) -> None:
        self.pending: dict[str, Header] = {}
        self._number = 0
        self._results: dict[str, Header] = {}
        self._then: Callable[[list[Header]], None] = lambda results: None

    def issue(self, orders: Mapping[str, Header], then: Callable[[list[Header]], None]) -> None:
        self._number += 1
        self.pending = {server: {**order, "number": self._number} for server, order in orders.items()}
        self._results = {server: {} for server in orders}
        self._then = then
        if not orders:
            then([])

    def report(self, server: str, number: int, result: Header) -> bool:
        """Whether this report completed the round."""
        if number != self._number or server not in self.pending:
            return False
        del self.pending[server]
        self._results[server] = result
        if not self.pending:
            self._then(list(self._results.values()))
        return not self.pending
