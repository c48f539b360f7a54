"""A table that counts beside the dense counters: each push adds 1 to the row of each of its examples."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from heteps.optimizers.sgd import SGD
from heteps.protocol.messages.training import Payload
from heteps.tables.initial import Initial
from heteps.tables.spec import Table
from heteps.testing import job
from heteps.testing.script import Script

COUNTERS = Table("0.1", "counters", 3, Initial("uniform", 0.0, 0.0, 0), rule_spec=SGD().spec(), optimizer=0)


def keys_of(examples):
    return np.asarray(examples, np.int64) * -(10**13) + 5


@contextmanager
def counting_rows(*, declare_again=False, **settings):
    """Afterwards, `counts` of what it gives has a row for each example, and `keys` are those that have rows."""
    table, seen = replace(COUNTERS, **settings), SimpleNamespace(counts=None, keys=None)

    class Counting(Script):
        def run(self, name, worker):
            declare, barrier, push, declared = worker.declare, worker.barrier, worker.exchange.push, []

            def declare_with_table(*arguments):
                declared[:] = arguments
                return declare(*arguments[:2], Payload(tables=[table]))

            def declare_or_read_first(payload, signature=None):
                if declare_again and signature and signature.epoch:
                    yield from declare_with_table(*declared)
                if not signature and self.final is not None and seen.counts is None:
                    seen.keys, _ = yield from worker.rows.scan(table)
                    (seen.counts,) = yield from worker.rows.look_up([(table, keys_of(range(self.spec.examples)))])
                return (yield from barrier(payload, signature))

            def push_rows(update, batch):
                keys = keys_of(self.indices(batch))
                (before,) = yield from worker.rows.look_up([(table, keys)])
                assert before.shape == (keys.size, table.width) and before.max() < self.spec.epochs + 0.5
                gradient = np.full(before.shape, -1 / keys.size, np.float32)
                return (yield from push(update._replace(rows=[(table, keys, gradient)]), batch))

            worker.declare, worker.barrier, worker.exchange.push = declare_with_table, declare_or_read_first, push_rows
            return super().run(name, worker)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "Script", Counting)
        yield seen
