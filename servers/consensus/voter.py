"""Raft's votes and campaigns, with pre-vote.

See Ongaro, "Consensus: Bridging Theory and Practice", 2014, chapters 3 and 9. Unlike there, terms and votes are not
stored: a server that restarts has a new instance id, and is another voter.

Raft stops for good once a majority is lost. A job with checkpoints does not: when new servers have been started for
all that are silent, they and the survivors elect a leader by force, and that rolls the job back.
"""

from collections.abc import Callable, Mapping

from msgspec import structs

from heteps.coordinator import record
from heteps.protocol.coordinator_client import CoordinatorClient
from heteps.protocol.effects import Coroutine, send
from heteps.protocol.messages.base import Context, Request
from heteps.protocol.messages.raft import Locate, Location, LogPosition, RequestVote
from heteps.servers.consensus.replicated_state import ReplicatedState

_STAGGER_SECONDS = 0.1  # between the campaigns of two voters, in place of Raft's random timeouts
_MOST_NEWCOMERS = 100


class Voter:
    """A server's term and vote, and its campaigns. `step_down` ends its leadership, if it `leads`.

    It votes once a term, and only for a candidate whose state is at least as new as its own. So a term has one leader,
    and that has every committed write.
    """

    def __init__(
        self,
        client: CoordinatorClient,
        state: ReplicatedState,
        leads: Callable[[], bool],
        step_down: Callable[[], None],
    ) -> None:
        self._client, self._state, self._leads, self._step_down = client, state, leads, step_down
        self._id = client.instance_id
        self.term = 0
        self._voted_for: str | None = None
        self._heard = client.awake()  # from a leader
        self._refused_at: LogPosition | None = None  # its own position, when it last found a candidate behind it
        self._rival_for = 0  # the last term for which it has given its pre-vote to a server with a lower id
        self._withdrawn_from = 0  # the last term that it has left to such a server
        self._newcomers: dict[str, None] = {}  # the addresses of servers that have looked for a leader in vain

    @property
    def silence(self) -> float:
        """The seconds since it last heard from a leader, was one, or voted for one."""
        return self._client.awake() - self._heard

    @property
    def timed_out(self) -> bool:
        """Whether the election timeout has passed with no word from a leader."""
        return not self._leads() and self.silence > self._client.deadlines.control / 2

    @property
    def is_member(self) -> bool:
        """Whether its vote counts."""
        return self._id in self._voter_ids

    @property
    def is_ahead(self) -> bool:
        """Whether it has refused a candidate that lacks some of its present state."""
        return self._refused_at == self._state.applied

    def hear_leader(self) -> None:
        self._heard, self._newcomers = self._client.awake(), {}

    def hear_newcomer(self, address: str) -> None:
        """Remember a server that has yet to join, and so may take a lost voter's place in an election by force."""
        if len(self._newcomers) < _MOST_NEWCOMERS:
            self._newcomers[address] = None

    def observe_term(self, term: int) -> None:
        if term > self.term:
            self._step_down()
            self.term, self._voted_for = term, None

    def claim_term(self, term: int) -> None:
        """Enter a term with a vote for itself."""
        self.term, self._voted_for = term, self._id

    def vote(self, candidate: str, ballot: RequestVote) -> bool:
        if ballot.voter != self._id or ballot.term < self.term or not (ballot.transfer or self.timed_out):
            return False
        up_to_date = ballot.forced or ballot.last >= self._state.applied
        if not up_to_date:
            self._refused_at = self._state.applied
        if ballot.pre_vote:
            granted = up_to_date and ballot.term > self.term
            if granted and candidate < self._id:
                self._rival_for = ballot.term
            return granted
        self.observe_term(ballot.term)
        if not up_to_date or self._voted_for not in (None, candidate):
            return False
        self._voted_for, self._heard = candidate, self._client.awake()
        self._client.forget_coordinator(silent=not ballot.transfer)
        return True

    def take_over(self) -> Coroutine[bool]:
        """Campaign at once, as the leader's transferee. Returns whether it has won."""
        return self._campaign(self._voters(), transfer=True)

    def campaign(self) -> Coroutine[bool]:
        """Campaign in its turn, unless a leader is heard by then. Returns whether it has won."""
        yield _STAGGER_SECONDS * self._voter_ids.index(self._id)
        return self.timed_out and (yield from self._campaign(self._voters()))

    def campaign_by_force(self) -> Coroutine[set[str]]:
        """If the voters that answer are no majority, and new servers make up for the others, ask all of those.

        Returns the voters that are gone if it has won, and otherwise none.
        """
        voters, found = self._voters(), (yield from self._find_servers())
        present = {each.instance_id: at for at, each in found.items() if each.instance_id in voters or not each.joined}
        present[self._id] = ""
        gone = voters.keys() - present.keys()
        if 2 * len(gone) < len(voters) or len(present) < len(voters) or any(each.is_leader for each in found.values()):
            return set()
        yield _STAGGER_SECONDS * sorted(present).index(self._id)
        if not self.timed_out:
            return set()
        self.observe_term(max((each.term for each in found.values()), default=0))
        return gone if (yield from self._campaign(present, forced=True)) else set()

    @property
    def _voter_ids(self) -> list[str]:
        return record.VOTERS.get(self._state.entries) or []

    def _voters(self) -> dict[str, str]:
        """The address of each, by instance id."""
        members = record.MEMBER.family(self._state.entries).values()
        known = {member.info.instance_id: member.info.address for member in members}
        return {voter: known.get(voter, "") for voter in self._voter_ids or [self._id]}

    def _find_servers(self) -> Coroutine[dict[str, Location]]:
        """All that answer, by address."""
        client = self._client
        addresses = dict.fromkeys([*client.known(), *map(client.dialable, filter(None, self._voters().values()))])
        addresses |= self._newcomers
        request = Request(Locate(), Context(record.JOB.of(self._state.entries).identity, self._id))
        answers = yield from send([(address, request) for address in addresses], client.deadlines.control / 2)
        return {at: each for at, each in zip(addresses, answers, strict=True) if isinstance(each, Location)}

    def _campaign(self, voters: Mapping[str, str], *, transfer: bool = False, forced: bool = False) -> Coroutine[bool]:
        """A pre-vote comes first, so that a server which is merely cut off deposes nobody when it returns."""
        term = self.term + 1
        ballot = RequestVote("", term, self._state.applied, transfer=transfer, forced=forced)
        if not (transfer or (yield from self._win_pre_vote(voters, ballot))) or term <= self.term:
            return False
        self.claim_term(term)
        return (yield from self._request_votes(voters, ballot)) and term == self.term

    def _win_pre_vote(self, voters: Mapping[str, str], ballot: RequestVote) -> Coroutine[bool]:
        """Two pre-votes cross if a round trip outlasts the stagger, and the votes would then split term after term.

        So the server with the higher id withdraws. It does so once a term, since its rival may reach no majority.
        """
        self._rival_for = 0
        won = yield from self._request_votes(voters, structs.replace(ballot, pre_vote=True))
        if won and self._rival_for == ballot.term > self._withdrawn_from:
            self._withdrawn_from = ballot.term
            return False
        return won

    def _request_votes(self, voters: Mapping[str, str], ballot: RequestVote) -> Coroutine[bool]:
        """Returns whether a majority has granted its vote."""
        job, client = record.JOB.of(self._state.entries), self._client
        others = {voter: address for voter, address in voters.items() if address and voter != self._id}
        sender, votes = Context(job.identity, self._id), 1
        # The last leader is asked only if the others will not do: if it has vanished, that takes a timeout.
        for of_last_leader in (False, True):
            requests = [
                (client.dialable(at), Request(structs.replace(ballot, voter=voter), sender))
                for voter, at in others.items()
                if (voter == job.leader_id) == of_last_leader
            ]
            if requests and 2 * votes <= len(voters):
                votes += (yield from send(requests, client.deadlines.control / 2)).count(True)
        return 2 * votes > len(voters)
