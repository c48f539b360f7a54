"""The coordinator's face: a request and the time go in, and replies come out."""

from collections.abc import Hashable

from heteps.cluster import Cluster
from heteps.coordinator.job import Job
from heteps.coordinator.membership import Member, listed
from heteps.coordinator.status import describe
from heteps.errors import HetepsError, JobFailed, ProtocolError
from heteps.message import Header, refusal

Replies = list[tuple[Hashable, Header]]

PARK_SECONDS = 0.4  # then a parked request is told what it waits for, and is sent again
FAREWELL_SECONDS = 3.0  # how long an ended job stays to tell its members


class Coordinator:
    """Every request may be repeated. One that cannot be answered yet is parked under its caller's ticket."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._job = Job(cluster)
        self._members = self._job.membership
        self._timeout = timeout
        self._parked: dict[Hashable, tuple[Header, float]] = {}
        self._last_join = 0.0
        self._activity = 0
        self._ended: float | None = None
        self._failure: str | None = None

    def handle(self, ticket: Hashable, request: Header, now: float) -> Replies:
        self._job.now, before = now, self._job.changes
        reply = self._answer(request)
        if reply is None:
            self._parked[ticket] = (request, now)
        if self._job.changes != before:
            self._end_if_done()
        return ([] if reply is None else [(ticket, reply)]) + self._wake(before)

    def tick(self, now: float) -> Replies:
        """Enforce deadlines. Call it several times a second."""
        self._job.now, before = now, self._job.changes
        advice = "or raise --timeout (HETEPS_TIMEOUT)"
        if now - self._last_join > self._timeout and (missing := self.missing()):
            self._fail(f"The job has waited {self._timeout:g} s for {missing}. Start what is missing, {advice}.")
        for member in self._members.members.values():
            if member.live and now - member.seen > self._timeout:
                self._fail(
                    f"{member.name} (process {member.joined['pid']} on {member.joined['host']}) has not "
                    f"answered for {self._timeout:g} s. Run the job again, {advice}."
                )
        replies = self._wake(before)
        for ticket, (request, since) in list(self._parked.items()):
            if now - since < PARK_SECONDS:
                break
            del self._parked[ticket]
            progress = self._activity + self._job.changes
            replies.append((ticket, {"waiting": self._awaited(request), "progress": progress}))
        return replies

    def missing(self) -> str | None:
        """In words, who has yet to join."""
        names = [] if self._members.ranks or self._ended is not None else self._members.missing()
        return f"{listed(names)} to join" if names else None

    def over(self, now: float) -> bool:
        """Whether the job has ended, and every member has heard so or has had its time to."""
        untold = (member.live and not member.told for member in self._members.members.values())
        return self._ended is not None and (now - self._ended > FAREWELL_SECONDS or not any(untold))

    def _wake(self, before: int) -> Replies:
        replies: Replies = []
        while self._job.changes != before:
            before = self._job.changes
            for ticket, (request, _) in list(self._parked.items()):
                if (reply := self._answer(request)) is not None:
                    del self._parked[ticket]
                    replies.append((ticket, reply))
        return replies

    def _answer(self, request: Header) -> Header | None:
        try:
            match request["op"]:
                case "status":
                    first = request.get("epochs_from", 0)
                    return {"status": describe(self._job, self._ended, self._failure, self.missing(), first)}
                case "join":
                    return self._join(request)
                case "exited":  # from a launcher, which sees processes end
                    self._members.excuse(request["name"], self._job.now)
                    return self._departed()
                case "abort":
                    self._fail(request["reason"])
                    return {}
            return self._answer_member(self._members.find(request), request)
        except HetepsError as error:
            return refusal(error)

    def _answer_member(self, member: Member, request: Header) -> Header | None:
        member.seen = self._job.now
        if member.live and (statistics := request.get("statistics")):  # those that it left with are final
            self._activity += statistics.get("activity") != member.statistics.get("activity")
            member.statistics = statistics
        if request["op"] == "fail" and member.live:
            self._fail(request["reason"])
        if self._failure and request["op"] != "leave":
            member.told = True
            raise JobFailed(self._failure)
        match request["op"]:
            case "heartbeat" | "fail":
                return {}
            case "leave":
                self._members.leave(member)
                return self._departed()
            case _ if not member.live:
                raise HetepsError(f"{member.name} has left the job.")
            case "orders":
                return self._orders(member, request)
            case "call":
                return self._job.call(member, request)
            case "finish":
                return self._job.finish(member, request)
            case "draw":
                return self._job.draw(member, request)
            case "lease":
                return self._job.lease(member, request)
        raise ProtocolError(f"The coordinator has no operation '{request['op']}'.")

    def _join(self, request: Header) -> Header | None:
        if self._ended is not None:
            if waiting := self._members.with_token(request["token"]):
                waiting.told = True
            raise JobFailed(self._failure or "The job has already ended.")
        joins = self._members.joins
        member = self._members.join(request, self._job.now)
        member.seen = self._job.now
        if self._members.joins != joins:
            self._last_join = self._job.now
            self._activity += 1
            # Only the last of the first members ends a wait. A later one may replace the chief, or a lease's holder.
            if not self.missing():
                self._job.changes += 1
                self._job.advance()
        if not member.live:
            raise HetepsError(f"{member.name} has left the job, or another process has replaced it.")
        identity = {"name": member.name, "incarnation": member.incarnation}
        if member.role == "server":
            return identity
        if not self._members.ranks:
            return None
        return identity | self._members.position(member) | {"is_chief": member is self._members.chief()}

    def _orders(self, server: Member, request: Header) -> Header | None:
        if "done" in request and self._job.orders.report(server.name, request["done"], request["result"]):
            self._job.changes += 1
            self._job.advance()
        return {"op": "end"} if self._ended is not None else self._job.orders.pending.get(server.name)

    def _departed(self) -> Header:
        self._job.changes += 1
        if self._ended is None:
            self._job.advance()
        return {}

    def _end_if_done(self) -> None:
        busy = self._job.orders.pending or self._members.live_workers() or self._members.missing()
        if self._ended is None and not busy:
            self._ended = self._job.now
            self._job.changes += 1

    def _fail(self, reason: str) -> None:
        if self._ended is None:
            self._ended, self._failure = self._job.now, reason
            self._job.changes += 1

    def _awaited(self, request: Header) -> str:
        if request["op"] in ("call", "lease"):
            return self._job.awaited(request)
        return (self.missing() or "the job to start") if request["op"] == "join" else "an order"
