"""A layer's table as this worker knows it: here until a model declares it, and from then on on the servers."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Floats
from heteps.tables.keys import Keys, unique
from heteps.tables.spec import Table
from heteps.workers.connection import Connection
from heteps.workers.keras.tables.gradients import Gradients

BY_ANCHOR: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()  # by the tf.Variable's id


class Handle:
    def __init__(self, table: Table, anchor: Any) -> None:
        self.table, self.anchor = table, anchor
        self.connection: Connection | None = None
        self.given: tuple[Keys, Floats] | None = None  # by rising key, until they are on the servers
        self.trainer: Any = lambda: None  # the optimizer whose state the rows have, by weak reference
        self.gradients = Gradients(table.name, table.width)
        BY_ANCHOR[id(anchor)] = self

    def give(self, keys: Keys, weights: Floats) -> None:
        """These replace the whole table."""
        if not np.isfinite(weights).all():
            raise HetepsError(f"The weights given to the table '{self.table.name}' hold NaN or infinity.")
        order = np.argsort(keys, kind="stable")
        self.given, self.connection = (keys[order], weights[order]) if keys.size else None, None

    def rows(self) -> tuple[Keys, Floats]:
        """Those that exist, by rising key."""
        if self.connection:
            return self.connection.run(self.connection.protocol.scan(self.table))
        return self.given or (np.zeros(0, np.int64), np.zeros((0, self.table.width), np.float32))

    def matrix(self) -> Floats:
        """The row of every id, as a stock layer has them."""
        if not self.table.size:
            raise HetepsError(
                f"The table '{self.table.name}' has no input_dim, so its weights are no matrix. "
                "Call the layer on the keys that you want, or use `strategy.to_keras`."
            )
        keys, weights = self.rows()
        if keys.size == self.table.size:
            return weights.copy() if self.given else weights
        whole = self.table.initial.rows(np.arange(self.table.size), self.table.width)
        whole[keys] = weights
        return whole

    def check(self, keys: Keys) -> None:
        size = self.table.size
        if size and keys.size and not 0 <= keys.min() <= keys.max() < size:
            raise HetepsError(
                f"The table '{self.table.name}' has ids from 0 to {size - 1}, and was given "
                f"{keys[(keys < 0) | (keys >= size)][0]}. Raise input_dim, or make it None to allow any."
            )

    def local(self, keys: Keys) -> Floats:
        values = self.table.initial.rows(keys, self.table.width)
        if self.given:
            held, weights = self.given
            at = np.minimum(np.searchsorted(held, keys), held.size - 1)
            found = held[at] == keys
            values[found] = weights[at[found]]
        return values


def look_up(uses: Sequence[tuple[Handle, Keys]]) -> list[Floats]:
    """A row for each id of each use. Each key of a table is fetched once, and all tables together."""
    handles = list(dict.fromkeys(handle for handle, _ in uses))
    found = {}
    for handle in handles:
        every = np.concatenate([ids for used, ids in uses if used is handle])
        keys, places = found[handle] = unique(every)
        handle.check(keys)
        handle.gradients.fetched = every, keys, places
    rows = {handle: handle.local(found[handle][0]) for handle in handles if not handle.connection}
    for connection in {handle.connection for handle in handles if handle.connection}:
        there = [handle for handle in handles if handle.connection is connection]
        fetched = connection.run(connection.protocol.look_up([(handle.table, found[handle][0]) for handle in there]))
        rows.update(zip(there, fetched, strict=True))
    results = []
    for handle, ids in uses:
        keys, places = found[handle]
        results.append(rows[handle].take(places[: ids.size], axis=0))
        found[handle] = keys, places[ids.size :]
    return results
