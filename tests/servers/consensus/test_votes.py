"""To whom one server gives its vote."""

import pytest

from heteps.config.deadlines import Deadlines
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.messages.base import Context, Request
from heteps.protocol.messages.raft import LogPosition, RequestVote, StateDiff
from heteps.servers.consensus.election import Election

DEADLINES = Deadlines(60)
OWN = LogPosition(2, 5)
either_ballot = pytest.mark.parametrize("pre_vote", [False, True], ids=["vote", "pre-vote"])


class Voter:
    """A follower at position `OWN`. Its election timeout passes before each ballot, unless `after` is less."""

    def __init__(self):
        self.now = 0.0
        client = CoordinatorClient("s-1", [], DEADLINES, lambda: self.now)
        client.instance_id = "voter"
        self.election = Election(client, checkpoints=None, agent=None)
        self.election.state.receive(StateDiff([], 0, OWN, False, {}))
        self.election.voter.term = OWN.term

    def grants(self, candidate, term, last=OWN, *, to="voter", after=DEADLINES.silence, **kind):
        self.now, answers = self.now + after, []
        request = Request(RequestVote(to, term, last, **kind), Context(instance_id=candidate))
        self.election.on_request_vote(request, answers.append)
        (answer,) = answers
        return answer


@pytest.mark.parametrize("transfer", [False, True])
def test_one_vote_a_term(transfer):
    voter = Voter()
    ballots = [("a", 3), ("b", 3), ("a", 3), ("b", 4), ("a", 4)]
    assert [voter.grants(*ballot, transfer=transfer) for ballot in ballots] == [True, False, True, True, False]


@either_ballot
@pytest.mark.parametrize(
    ("last", "granted"), [((1, 99), False), ((2, 4), False), ((2, 5), True), ((2, 6), True), ((3, 0), True)]
)
def test_a_vote_goes_only_to_a_state_at_least_as_new(last, granted, pre_vote):
    assert Voter().grants("a", 4, LogPosition(*last), pre_vote=pre_vote) is granted


def test_a_transfer_does_not_excuse_an_older_state():
    assert not Voter().grants("a", 3, LogPosition(2, 4), transfer=True)


def test_a_refused_candidate_raises_the_term_and_leaves_the_vote_free():
    voter = Voter()
    assert not voter.grants("a", 7, LogPosition(1, 0))
    assert voter.election.voter.term == 7
    assert voter.grants("b", 7)


@either_ballot
def test_no_vote_for_an_older_term(pre_vote):
    voter = Voter()
    assert not voter.grants("a", 1, pre_vote=pre_vote)
    assert voter.election.voter.term == 2


def test_no_pre_vote_for_a_term_that_has_begun():
    assert not Voter().grants("a", 2, pre_vote=True)


@either_ballot
def test_no_vote_in_the_place_of_another_instance(pre_vote):
    """A server that has restarted has forgotten whom it voted for."""
    voter = Voter()
    assert not voter.grants("a", 3, to="the voter before its restart", pre_vote=pre_vote)
    assert voter.election.voter.term == 2


def test_a_pre_vote_changes_no_term_and_promises_nothing():
    voter = Voter()
    assert voter.grants("a", 9, pre_vote=True)
    assert voter.grants("b", 9, pre_vote=True, after=0)
    assert voter.election.voter.term == 2
    assert voter.grants("c", 3, after=0)


def test_a_vote_gives_its_candidate_an_election_timeout_to_take_over():
    voter = Voter()
    assert voter.grants("a", 3)
    assert not voter.grants("b", 4, after=0.1)
    assert voter.grants("b", 4)
