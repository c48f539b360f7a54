"""Requests with which the servers elect a leader and replicate its state, and with which anyone finds the leader."""

from typing import NamedTuple

from msgspec import Struct

from heteps.protocol.messages.base import Count, Message, Text
from heteps.protocol.messages.members import ServerList

Entries = dict[str, bytes]  # the job's replicated state, as `heteps.coordinator.record` encodes it


class LogPosition(NamedTuple):
    """A moment of the replicated state: a leader's term, and the index of its last write. Later ones are greater."""

    term: Count = 0
    last_index: Count = 0


class Location(Struct):
    """The reply to `Locate`."""

    is_leader: bool
    term: int
    address: str  # as the server that answers calls itself
    instance_id: str
    leader: str | None  # the leader's address, as far as a follower knows it
    joined: bool = True  # whether the server has ever been a member of a job


class Locate(Message[Location]):
    """A request that any server answers: whether it leads the job, and if not, who does."""

    server: Text = ""  # the sender's own address, if it is a server that has yet to join


class RequestVote(Message[bool]):
    """A candidate's request for a vote. A pre-vote only asks whether it would get one, and changes nothing."""

    voter: str  # the instance id of the server that is asked: one that has restarted must not vote in its place
    term: Count
    last: LogPosition
    pre_vote: bool = False
    transfer: bool = False  # the leader has chosen this candidate, so voters do not wait for its silence
    forced: bool = False  # a majority is lost, so the job is to roll back, and any record will do


class StateDiff(ServerList):
    """The reply to `Follow`: the entries that the leader has written after index `start`, up to `end`."""

    start: int
    end: LogPosition
    more: bool
    entries: Entries


class Follow(Message[StateDiff]):
    """A follower's poll for the leader's new entries. It is also the follower's heartbeat and acknowledgement."""

    term: Count
    applied: LogPosition
    received: LogPosition  # beyond `applied` while a long diff arrives in parts
    busy: bool = False  # whether the follower is making progress with a long command
