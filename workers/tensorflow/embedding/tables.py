"""A worker's embedding tables: the proxy for each, lookups through proxies, and their declaration with a model."""

import gc
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from heteps.errors import HetepsError, Unsupported
from heteps.optimizers.kernels import Floats
from heteps.optimizers.rule import Optimizer
from heteps.tables.keys import Keys, unique
from heteps.tables.spec import UNTRAINED, Table
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator, give_up
from heteps.workers.exchange import PushedRows
from heteps.workers.keras.variables import SharedVariable
from heteps.workers.rows import FirstRows
from heteps.workers.tensorflow.embedding.gradients import RowGradients
from heteps.workers.tensorflow.private import tf_variable

BY_ANCHOR: "weakref.WeakValueDictionary[int, TableProxy]" = weakref.WeakValueDictionary()  # by the tf.Variable's id


class TableProxy:
    """The stand-in for one layer's table. The rows are local until a model declares it, and then on the servers."""

    def __init__(self, table: Table, anchor: Any) -> None:
        self.table, self.anchor = table, anchor
        self.connection: Connection | None = None
        self.given: tuple[Keys, Floats] | None = None  # by rising key, until they are on the servers
        self.trainer: Any = lambda: None  # the optimizer whose state the rows have, by weak reference
        self.gradients = RowGradients(table.name, table.width)
        BY_ANCHOR[id(anchor)] = self

    def attach(self, table: Table, connection: Connection) -> None:
        """Read the rows from this table on the servers from here on."""
        self.table, self.connection, self.given = table, connection, None

    def give(self, keys: Keys, weights: Floats) -> None:
        """Replace the whole table by these rows."""
        if not np.isfinite(weights).all():
            raise HetepsError(f"The weights given to the table '{self.table.name}' hold NaN or infinity.")
        order = np.argsort(keys, kind="stable")
        self.given, self.connection = (keys[order], weights[order]) if keys.size else None, None

    def rows(self) -> tuple[Keys, Floats]:
        """The rows that exist, by rising key."""
        if self.connection:
            return self.connection.run(self.connection.worker.rows.scan(self.table))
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


def proxies_among(variables: Iterable[Any]) -> dict[int, TableProxy]:
    """The tables whose anchors are among these variables, by the anchor's position."""
    return {at: proxy for at, variable in enumerate(variables) if (proxy := BY_ANCHOR.get(id(tf_variable(variable))))}


def uses_tables(connection: Connection, variables: Iterable[Any]) -> bool:
    """Whether a model with these variables has tables, or the job still holds those of an earlier one."""

    def held() -> bool:
        return any(proxy.connection is connection for proxy in BY_ANCHOR.values())

    if held():
        gc.collect()
    return held() or bool(proxies_among(variables))


def look_up(uses: Sequence[tuple[TableProxy, Keys]]) -> list[Floats]:
    """A row for each id of each use. Each key of a table is fetched once, and all tables together."""
    proxies = list(dict.fromkeys(proxy for proxy, _ in uses))
    found = {}
    for proxy in proxies:
        every = np.concatenate([ids for used, ids in uses if used is proxy])
        keys, places = found[proxy] = unique(every)
        proxy.check(keys)
        proxy.gradients.fetched = every, keys, places
    rows = {proxy: proxy.local(found[proxy][0]) for proxy in proxies if not proxy.connection}
    for connection in {proxy.connection for proxy in proxies if proxy.connection}:
        there = [proxy for proxy in proxies if proxy.connection is connection]
        fetched = connection.run(connection.worker.rows.look_up([(proxy.table, found[proxy][0]) for proxy in there]))
        rows.update(zip(there, fetched, strict=True))
    results = []
    for proxy, ids in uses:
        keys, places = found[proxy]
        results.append(rows[proxy].take(places[: ids.size], axis=0))
        found[proxy] = keys, places[ids.size :]
    return results


def table_specs(
    shared: Sequence[SharedVariable], optimizers: Sequence[Any], declaration: int, connection: object
) -> list[Table]:
    """The tables to declare. One that is on the servers keeps its rows, and under the same optimizer their slots."""
    tables = []
    for position, proxy in proxies_among(each.variable for each in shared).items():
        table, anchor = replace(proxy.table, anchor=position, optimizer=UNTRAINED), shared[position].described
        if proxy.connection is not connection:
            table = replace(table, id=f"{declaration}.{position}", rule_spec=None)
        if isinstance(anchor.rule, Optimizer):
            if anchor.rule.use_ema:
                raise Unsupported(f"use_ema with the table '{table.name}'", "Leave it out.")
            state = table.state + (proxy.trainer() is not optimizers[anchor.optimizer])
            table = replace(table, rule_spec=anchor.rule_spec, optimizer=anchor.optimizer, state=state)
        tables.append(table)
    return tables


class DeclaredTables:
    """The `EmbeddingTables` of a model's `heteps.Embedding` layers. The chief's seeds and rows are those that count."""

    def __init__(self, connection: Connection, shared: Sequence[SharedVariable], optimizers: Sequence[Any]) -> None:
        self._connection, self._optimizers, self._declaration = connection, optimizers, connection.worker.collectives
        self._proxies = proxies_among(each.variable for each in shared)
        own = table_specs(shared, optimizers, self._declaration, connection)
        if self._of_other_models():
            gc.collect()  # a table stays on the servers for as long as its layer lives
        self.declared = own + self._of_other_models()
        self.signature = [[table.anchor, table.size, table.width, table.max_rows, table.max_age] for table in own]
        self.anchors: Collection[int] = self._proxies.keys()
        self.trained = any(table.optimizer != UNTRAINED for table in own)

    def first_rows(self, declared: list[Table]) -> Iterator[FirstRows]:
        for anchor, table in _by_anchor(declared).items():
            if table.declared_in == self._declaration and (given := self._proxies[anchor].given):
                yield table, *given

    def adopt(self, declared: list[Table]) -> bool:
        differed = False
        for anchor, table in _by_anchor(declared).items():
            proxy = self._proxies[anchor]
            differed |= proxy.table.initial != table.initial
            proxy.attach(table, self._connection)
            if table.optimizer != UNTRAINED:
                proxy.trainer = weakref.ref(self._optimizers[table.optimizer])
        return differed

    def replaced(self) -> str | None:
        return next((proxy.table.name for proxy in self._proxies.values() if not proxy.connection), None)

    def take_rows(self, gradients: Sequence[tuple[int, Floats]]) -> PushedRows:
        proxies = self._proxies
        return [(proxies[at].table, *proxies[at].gradients.take(marked)) for at, marked in gradients if at in proxies]

    def restart_norms(self) -> None:
        for proxy in self._proxies.values():
            proxy.gradients.restart_norm()

    def _of_other_models(self) -> list[Table]:
        others = [proxy for proxy in BY_ANCHOR.values() if proxy not in self._proxies.values()]
        return [replace(p.table, anchor=None, optimizer=UNTRAINED) for p in others if p.connection is self._connection]


def attach_tables(evaluator: Evaluator, model: Any) -> None:
    proxies, tables = proxies_among(model.weights), _by_anchor(evaluator.worker.exchange.tables)
    own = {anchor: (proxy.table.size, proxy.table.width) for anchor, proxy in proxies.items()}
    theirs = {anchor: (table.size, table.width) for anchor, table in tables.items()}
    if own != theirs:
        give_up(f"its heteps.Embedding tables have the shapes {[*own.values()]}, and the job's {[*theirs.values()]}.")
    for anchor, proxy in proxies.items():
        proxy.attach(tables[anchor], evaluator)


def _by_anchor(tables: Sequence[Table]) -> dict[int, Table]:
    """The declared model's own tables. Those of earlier models have no anchor."""
    return {table.anchor: table for table in tables if table.anchor is not None}
