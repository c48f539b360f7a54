"""Deduplication of leased pushes: a shard knows which positions it has applied, so a resent push changes nothing."""

from heteps.errors import ProtocolError
from heteps.protocol.messages.commands import AppliedState
from heteps.protocol.messages.shards import Push
from heteps.protocol.ranges import RangeSet


class AppliedSet:
    """The positions that one optimizer has applied. An epoch opens only once the one before is wholly applied."""

    def __init__(self, state: AppliedState) -> None:
        self.epoch, self.examples, self.counted = state.number, state.examples, state.counted
        self._positions, self._inexact = RangeSet(state.positions), state.inexact
        self._carried = state.carried

    def state(self) -> AppliedState:
        return AppliedState(
            self.epoch, self.examples, self.counted, self._positions.ranges(), self._inexact, self._carried
        )

    def has(self, epoch: int, push: Push) -> bool:
        size = sum(stop - start for start, stop in push.ranges)
        if not all(start < stop for start, stop in push.ranges):
            raise ProtocolError("A push covers an empty range.")
        if len(push.ranges) > 1 and len(RangeSet(push.ranges)) != size:
            raise ProtocolError(f"A push of {push.ranges} covers some examples twice.")
        if epoch != self.epoch:
            return epoch < self.epoch
        held = sum(self._positions.overlap(start, stop) for start, stop in push.ranges)
        if 0 < held < size:
            raise ProtocolError(f"A push of {push.ranges} overlaps in part with what is applied already.")
        return held > 0

    def add(self, epoch: int, push: Push) -> None:
        """Examples that were carried into an epoch count as inexact in it, until a push redeems them."""
        if epoch > self.epoch:
            self.epoch, self._positions, self.examples, self.counted = epoch, RangeSet(), 0, 0
            self._inexact, self._carried = self._carried, 0
        for start, stop in push.ranges:
            self._positions.add(start, stop)
        self.examples += push.examples
        self.counted += push.counted
        self.redeem(push)
        self._inexact += push.inexact
        self._carried += push.carried

    def redeem(self, push: Push) -> None:
        recent = min(push.redeemed, self._carried)
        self._carried, self._inexact = self._carried - recent, max(self._inexact - push.redeemed + recent, 0)
