"""The errors that heteps raises. Each message says what happened, to whom, and what to do."""

import difflib
from collections.abc import Iterable


class HetepsError(Exception):
    """The base of every error that heteps raises. The command line prints it without a traceback."""


class JobFailed(HetepsError):
    """The job has ended early, for the reason given."""


class JobEnded(HetepsError):
    """The job has finished without this member."""


class Fenced(HetepsError):
    """The job has fenced this incarnation of a member, and refuses its requests. The member must join again."""


class RolledBack(HetepsError):
    """The job has gone back to a checkpoint that this worker's script has passed. The script must start again."""


class Moved(HetepsError):
    """A request came to a server that cannot serve it at present. It changed nothing, and may be sent again."""


class Stale(HetepsError):
    """A push is so old that its batch must be computed again. It was not applied."""


class LinkError(HetepsError):
    """A member could not be reached, or did not answer in time."""


class ProtocolError(HetepsError):
    """A message was malformed, or contradicts what the receiver holds. It changed nothing."""


class TooLarge(ProtocolError):
    """A request is larger than any valid one for the server's shards, which may have moved."""


class OtherJob(ProtocolError):
    """The server belongs to another job than the member that has called it."""


class ServerBug(HetepsError):
    """A server has met an error of its own while it handled a request, and has logged the traceback."""


class NotFinite(HetepsError):
    """A gradient held NaN or infinity. None of it was applied."""


class NeedsGpu(HetepsError):
    """A server's group has a GPU. The server is to open it, and then ask to join again."""


class Full(HetepsError):
    """A server has no room for more rows. The request changed nothing there."""


class Unsupported(HetepsError):
    """A setting that heteps cannot honour."""

    def __init__(self, setting: str, remedy: str) -> None:
        super().__init__(f"heteps does not support {setting}. {remedy}")
        self.setting = setting


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, joined by commas, and cut short after `most`."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them when none is near."""
    choices = list(known)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(choices)}."
