"""The environment variables that heteps reads."""

import math
import os

from heteps.errors import HetepsError, suggestion

ADDRESS = "HETEPS_ADDRESS"
NAME = "HETEPS_NAME"
LINK = "HETEPS_LINK"
TIMEOUT = "HETEPS_TIMEOUT"
SUPERVISED = "HETEPS_SUPERVISED"  # set by `heteps run`, which draws the progress and names who is missing

LINKS = ("shm", "socket", "grpc")
DEFAULT_TIMEOUT = 300.0


def text(variable: str) -> str | None:
    """A variable's value; an empty one counts as unset."""
    return os.environ.get(variable, "").strip() or None


def link() -> str | None:
    """The link that the user forces, if any."""
    value = (text(LINK) or "auto").lower()
    if value not in (*LINKS, "auto"):
        raise HetepsError(f"{LINK}={value} is not a link. {suggestion(value, (*LINKS, 'auto'))}")
    return None if value == "auto" else value


def timeout(given: float | None = None) -> float:
    """Seconds that a wait may last with no progress."""
    value = given if given is not None else text(TIMEOUT) or DEFAULT_TIMEOUT
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 1 <= seconds <= 1e6:
        source = TIMEOUT if given is None else "The timeout"
        raise HetepsError(f"{source} must be a number of seconds from 1 to 1,000,000, not '{value}'.")
    return seconds
