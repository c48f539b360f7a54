"""Deduplication of leased pushes: a shard knows which positions it has applied, so a resent push changes nothing."""

from collections.abc import Sequence

from heteps.errors import ProtocolError
from heteps.protocol.messages.commands import AppliedState
from heteps.protocol.messages.local import Trained
from heteps.protocol.messages.shards import Push
from heteps.protocol.ranges import RangeSet


class AppliedSet:
    """The positions that one optimizer has applied. An epoch opens only once the one before is wholly applied."""

    def __init__(self, state: AppliedState) -> None:
        self.epoch, self.examples, self.counted = state.number, state.examples, state.counted
        self._positions, self._inexact = RangeSet(state.positions), state.inexact
        self._carried, self._tallied, self._anywhere = state.carried, RangeSet(state.tallied), state.anywhere

    def state(self) -> AppliedState:
        counts = self.epoch, self.examples, self.counted, self._positions.ranges(), self._inexact, self._carried
        return AppliedState(*counts, self._tallied.ranges(), self._anywhere)

    def has(self, epoch: int, push: Push) -> bool:
        size = held = 0
        for start, stop in push.ranges:
            if start >= stop:
                raise ProtocolError("A push covers an empty range.")
            size, held = size + stop - start, held + self._positions.overlap(start, stop)
        if len(push.ranges) > 1 and len(RangeSet(push.ranges)) != size:
            raise ProtocolError(f"A push of {push.ranges} covers some examples twice.")
        if epoch != self.epoch:
            return epoch < self.epoch
        if 0 < held < size:
            raise ProtocolError(f"A push of {push.ranges} overlaps in part with what is applied already.")
        return held > 0

    def add(self, epoch: int, push: Push) -> None:
        self._enter(epoch)
        for start, stop in push.ranges:
            self._positions.add(start, stop)
        self.examples += push.examples
        self.counted += push.counted
        if push.redeemed:
            self.redeem(push)
        self._inexact += push.inexact
        self._carried += push.carried

    def untallied(self, epoch: int, trained: Sequence[Trained]) -> list[Trained]:
        """Those parts of a change that are not yet in the epoch's counts and metrics."""
        if epoch != self.epoch:
            return list(trained) if epoch > self.epoch else []
        sets = self._positions, self._tallied
        return [part for part in trained if not any(each.overlap(part.start, part.stop) for each in sets)]

    def add_change(self, epoch: int, trained: Sequence[Trained]) -> None:
        """A change cannot be cut by example, so its positions join the set whether or not they are in it."""
        new = self.untallied(epoch, trained)
        self._enter(epoch)
        self.examples += sum(part.examples for part in new)
        self.counted += sum(part.counted for part in new)
        for part in trained if epoch == self.epoch else ():
            self._positions.add(part.start, part.stop)
            self._inexact += part.inexact

    def _enter(self, epoch: int) -> None:
        """Examples that were carried into an epoch count as inexact in it, until a push redeems them."""
        if epoch > self.epoch:
            self.epoch, self._positions, self.examples, self.counted = epoch, RangeSet(), 0, 0
            self._inexact, self._carried, self._tallied, self._anywhere = self._carried, 0, RangeSet(), []

    def redeem(self, push: Push) -> None:
        recent = min(push.redeemed, self._carried)
        self._carried, self._inexact = self._carried - recent, max(self._inexact - push.redeemed + recent, 0)
