"""Every request of the protocol and its reply, each declared once, as a msgspec struct that is checked when decoded.

`heteps.servers.dispatch` has the table that says what answers each request.
"""

from typing import Any, TypeVar, get_args

from heteps.protocol.messages import commands, files, leases, local, members, raft, shards, training
from heteps.protocol.messages.base import Message


def reply_type(kind: type) -> Any:
    """The `R` of a request that is declared as `Message[R]`."""
    return get_args(vars(kind)["__orig_bases__"][0])[0]


REQUESTS: list[type[Message[Any]]] = [
    kind
    for module in (commands, files, leases, local, members, raft, shards, training)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind.__module__ == module.__name__
    if not isinstance(reply_type(kind), TypeVar)
]
