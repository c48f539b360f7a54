"""The mode and the correction that a user asks for, checked."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from heteps.errors import HetepsError, Unsupported, suggestion
from heteps.optimizers.staleness import known_correction
from heteps.protocol.messages.training import Mode

_MODES = ("auto", "async", "local", "bounded", "sync")
_DEFAULT_STALENESS = 4


def checked_mode(
    name: Any, max_staleness: float | None, correction: str, among: Sequence[str] = _MODES, where: str = "here"
) -> Mode:
    if name not in _MODES:
        raise HetepsError(f"There is no mode '{name}'. {suggestion(str(name), among)}")
    if name not in among:
        raise Unsupported(f'mode="{name}" {where}', f"Choose from: {', '.join(among)}.")
    correction = known_correction(correction, name)
    if name != "bounded":
        if max_staleness is not None:
            raise HetepsError(f'max_staleness needs mode="bounded", and the mode is "{name}".')
        return Mode(name, correction)
    bound = _DEFAULT_STALENESS if max_staleness is None else max_staleness
    if isinstance(bound, bool) or not isinstance(bound, Real) or not 0 <= float(bound) <= 1e9:
        raise HetepsError(f"max_staleness must be a number of reference batches from 0 up, not {bound!r}.")
    return Mode(name, correction, float(bound))
