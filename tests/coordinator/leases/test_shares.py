"""The shares by which the outer rule weighs each worker's changes."""

from types import SimpleNamespace

import pytest

from heteps.coordinator.leases.shares import Shares
from heteps.protocol.messages.local import Pace
from heteps.protocol.messages.members import Statistics


class Workers:
    """Workers with the given seconds a step, which report twice a second."""

    def __init__(self, *seconds):
        self.members = [
            SimpleNamespace(name=str(n), statistics=Statistics(pace=Pace(each, 32, 0)))
            for n, each in enumerate(seconds)
        ]
        self.shares, self.now = Shares(SimpleNamespace(workers=lambda: self.members)), 0.0

    def after(self, seconds, training):
        """Each one's share after so long, in which only those made steps."""
        for _ in range(round(2 * seconds)):
            for number, member in enumerate(self.members):
                self.now += 0.5 / len(self.members)
                if number in training:
                    member.statistics.meter = {"pushes": self.now}
                self.shares.fleet_of(member, self.now)
        return [self.shares.fleet_of(member, self.now).share for member in self.members]


def test_shares_follow_the_speeds():
    assert Workers(0.1, 0.2, 0.2).after(5, training={0, 1, 2}) == pytest.approx([0.5, 0.25, 0.25])


def test_workers_that_stand_still_do_not_dilute_the_changes_of_one_that_trains():
    workers = Workers(0.1, 0.1, 0.1, 0.1)
    assert workers.after(4, training={0})[0] == 1
    assert workers.after(1, training={0, 1, 2, 3}) == [0.25] * 4


def test_a_pause_of_all_changes_nothing():
    workers = Workers(0.1, 0.1)
    workers.after(5, training={0, 1})
    workers.after(60, training=set())
    assert workers.after(0.5, training={0}) == [0.5, 0.5]
