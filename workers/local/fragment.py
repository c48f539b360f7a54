"""A worker's side of one shard in local mode: where its exchange stands, and the arithmetic on its buffers."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from heteps.optimizers.kernels import all_finite
from heteps.optimizers.outer import Average, Outer
from heteps.optimizers.rule import Rule
from heteps.protocol import rounding
from heteps.protocol.memory import Buffer
from heteps.protocol.messages.base import Range
from heteps.protocol.messages.local import PushChange
from heteps.protocol.rounding import EXACT, Bits
from heteps.workers.buffers import Buffers
from heteps.workers.local.replica import Deferred, Replica


class Stage(Enum):
    """What a fragment's part of the gradient buffer holds."""

    IDLE = auto()  # nothing
    READ = auto()  # the worker's weights
    PACKED = auto()  # their change, which the base includes. Once a shard has that, its reply may overwrite it
    REPLIED = auto()  # what is to be added to the worker's weights


class _Extent(NamedTuple):
    """A fragment's part of one section."""

    rule: Rule
    start: int
    base: Buffer
    values: Buffer

    def packed(self, bits: Bits) -> Buffer:
        return self.values[: rounding.packed_size(self.values.size, self.bits(bits))]

    def bits(self, bits: Bits) -> Bits:
        return bits if isinstance(self.rule, Outer) else EXACT


class Fragment:
    """The weights of one shard, on their way from the worker to the server and back.

    The weights buffer holds the *base*: the last reply, plus the changes pushed since.

        push:   change = round(weights - base);  base += change
        reply:  weights += reply - base;  base = reply

    So the worker keeps the steps that it has made meanwhile, and the error of the rounding. Change and reply take
    turns in the gradient buffer, and no third copy of the model is needed.
    """

    def __init__(
        self, shard: int, replica: Replica, buffers: Buffers, extents: Sequence[Range], steps: int, clock: int
    ) -> None:
        self.shard, self.stage, self._layout, self._replica = shard, Stage.IDLE, buffers.layout, replica
        self._deferred: list[Deferred] = []  # the rest of a read, or the additions of a reply
        self.read_at = self.pushed_at = steps  # the worker's steps that the last read, and the shard, hold
        self.clock = clock  # of the shard, at its last reply
        self.lacks_base = False  # whether the shard has shown that it cannot round a reply
        self.bits: Bits = EXACT  # of the last read
        self.push: PushChange  # from the read on
        self._extents = [
            _Extent(section.rule, start, buffers.weight_bytes[start:stop], buffers.gradient_bytes[start:stop])
            for section, (start, stop) in zip(buffers.layout.sections, extents, strict=True)
            if section.rule.pushed
        ]
        self.ranges = [(each.start, each.start + each.values.size) for each in self._extents if each.values.size]
        self.size = sum(stop - start for start, stop in self.ranges)

    def read(self) -> None:
        """Take the worker's weights as they are between two steps."""
        self._deferred = [rest for start, stop in self.ranges if (rest := self._replica.begin_read(start, stop))]

    def merge(self) -> None:
        """Add the reply to the worker's weights, between two steps."""
        self._run_deferred()

    def pack(self) -> str | None:
        """Turn the weights that were read into their change. If they are not finite, it only names a variable."""
        self._run_deferred()
        for each in self._extents:
            if not all_finite(each.values.view(np.uint32)):
                byte = each.start + 4 * int(np.isfinite(each.values.view(np.float32)).argmin())
                return self._layout.variables[next(self._layout.spans(byte, 4))[0]].name
        for each in self._extents:
            if isinstance(each.rule, Average):
                value, base = each.values.view(np.float32), each.base.view(np.float32)
                further = (each.rule.gain(self.read_at - self.pushed_at, self.push.workers) - 1) * (value - base)
                base[:] = value
                value += further
            else:
                rounding.pack_difference(each.values, each.base, each.values, each.bits(self.push.bits))
        if self.push.reply == "rounded":
            self.push.base = rounding.fingerprint([e.base for e in self._extents if isinstance(e.rule, Outer)])
        return None

    def buffers(self) -> tuple[list[Buffer], list[Buffer]]:
        """Those of the push, and those of its reply."""
        packed = [each.packed(self.push.bits) for each in self._extents]
        return packed, {"none": [], "exact": [e.values for e in self._extents], "rounded": packed}[self.push.reply]

    def take_reply(self) -> bool:
        """Turn the reply into what is to be added to the weights. Returns whether that is anything but zeros."""
        for each in self._extents:
            if self.push.reply == "rounded" and isinstance(each.rule, Outer):
                rounding.unpack(each.values, each.values, each.base, self.push.bits)
            else:
                rounding.replace_base(each.values, each.base)
        differs = any(each.values.view(np.float32).any() for each in self._extents)
        self._deferred = [self._replica.prepare_add(start, stop) for start, stop in self.ranges if differs]
        return differs

    def retract(self) -> None:
        """Take a change that no shard has applied out of the base again."""
        for each in self._extents:
            if not isinstance(each.rule, Average):
                rounding.unpack(each.values, each.values, None, each.bits(self.push.bits))
                each.base.view(np.float32)[:] -= each.values.view(np.float32)

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop()()
