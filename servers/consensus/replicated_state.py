"""The state that Raft replicates here: a map of entries, in which a write replaces the entry of its key.

That is a log which is always compacted. A follower gets the entries that were written after its position.
"""

from itertools import accumulate, islice, takewhile

from heteps.protocol.messages.raft import Entries, LogPosition, StateDiff

MOST_ENTRIES = 500  # in one message
_MOST_BYTES = 256 << 10  # unless one entry has more


class ReplicatedState:
    """One server's copy of the job's record. It is always the whole record of one leader, as it stood at `applied`."""

    def __init__(self) -> None:
        self.entries: Entries = {}
        self.applied = LogPosition()
        self.received = LogPosition()  # beyond `applied` while a diff arrives in parts
        self._indices: dict[str, int] = {}  # of each key's last write, in ascending order. Only a leader keeps them
        self._incoming: Entries = {}
        self._replaces = False  # whether the incoming entries are a whole record

    def begin_term(self, term: int) -> None:
        """Become the leader's copy. Followers get the whole record again, since theirs may have other writes."""
        entries, self.entries, self._indices = self.entries, {}, {}
        self.applied, self.received = LogPosition(term, 0), LogPosition()
        self.write(entries)

    def write(self, entries: Entries) -> Entries:
        """Returns those that have changed."""
        changed = {key: value for key, value in entries.items() if self.entries.get(key) != value}
        term, index = self.applied
        for key in changed:
            self._indices.pop(key, None)
            self._indices[key] = index = index + 1
        self.entries |= changed
        self.applied = LogPosition(term, index)
        return changed

    def diff(self, received: LogPosition, addresses: list[str]) -> StateDiff:
        """The next message for a follower that has received so much."""
        start = received.last_index if received.term == self.applied.term else 0
        newer = list(takewhile(lambda key: self._indices[key] > start, reversed(self._indices)))
        keys = list(islice(reversed(newer), MOST_ENTRIES))
        sizes = accumulate(len(self.entries[key]) for key in keys)
        keys = keys[: max(1, sum(size <= _MOST_BYTES for size in sizes))]
        more = len(keys) < len(newer)
        end = LogPosition(self.applied.term, self._indices[keys[-1]]) if more else self.applied
        return StateDiff(addresses, start, end, more, {key: self.entries[key] for key in keys})

    def receive(self, diff: StateDiff) -> bool:
        """Returns whether that has completed a newer record."""
        if not diff.start:
            self._incoming, self._replaces = {}, True
        self._incoming |= diff.entries
        self.received = diff.end
        if diff.more or self.received <= self.applied:
            return False
        if self._replaces:
            self.entries = {}
        self.entries |= self._incoming
        self.applied, self._incoming, self._replaces = self.received, {}, False
        return True
