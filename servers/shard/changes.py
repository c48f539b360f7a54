"""A shard's work on the weights in local mode: unpacking a change, applying it, and rounding the reply."""

from collections.abc import Callable, Sequence

import numpy as np

from heteps.errors import NotFinite, ProtocolError
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.outer import Outer
from heteps.optimizers.staleness import Step
from heteps.protocol.memory import ALIGNMENT, Buffer, allocate
from heteps.protocol.messages.base import Context, Request
from heteps.protocol.messages.local import PushChange
from heteps.protocol.rounding import EXACT, Bits, fingerprint, load_kernels, pack_difference, packed_size, unpack
from heteps.servers.stores.base import Device, Store, Window


class Changes:
    """The pushed stores of one shard, and the base of each worker whose messages are rounded.

    Bases lie in main memory, and are neither replicated nor saved. A worker sends the fingerprint of its own, so one
    that is missing or has gone wrong costs one reply, after which the worker asks for an exact one.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = [store for store in stores if store.rule.pushed]
        self._bases: dict[str, dict[Store, Buffer]] = {}  # by worker
        self._incarnations: dict[str, int] = {}  # of those workers

    def load_kernels(self, device: Device) -> None:
        """Have the kernels ready before the first change comes, if this is a shard of local mode."""
        if any(isinstance(store.rule, Outer) for store in self._stores):
            load_kernels()
            for rule in {store.rule for store in self._stores}:
                scratch = device.store(rule, 0, ALIGNMENT, [])
                scratch.apply(Step(0.0, 1.0, 0.0, 0.0), allocate(ALIGNMENT), allocate(ALIGNMENT))

    def forget(self, is_fenced: Callable[[int], bool]) -> None:
        """Free the bases of the workers that have gone."""
        for name in [name for name, incarnation in self._incarnations.items() if is_fenced(incarnation)]:
            del self._bases[name], self._incarnations[name]

    def remember(self, worker: Context, window: Window, weights: Buffer) -> None:
        """Note that a worker has been sent these weights."""
        if window.array == 0 and isinstance(window.store.rule, Outer):
            self._base_of(worker)[window.store][window.offset : window.offset + weights.size] = weights

    def check(self, request: Request[PushChange]) -> None:
        push, sender, buffers, into, _ = request
        replies = {"none": [], "exact": self._sizes(EXACT), "rounded": self._sizes(push.bits)}[push.reply]
        if [each.size for each in buffers] != self._sizes(push.bits) or [each.size for each in into] != replies:
            raise ProtocolError(f"A change of {sender.name} does not have the sizes of this shard.")

    def unpack(self, request: Request[PushChange]) -> list[Buffer]:
        """The change of each store as float32. It is added to the worker's base."""
        push, sender, buffers, _, _ = request
        base, changes = self._bases.get(sender.name, {}), list(buffers)
        for index, store in enumerate(self._stores):
            if push.bits != EXACT and isinstance(store.rule, Outer):
                changes[index] = np.empty(store.size, np.uint8)
                unpack(buffers[index], changes[index], base.get(store), push.bits)
        if not all(all_finite(change.view(np.uint32)) for change in changes):
            raise NotFinite(f"A change of {sender.name} holds NaN or infinity, and was refused.")
        return changes

    def apply(self, request: Request[PushChange], changes: Sequence[Buffer], step: Step) -> bool:
        """Apply what `unpack` gave, and fill the reply. Returns whether that holds weights."""
        push, sender, buffers, into, _ = request
        base = self._bases.get(sender.name, {})
        rounded = push.reply == "rounded" and bool(base) and fingerprint(list(base.values())) == push.base
        for index, (store, change) in enumerate(zip(self._stores, changes, strict=True)):
            if push.reply == "exact" or (rounded and store not in base):
                reply = into[index]
            else:  # the request's own buffers may yet go to a backup
                reply = np.empty_like(change) if change is buffers[index] else change
            store.apply(step, change, reply)
            if rounded and store in base:
                pack_difference(reply, base[store], into[index], push.bits)
            elif push.reply == "exact" and push.bits != EXACT:
                self.remember(sender, Window(store, 0, 0), reply)
        return rounded or push.reply == "exact"

    def _sizes(self, bits: Bits) -> list[int]:
        return [packed_size(store.size, bits if isinstance(store.rule, Outer) else EXACT) for store in self._stores]

    def _base_of(self, worker: Context) -> dict[Store, Buffer]:
        if worker.name not in self._bases:
            self._bases[worker.name] = {s: allocate(s.size) for s in self._stores if isinstance(s.rule, Outer)}
        self._incarnations[worker.name] = worker.incarnation
        return self._bases[worker.name]
