"""A pytree of weights as the replica of local mode."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError, Unsupported, suggestion
from heteps.workers.local.replica import Deferred
from heteps.workers.loop.model import Model, Role, Span, Tensor

STATISTICS = "batch_stats"  # Flax's name for the collection of batch-normalisation statistics
_FORGET = 0.1  # of those, for the lowest momentum that is usual. Too small a guess would overshoot

_Remainders = list[jax.Array | None]


class TreeModel(Model):
    """The script's `weights` and its optimizer's `state`, which each step replaces.

    Arrays cannot be written, so a merge replaces them too. A snapshot is an array of its own, which the next step
    cannot donate. A weight of 16 bits has a *remainder*, as in `TorchModel`.
    """

    def __init__(self) -> None:
        self.weights: Any = None
        self.state: Any = None
        self.frozen: Collection[str] = ()  # keys of the pytree, like the next
        self.statistics: Collection[str] = ()
        self._positions: dict[str, int] = {}  # among the leaves
        self._structure: Any = None
        self._flattened: tuple[Any, list[Any]] = None, []  # the last weights that were, and their leaves
        self._remainders: dict[str, jax.Array] = {}

    def take(self, weights: Any, state: Any) -> None:
        """Go on with what the script has given. It may be the same dict as before, with other arrays in it."""
        self.weights, self.state, self._flattened = weights, state, (None, [])

    def tensors(self) -> list[Tensor]:
        if state := next(filter(_is_of_optax, jax.tree.leaves(self.weights, _is_of_optax)), None):
            raise HetepsError(
                f"The weights hold optax's {type(state).__name__}. Give `epoch` the parameters as its weights, and the "
                "optimizer's state as its state."
            )
        leaves, self._structure = jax.tree_util.tree_flatten_with_path(self.weights)
        paths = [[jax.tree_util.keystr((key,), simple=True) for key in path] for path, _ in leaves]
        known = dict.fromkeys(key for keys in paths for key in keys)
        for key in (key for key in (*self.frozen, *self.statistics) if key not in known):
            raise HetepsError(f"The weights have no key '{key}'. {suggestion(key, known)}")
        self._positions, found = {}, []
        for position, (keys, (path, leaf)) in enumerate(zip(paths, leaves, strict=True)):
            if isinstance(leaf, jax.Array | np.ndarray | float) and not _is_key(leaf):
                name = "/".join(keys) or "weights"
                name = jax.tree_util.keystr(path) if name in self._positions else name
                self._positions[name], array = position, jax.typeof(leaf)
                role, forget = self._role(name, keys, array.dtype), _FORGET if STATISTICS in keys else 1.0
                found.append(Tensor(name, array.shape, array.dtype.name, array.dtype.itemsize, role, forget))
        return found

    def checksum(self, name: str) -> int:
        return int(_checksum(self._leaf(name)))

    def can_average(self, name: str) -> bool:
        return _is_float(self._leaf(name).dtype) and bool(jnp.isfinite(self._leaf(name)).all())

    def store(self, positions: Collection[int]) -> None:
        for position in positions:
            name = self.buffers.layout.variables[position].name
            self.buffers.weights[position][...] = self._leaf(name)
            self._remainders.pop(name, None)

    def restore(self, positions: Collection[int]) -> None:
        leaves = self._leaves()
        for position in positions:
            name, held = self.buffers.layout.variables[position].name, self.buffers.weights[position]
            old = jnp.asarray(leaves[self._positions[name]])
            new, where = held.astype(old.dtype), old.sharding if old.committed else None  # astype copies
            leaves[self._positions[name]] = jax.device_put(new, where)
            if _is_narrow(old.dtype) and held.dtype != old.dtype:
                self._remainders[name] = jax.device_put((held - new.astype(np.float32)).astype(jnp.bfloat16), where)
        self.weights = self._structure.unflatten(leaves)

    def read(self, start: int, stop: int) -> None:
        self.begin_read(start, stop)()

    def add(self, start: int, stop: int) -> None:
        self.prepare_add(start, stop)()

    def begin_read(self, start: int, stop: int) -> Deferred:
        spans, target = self.spans(start, stop), self._in_buffer(start, stop)
        snapshot = _joined(spans, target.size, *self._arrays(spans, self._leaves()))
        snapshot.copy_to_host_async()
        return lambda: np.copyto(target, snapshot)

    def prepare_add(self, start: int, stop: int) -> Deferred:
        return partial(self._add, self.spans(start, stop), jax.device_put(self._in_buffer(start, stop).copy()))

    def mend(self) -> None:
        def finite(leaf: Any) -> Any:
            is_float = isinstance(leaf, jax.Array) and _is_float(leaf.dtype)
            return jnp.nan_to_num(leaf, posinf=0, neginf=0) if is_float else leaf

        self.state = jax.tree.map(finite, self.state)

    def _add(self, spans: Sequence[Span], values: jax.Array) -> None:
        leaves = self._leaves()
        for span, (array, remainder) in zip(spans, _added(spans, values, *self._arrays(spans, leaves)), strict=True):
            leaves[self._positions[span.name]] = array
            if remainder is not None:
                self._remainders[span.name] = remainder
        self.weights = self._structure.unflatten(leaves)

    def _role(self, name: str, keys: Sequence[str], dtype: Any) -> Role:
        if any(key in self.frozen for key in keys):
            return "own"
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise Unsupported(f"training the complex weight {name}", "Keep its real and imaginary parts apart.")
        is_statistic = any(key == STATISTICS or key in self.statistics for key in keys)
        return "own" if not _is_float(dtype) else "averaged" if is_statistic else "trained"

    def _leaves(self) -> list[Any]:
        if self._flattened[0] is not self.weights:
            leaves, structure = jax.tree.flatten(self.weights)
            if structure != self._structure:
                raise HetepsError("The step has returned other weights than it was given. Return (weights, state).")
            self._flattened = self.weights, leaves
        return self._flattened[1]

    def _leaf(self, name: str) -> jax.Array:
        return jnp.asarray(self._leaves()[self._positions[name]])

    def _arrays(self, spans: Sequence[Span], leaves: Sequence[Any]) -> tuple[list[jax.Array], _Remainders]:
        return [leaves[self._positions[s.name]] for s in spans], [self._remainders.get(s.name) for s in spans]

    def _in_buffer(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.buffers.gradient_bytes[start:stop].view(np.float32)


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    flat = array.ravel().astype(jnp.uint8) if array.dtype == bool else array.ravel()
    words = flat.view(f"uint{8 * min(flat.dtype.itemsize, 4)}").astype(jnp.uint32)
    return (words * (2 * jnp.arange(words.size, dtype=jnp.uint32) + 1) + (words >> 16)).sum(dtype=jnp.uint32)


@partial(jax.jit, static_argnums=(0, 1))
def _joined(spans: Sequence[Span], size: int, arrays: list[jax.Array], remainders: _Remainders) -> jax.Array:
    """The spans of these arrays as they lie in the layout."""
    parts, end = [], 0
    for span, array, remainder in zip(spans, arrays, remainders, strict=True):
        parts += [jnp.zeros(span.at - end, jnp.float32), _exact(array, remainder)[span.first : span.first + span.size]]
        end = span.at + span.size
    return jnp.concatenate([*parts, jnp.zeros(size - end, jnp.float32)], dtype=jnp.float32)


@partial(jax.jit, static_argnums=0)
def _added(
    spans: Sequence[Span], values: jax.Array, arrays: list[jax.Array], remainders: _Remainders
) -> list[tuple[jax.Array, jax.Array | None]]:
    """Each array and its remainder, with its span of `values` added."""
    results = []
    for span, array, remainder in zip(spans, arrays, remainders, strict=True):
        padding = span.first, span.of - span.first - span.size
        total = (_exact(array, remainder) + jnp.pad(values[span.at : span.at + span.size], padding)).reshape(
            array.shape
        )
        if span.name.endswith("/var") and STATISTICS in span.name:  # the reply is added to a later value than it is of
            total = jnp.maximum(total, 0)
        kept = jnp.finfo(array.dtype)  # type: ignore[no-untyped-call]
        rounded = jax.lax.reduce_precision(total, kept.nexp, kept.nmant)  # XLA may drop a mere conversion
        rest = (total - rounded).astype(jnp.bfloat16) if _is_narrow(array.dtype) else None
        results.append((rounded.astype(array.dtype), rest))
    return results


def _exact(array: jax.Array, remainder: jax.Array | None) -> jax.Array:
    flat = array.ravel().astype(jnp.float32 if _is_narrow(array.dtype) else array.dtype)
    return flat if remainder is None else flat + remainder.ravel()


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_narrow(dtype: Any) -> bool:
    return _is_float(dtype) and bool(dtype.itemsize < 4)


def _is_of_optax(node: Any) -> bool:
    return type(node).__module__.startswith("optax.")


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
