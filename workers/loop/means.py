"""The metrics that a script gives within an epoch, as this worker adds them up."""

import time
from typing import Any

from heteps.errors import HetepsError
from heteps.workers.session import Session

_SHOW_SECONDS = 0.5


class Means:
    """Totals and counts by name. Tensors are read only twice a second, since reading one waits for its device."""

    def __init__(self, session: Session) -> None:
        self._session, self._shown = session, 0.0
        self._sums: dict[str, list[float]] = {}
        self._unread: list[tuple[str, Any, Any, bool]] = []

    def add(self, name: str, total: Any, count: Any, *, is_mean: bool = False) -> None:
        """If it `is_mean`, the first number is still to be multiplied by the second."""
        self._unread.append((name, _detached(total), _detached(count), is_mean))
        if (now := time.monotonic()) - self._shown >= _SHOW_SECONDS:
            self._shown = now
            self._read()

    def take(self) -> dict[str, list[float]]:
        """All that was added since the last call."""
        self._read()
        sums, self._sums = self._sums, {}
        return sums

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        for name, value, count, is_mean in unread:
            sums, count = self._sums.setdefault(name, [0.0, 0.0]), as_float(name, count)
            sums[0], sums[1] = sums[0] + as_float(name, value) * (count if is_mean else 1), sums[1] + count
        if unread:
            self._session.statistics.logs = {name: total / n for name, (total, n) in self._sums.items() if n}


def as_float(name: str, value: Any) -> float:
    try:
        return float(_detached(value))
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise HetepsError(f"The mean '{name}' takes single numbers, not a {type(value).__name__}{shape}.") from None


def _detached(value: Any) -> Any:
    """A tensor must not keep its graph alive."""
    return value.detach() if hasattr(value, "detach") else value
