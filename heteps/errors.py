"""The errors that heteps raises. Each message says what happened, to whom, and what to do."""

import difflib
from collections.abc import Iterable


class HetepsError(Exception):
    """Anything that heteps refuses or cannot do. The command line prints it without a traceback."""


class JobFailed(HetepsError):
    """The job has ended early, for the reason given."""


class LinkError(HetepsError):
    """A member could not be reached, or did not answer in time."""


class ProtocolError(HetepsError):
    """A message was malformed, or contradicts what the receiver holds. It changed nothing."""


class NotFinite(HetepsError):
    """A gradient held NaN or infinity. None of it was applied."""


class Unsupported(HetepsError):
    """A setting that heteps cannot honour."""

    def __init__(self, setting: str, remedy: str) -> None:
        super().__init__(f"heteps does not support {setting}. {remedy}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them when none is near."""
    choices = list(known)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(choices)}."
