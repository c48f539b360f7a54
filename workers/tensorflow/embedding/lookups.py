"""Lookups of a table's rows, as operations of TensorFlow.

Ids may be computed anywhere in a model, so rows are fetched from within the graph. Each new lookup takes over those
before it, unless it depends on them: what is left is one operation, and so one request to each server.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import tensorflow as tf

from heteps.errors import HetepsError
from heteps.workers.tensorflow import private
from heteps.workers.tensorflow.embedding.gradients import ANCHOR_SIZE
from heteps.workers.tensorflow.embedding.id_types import Bounds, bounds_on_path
from heteps.workers.tensorflow.embedding.tables import TableProxy, look_up

_failures: list[BaseException] = []  # the last one inside a graph


class _Lookup(NamedTuple):
    """One call of an embedding layer in the graph that is being built."""

    proxy: "weakref.ref[TableProxy]"  # TensorFlow keeps the functions of a graph for ever
    # The ids; the anchor, whose assignment orders a lookup after a custom loop's update; and a tensor for each bound.
    inputs: list[Any]
    bounds: list[Bounds]
    outlet: Any  # the operation that the rest of the model reads the rows from


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise the error of a lookup inside a graph as itself, and not wrapped in one of TensorFlow's."""
    _failures.clear()
    try:
        yield
    except tf.errors.OpError:
        if _failures:
            raise _failures.pop() from None
        raise


def rows_of(proxy: TableProxy, ids: Any, check_training: Callable[[], None]) -> Any:
    """The rows of a vector of int64 ids. The gradient of the result goes to the table."""
    anchor, gradients = proxy.anchor.read_value(), weakref.ref(proxy.gradients)
    if tf.executing_eagerly():
        rows = tf.constant(look_up([(proxy, private.view(ids))])[0])
    else:
        checked = bounds_on_path(ids, proxy.table.size)
        inputs = [tf.identity(ids), anchor, *(tensor for tensor, _ in checked)]
        rows = tf.stop_gradient(_in_graph(proxy, inputs, [bounds for _, bounds in checked]))

    def record(*arrays: Any) -> list[Any]:
        alive = gradients()
        assert alive
        return [alive.record(*arrays)]

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def anchored(anchor: Any, rows: Any) -> Any:
        def backward(gradient: Any) -> Any:
            check_training()
            (marked,) = _python(record, [ids, tf.convert_to_tensor(gradient)], 1)
            return tf.stop_gradient(tf.ensure_shape(marked, [ANCHOR_SIZE])), None

        return tf.identity(rows), backward

    return anchored(anchor, rows)


def _in_graph(proxy: TableProxy, inputs: list[Any], bounds: list[Bounds]) -> Any:
    if private.in_xla():
        raise HetepsError(f"XLA cannot compile the lookups of the table '{proxy.table.name}'. Leave out jit_compile.")
    graph = tf.compat.v1.get_default_graph()
    earlier: list[_Lookup] = getattr(graph, "heteps_lookups", [])
    if earlier and _follows(graph, earlier, inputs):
        earlier = []
    uses = [*((use.proxy, use.bounds) for use in earlier), (weakref.ref(proxy), bounds)]

    def fetch(*arrays: Any) -> list[Any]:
        wanted, rest = [], iter(arrays)
        for reference, checks in uses:
            ids, _, *checked = islice(rest, 2 + len(checks))
            if alive := reference():
                for check, values in zip(checks, checked, strict=True):
                    check.check(alive.table.name, values)
                wanted.append((alive, ids))
        return look_up(wanted)

    *others, own = _python(fetch, [*(tensor for use in earlier for tensor in use.inputs), *inputs], len(uses))
    for use, rows in zip(earlier, others, strict=True):
        private.rewire(use.outlet, rows)  # the operation that it read before is now unused, and never runs
    outlet = tf.identity(own)
    graph.heteps_lookups = [*earlier, _Lookup(weakref.ref(proxy), inputs, bounds, outlet.op)]
    return tf.ensure_shape(outlet, [inputs[0].shape[0], proxy.table.width])


def _follows(graph: Any, earlier: Sequence[_Lookup], inputs: Sequence[Any]) -> bool:
    """Whether `inputs` must wait for the earlier rows. `tf.function` keeps the order of operations on one resource."""
    waiting: set[object] = {use.outlet for use in earlier}
    operations = graph.get_operations()
    for op in operations[operations.index(earlier[0].outlet) :]:
        resources: set[object] = {tensor.name for tensor in op.inputs if tensor.dtype == tf.resource}
        if op.op_def.is_stateful and not resources:
            resources = {"all other state"}
        if not waiting.isdisjoint([*(tensor.op for tensor in op.inputs), *op.control_inputs, *resources]):
            waiting |= {op, *resources}
    return any(tensor.op in waiting for tensor in inputs)


def _python(function: Callable[..., list[Any]], inputs: list[Any], outputs: int) -> list[Any]:
    if tf.executing_eagerly():
        return [tf.constant(array) for array in function(*map(private.view, inputs))]

    def guarded(*arrays: Any) -> list[Any]:
        try:
            return function(*arrays)
        except BaseException as error:
            _failures[:] = [error]
            raise

    results: list[Any] = tf.nest.flatten(tf.numpy_function(guarded, inputs, [tf.float32] * outputs, stateful=False))
    return results
