"""The locks of a server's shards."""

import threading

_MOST_LOCKS = 256  # shards with higher numbers share them


class ShardLocks:
    """A lock for each shard, so that several are updated at once. As a context manager it holds them all."""

    def __init__(self) -> None:
        self._all = threading.Lock()
        self._locks: dict[int, threading.Lock] = {}

    def of(self, shard: int) -> threading.Lock:
        if (lock := self._locks.get(shard % _MOST_LOCKS)) is None:
            with self._all:
                lock = self._locks.setdefault(shard % _MOST_LOCKS, threading.Lock())
        return lock

    def __enter__(self) -> None:
        self._all.acquire()
        for lock in self._locks.values():
            lock.acquire()

    def __exit__(self, *exception: object) -> None:
        for lock in self._locks.values():
            lock.release()
        self._all.release()
