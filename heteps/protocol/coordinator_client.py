"""A client of the coordinator, wherever that is now. Every wait says what it is for, and has a deadline."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from heteps.config.address import LOOPBACK, is_loopback
from heteps.config.deadlines import Deadlines, DelayEstimate
from heteps.errors import HetepsError, JobEnded, JobFailed, LinkError, OtherJob
from heteps.protocol.effects import Await, Coroutine, Now, Start, send
from heteps.protocol.messages.base import Context, Failure, Message, Request, Waiting, accepted, retryable
from heteps.protocol.messages.members import Join, Joined, ServerList
from heteps.protocol.messages.raft import Locate, Location

T = TypeVar("T")

RETRY_SECONDS = 0.1
FAREWELL_SECONDS = 3.0  # how long a member tries to say that it leaves, and an ended job to tell its members
_NOTICE_SECONDS = 10.0
_PAUSE_FOR_EACH = 0.05  # server, after a search that has long been in vain
_WILDCARDS = ("0.0.0.0", "[::]")


def notice_seconds(timeout: float) -> float:
    """How often a wait is mentioned."""
    return min(_NOTICE_SECONDS, timeout / 3)


class CoordinatorClient:
    """A process's way to the coordinator: it finds the leader among the servers, and retries requests.

    Several coroutines of one member may share it. `say` is given what the user should know. `awake` is a clock for
    deadlines, which stands still whenever the process does.
    """

    def __init__(
        self,
        who: str,
        addresses: Iterable[str],
        deadlines: Deadlines,
        now: Now,
        say: Callable[[str], object] = lambda text: None,
        awake: Now | None = None,
    ) -> None:
        self.who, self._deadlines, self.now, self.say, self.awake = who, deadlines, now, say, awake or now
        self._delay, self._answered = DelayEstimate(), self.awake()
        self.job: str | None = None  # known from joining, and then no other job will do
        self.instance_id, self.incarnation = "", 0
        self.unreachable: tuple[str, float] | None = None  # a server that does not answer, and until when that holds
        self.own_address = ""  # of a server
        self.coordinator: str | None = None
        self.job_end: JobFailed | JobEnded | None = None
        self.servers: dict[str, str] = {}  # the instance ids of those that have answered a search, by address
        self.announced: list[str] = []  # what the job's servers call themselves, as last heard
        self._given = list(addresses)
        self._aliases: dict[str, str] = {}  # what a server calls itself, and how this member has reached it
        self._first_host: str | None = None
        self._lost: tuple[str | None, float] = None, -math.inf  # the last coordinator, if it fell silent, and when
        self._elects = False  # whether the servers choose a new coordinator when theirs is gone

    @property
    def deadlines(self) -> Deadlines:
        delay = self._delay.at(self.now())
        return self._deadlines._replace(delay=delay) if delay else self._deadlines

    def context(self, plan: int = 0, shard: int = 0) -> Context:
        server, until = self.unreachable or (None, 0.0)
        unreachable = server if server and self.now() < until else None
        return Context(self.job, self.instance_id, self.who, self.incarnation, plan, shard, unreachable)

    def join(self, message: Join) -> Coroutine[Joined]:
        """Wait for the job to start. Returns this member's place in it."""
        joined = yield from self.ask(message)
        self.job, self.who, self.incarnation = joined.job, joined.name, joined.incarnation
        self._elects, self._deadlines = joined.copies > 1, self._deadlines._replace(silence=joined.silence)
        return joined

    def ask(self, message: Message[T], seconds: float | None = None) -> Coroutine[T]:
        """Every request may be repeated, so one that is lost or told to wait is sent again."""
        wait = Wait(self, seconds)
        while True:
            answer = yield from self.attempt(message)
            if answer is None:
                wait.go_on(self.sought, error=LinkError)
                yield RETRY_SECONDS
            elif isinstance(answer, Waiting):
                wait.go_on(answer.reason, answer.progress)
            else:
                return answer

    def attempt(self, message: Message[T]) -> Coroutine[T | Waiting | None]:
        """One try. None means that no coordinator has answered."""
        self.check()
        address = self.coordinator or (yield from self.locate())
        if address is None:
            return None
        started, timeout = self.awake(), self.deadlines.control
        (answer,) = yield from send([(address, Request(message, self.context()))], timeout)
        self._time(started, timeout, answered=not retryable(answer))
        if not isinstance(answer, Failure):
            if isinstance(answer, ServerList) and answer.addresses:
                self.announced = answer.addresses
            return answer
        if retryable(answer) or (self._elects and answer.is_a(OtherJob)):
            if self.coordinator == address:
                self.forget_coordinator(silent=self.timed_out(started, timeout))
            return None
        if isinstance(error := answer.error(), JobFailed | JobEnded):
            self.job_end = error
        raise error

    def forget_coordinator(self, *, silent: bool) -> None:
        """Search for the coordinator from now on. Silence suggests that it is dead, and a link that breaks does not."""
        if self.coordinator:
            self.coordinator, self._lost = None, (self.coordinator if silent else None, self.now())

    def timed_out(self, started: float, timeout: float) -> bool:
        """Whether a request that was sent at `started`, on the `awake` clock, has used up its timeout."""
        return self.awake() - started > 0.99 * timeout  # a link's timer may ring a little early

    def check(self) -> None:
        """Raise what any coroutine has heard of the job's end."""
        if self.job_end:
            raise type(self.job_end)(str(self.job_end))

    def locate(self) -> Coroutine[str | None]:
        """Find the coordinator's address: ask every known server, and then those that they point to."""
        addresses, timeout, (last, since), avoided = self.known(), self.deadlines.bulk, self._lost, None
        if len(addresses) > 1 and self.now() - since < self.deadlines.silence:
            # If the last coordinator has vanished, waiting for it would hold up the answers of the others.
            timeout = self.deadlines.control / 2
            if self._elects and self.now() - since < self._deadlines.control:
                avoided = last  # the others may point to it until they have elected another
        request = Request(Locate("" if self.job else self.own_address), self.context())
        for _ in range(2):
            started = self.awake()
            sent = yield Start([(address, request) for address in addresses], timeout)
            replies = yield Await(sent, partial(self._has_found, addresses))
            answers: dict[str, Any] = dict(zip(addresses, replies, strict=True))
            heard = {address: answer for address, answer in answers.items() if isinstance(answer, Location)}
            self.servers |= {address: location.instance_id for address, location in heard.items()}
            if leaders := [address for address, location in heard.items() if location.is_leader]:
                address = max(leaders, key=lambda address: heard[address].term)
                self._aliases[heard[address].address] = self.coordinator = address
                self._first_host = self._first_host or _host(address)
                return address
            self._time(started, timeout, answered=False)
            for address, answer in answers.items():
                # Only at a given address, since another job may have a port that one of our servers has left.
                if address in self._given and not self._elects and not retryable(answer):
                    accepted(answer)
            pointers = (_beside(address, each.leader) for address, each in heard.items() if each.leader)
            failed = addresses if self.timed_out(started, timeout) else heard
            if not (addresses := [each for each in dict.fromkeys(pointers) if each not in failed and each != avoided]):
                break
        if self.job and self.now() - since > self.deadlines.control:  # every member is asking every server
            yield min(_PAUSE_FOR_EACH * len(self.announced), self.deadlines.control / 4)
        return None

    @property
    def sought(self) -> str:
        return f"{'the coordinator' if self.job else 'a server'} at {' or '.join(self.known())}"

    def dialable(self, address: str) -> str:
        """How to reach a server that calls itself `address`. A wildcard means the first server's machine."""
        if address in self._aliases:
            return self._aliases[address]
        if _host(address) not in _WILDCARDS:
            return address
        host = LOOPBACK if self._first_host in (None, *_WILDCARDS) else self._first_host
        return f"{host}:{address.rpartition(':')[2]}"

    def _has_found(self, asked: list[str], answers: list[Any]) -> bool:
        """Whether a search may end before all have answered: the rest are a minority, and thought to be dead.

        A live server is waited for, since the slowest to answer may be the leader.
        """
        heard = [answer for answer in answers if isinstance(answer, Location)]
        silent = {address for address, answer in zip(asked, answers, strict=True) if answer is None}
        live = set(map(self.dialable, self.announced)) - {self._lost[0]}
        return any(each.is_leader for each in heard) or (
            self._elects and 2 * len(heard) > len(asked) and silent.isdisjoint(live)
        )

    def _time(self, started: float, timeout: float, *, answered: bool) -> None:
        """Learn the delay from an answer. A timeout doubles it, and timeouts that go on show one that was unknown."""
        now = self.awake()
        if answered:
            self._delay.observe(now - started, self.now())
            self._answered = now
        elif self.timed_out(started, timeout):
            least = timeout / 4 if now - self._answered > self._deadlines.silence else 0.0
            self._delay.raise_to(max(2 * self.deadlines.delay, least), self.now())

    def known(self) -> list[str]:
        return list(dict.fromkeys([*self._given, *map(self.dialable, self.announced)]))


class Wait:
    """The deadline of one wait, which starts again whenever the job makes progress, and its periodic notice."""

    def __init__(self, client: CoordinatorClient, seconds: float | None = None) -> None:
        self._client = client
        self._seconds = seconds or client.deadlines.timeout
        self._since = self._noticed = client.awake()
        self._progress: int | None = None

    def go_on(self, what: str, progress: int | None = None, error: type[HetepsError] = HetepsError) -> None:
        """Raise `error` if the deadline has passed. Otherwise say now and then what is being waited for."""
        client, now = self._client, self._client.awake()
        if progress not in (None, self._progress):
            self._progress, self._since = progress, now
        if now - self._since > self._seconds:
            raise error(
                f"{client.who} has waited {self._seconds:g} s for {what}. "
                "Start or restart what is missing, or raise --timeout (HETEPS_TIMEOUT)."
            )
        self.notice(client.who, what)

    def notice(self, who: str, what: str) -> None:
        client = self._client
        if client.awake() - self._noticed > notice_seconds(client.deadlines.timeout):
            self._noticed = client.awake()
            client.say(f"{who} is waiting for {what}.")


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def _beside(asked: str, pointer: str) -> str:
    """The address that a server points to, as seen from here: the loopback of another machine is not ours."""
    own = _host(pointer) in _WILDCARDS or is_loopback(_host(pointer).strip("[]"))
    return f"{_host(asked)}:{pointer.rpartition(':')[2]}" if own else pointer
