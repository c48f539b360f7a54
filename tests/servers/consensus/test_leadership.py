"""Who leads a cluster of servers through partitions and deaths, and when a leader may answer."""

import random

import pytest

from heteps.config.deadlines import Deadlines
from heteps.protocol.messages.base import Request
from heteps.protocol.messages.leases import Drawn
from heteps.protocol.messages.raft import Follow, LogPosition, RequestVote
from heteps.servers.consensus.leader import NOT_LEADER
from heteps.testing.network import Fate
from tests.servers.consensus.raft_cluster import RaftCluster

DEADLINES = Deadlines(600)
ELECTION_TIMEOUT = DEADLINES.control / 2


def ballot(raft, candidate, voter, **kind):
    """The answer to a ballot for the next term, from a candidate with the newest state."""
    leader = raft.election(raft.leader)
    message = RequestVote(raft.context(voter).instance_id, leader.voter.term + 1, leader.state.applied, **kind)
    return raft.deliver(voter, Request(message, raft.context(candidate)))


def assert_no_batch_twice(raft):
    drawn = [batch for worker in raft.workers for batch in worker.batches]
    assert len(drawn) == len(set(drawn))


@pytest.mark.parametrize("voter", ["s-0", "s-1"], ids=["the leader", "a follower"])
def test_no_vote_while_a_leader_is_heard_unless_it_is_a_transfer(voter):
    raft = RaftCluster()
    for _ in range(30):
        raft.run_for(0.1)
        assert ballot(raft, "s-2", voter, pre_vote=True) is False
        assert ballot(raft, "s-2", voter) is False
    assert raft.leaders() == {"s-0": 1} and raft.election(voter).voter.term == 1
    assert ballot(raft, "s-2", voter, transfer=True) is True
    assert raft.election(voter).voter.term == 2 and voter not in raft.leaders()


def test_a_server_that_was_cut_off_deposes_nobody_on_its_return():
    raft, leaders = RaftCluster(), set()
    raft.watch = lambda: leaders.add(tuple(raft.leaders().items()))
    raft.cut_off("s-1")
    raft.run_for(20)
    raft.cut_off()
    raft.run_until(lambda: raft.context("s-1").instance_id in raft.voters("s-0"), 10)
    raft.run_for(3)
    assert leaders == {(("s-0", 1),)}
    assert [raft.election(name).voter.term for name in raft.running()] == [1, 1, 1]


def test_a_higher_term_makes_a_leader_step_down_and_refuse_what_it_had_not_committed():
    raft = RaftCluster()
    _, answers = raft.write("s-0")
    assert raft.deliver("s-0", Request(Follow(5, LogPosition(), LogPosition()), raft.context("s-1"))) == NOT_LEADER
    assert raft.leaders() == {} and raft.election("s-0").voter.term == 5
    assert answers == raft.write("s-0")[1] == [NOT_LEADER]
    raft.run_until(raft.leaders, 10)
    assert min(raft.leaders().values()) > 5


@pytest.mark.parametrize(("servers", "minority"), [(3, ["s-0"]), (4, ["s-0", "s-1"]), (5, ["s-0", "s-1"])])
def test_a_leader_that_loses_its_majority_steps_down_and_a_minority_elects_nobody(servers, minority):
    raft, leaders = RaftCluster(servers), set()
    raft.cut_off(*minority)
    _, answers = raft.write("s-0")
    raft.run_until(lambda: "s-0" not in raft.leaders(), DEADLINES.bulk + 0.2)
    assert answers == [NOT_LEADER]
    raft.watch = lambda: leaders.update(raft.leaders())
    raft.run_for(15)
    assert not leaders & set(minority)
    assert len(leaders) == (servers != 4)  # a half is no majority either


@pytest.mark.parametrize("servers", [3, 4, 5])
def test_no_answer_leaves_before_a_majority_has_the_write(servers):
    raft = RaftCluster(servers)
    names, majority = raft.running(), servers // 2 + 1
    raft.cut_off("s-0")
    stream, answers = raft.write("s-0")
    for reached in range(1, majority + 1):
        assert not answers
        raft.cut_off(*names[:reached])
        raft.run_for(0.2)
        assert raft.holders(stream) == set(names[:reached])
    assert answers == [Drawn(0, again=False)]


def test_a_followers_position_in_another_term_commits_nothing():
    raft = RaftCluster()
    raft.cut_off("s-0")
    _, answers = raft.write("s-0")
    for term, committed in [(0, False), (1, True)]:
        position = LogPosition(term, raft.election("s-0").state.applied.last_index)
        raft.deliver("s-0", Request(Follow(1, position, position), raft.context("s-1")))
        assert bool(answers) is committed


def test_of_two_followers_only_the_one_with_a_committed_write_can_take_over():
    raft = RaftCluster()
    raft.cut_off("s-1")  # which would campaign first
    stream, answers = raft.write("s-0")
    raft.run_until(lambda: answers, 0.5)
    raft.servers["s-0"].kill()
    raft.run_for(DEADLINES.silence)  # what is held for s-1 is then too late
    raft.cut_off()
    raft.run_until(raft.leaders, 10)
    assert list(raft.leaders()) == ["s-2"]
    raft.run_until(lambda: raft.holders(stream) == {"s-1", "s-2"}, 5)


def test_a_new_terms_record_replaces_what_the_old_leader_had_not_committed():
    raft = RaftCluster()
    raft.cut_off("s-0")
    stream, _ = raft.write("s-0")
    raft.run_for(10)
    assert raft.holders(stream) == {"s-0"}
    raft.cut_off()
    old, new = raft.election("s-0").state, raft.election(raft.leader).state
    raft.run_until(lambda: old.applied == new.applied, 10)
    assert old.entries == new.entries and not raft.holders(stream)


@pytest.mark.parametrize("change", ["two die", "three join"])
def test_voters_change_one_at_a_time_and_only_once_the_last_change_is_committed(change):
    raft = RaftCluster(5)
    # Commits are slow, so the next change is due before the last one is committed.
    raft.fate = lambda sender, receiver, message, *, reply: Fate(late=0.15 * isinstance(message, Follow))
    sets = [raft.voters("s-0")]

    def watch():
        if (voters := raft.voters("s-0")) != sets[-1]:
            assert len(voters ^ sets[-1]) == 1
            knowing = {
                raft.context(name).instance_id for name in raft.running() if raft.voters(name) in (sets[-1], voters)
            }
            assert 2 * len(knowing & sets[-1]) > len(sets[-1])
            sets.append(voters)

    raft.watch = watch
    if change == "two die":
        raft.servers["s-3"].kill()
        raft.servers["s-4"].kill()
    else:
        for name in ("s-5", "s-6", "s-7"):
            raft.server(name)
    raft.run_for(6)
    assert [len(voters) for voters in sets] == ([5, 4, 3] if change == "two die" else [5, 6, 7, 8])
    assert sets[-1] == {raft.context(name).instance_id for name in raft.running()}


@pytest.mark.parametrize("seed", range(4))
def test_a_drained_leader_hands_over_before_any_election_timeout(seed):
    raft = RaftCluster(4, workers=2, seed=seed)
    raft.servers["s-0"].process.terminate()
    raft.run_until(lambda: raft.leaders().keys() - {"s-0"}, ELECTION_TIMEOUT / 2)
    before = max(raft.answered)
    raft.run_until(lambda: "s-0" not in raft.running(), 3)
    raft.run_for(1)
    ((successor, term),) = raft.leaders().items()
    assert term == 2 and raft.servers["s-0"].error is None
    assert [event["text"] for event in raft.status()["events"]] == [
        f"{successor} now coordinates the job.",
        "s-0 is drained, and leaves.",
    ]
    assert all(worker.batches[-1] > before for worker in raft.workers)
    assert_no_batch_twice(raft)


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(10, 100))])
def test_no_term_has_two_leaders_and_a_new_leader_has_every_committed_write(seed):
    chance = random.Random(seed)
    raft, leader_of = RaftCluster(chance.choice([3, 4, 5]), workers=3, seed=seed), {}
    raft.latency = chance.choice([0.002, 0.05, 0.2])
    addresses = [*raft.servers, *(worker.process.name for worker in raft.workers)]

    def watch():
        for name, term in raft.leaders().items():
            leader = raft.election(name).leader
            if term > max(leader_of, default=0):  # it has just been elected
                assert leader.coordinator.job.streams[0].next > max(raft.answered)
            assert leader_of.setdefault(term, leader) is leader

    raft.watch = watch
    raft.cut_off("s-0", addresses[-1])
    raft.run_until(lambda: len(leader_of) > 1, 20)
    for _ in range(10):
        victim = chance.choice([*raft.leaders(), chance.choice(raft.running())])
        match chance.choice(["isolate", "isolate", "split", "heal", "restart"]):
            case "isolate":
                raft.cut_off(victim, *chance.sample(addresses, 2))
            case "split":
                raft.cut_off(*chance.sample(addresses, len(addresses) // 2))
            case "heal":
                raft.cut_off()
            case "restart" if sum(bool(raft.context(name).job) for name in raft.running()) > 2:
                raft.servers[victim].kill()
                raft.server(victim, delay=0.4)
        raft.run_for(chance.uniform(0.5, 7))
    assert_no_batch_twice(raft)
