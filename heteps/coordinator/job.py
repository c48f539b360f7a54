"""The course of a job: calls open, plans are placed, passes are leased and settled."""

from collections.abc import Callable

from heteps.cluster import Cluster
from heteps.coordinator.calls import Call, opening
from heteps.coordinator.ledger import Ledger
from heteps.coordinator.membership import Member, Membership, listed
from heteps.coordinator.orders import Orders
from heteps.coordinator.plan import Plan, draw_up
from heteps.coordinator.sizing import Sizing
from heteps.coordinator.stream import Stream
from heteps.errors import HetepsError, ProtocolError
from heteps.message import Header


class Job:
    """Methods that return None mean "not yet". `changes` counts the events that can end such a wait."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.membership = Membership(cluster)
        self.orders = Orders()
        self.plan = Plan(0, 0, [], {})
        self.sizing = Sizing({}, 0)
        self.batch_sizes: dict[str, int] = {}  # the last of each worker, whether it is still here or not
        self.passes: list[Ledger] = []
        self.changes = 0
        self.now = 0.0
        self._calls: dict[int, Call] = {}
        self._streams: dict[int, Stream] = {}
        self._batches: dict[int, int] | None = None  # of those in the open pass, until they or their sizes change
        self._gathering: int | None = None  # the call that has not opened yet

    def call(self, worker: Member, request: Header) -> Header | None:
        number = request["number"]
        if number not in self._calls:
            self._calls[number], self._gathering = Call(request), number
        call = self._calls[number]
        if worker.call < number:
            worker.call = number
            problem = call.disagreement(request)
            if problem and call.opening is not None:  # a latecomer, which must not bring the job down
                self.membership.leave(worker)
                self.changes += 1
                self.advance()
                raise HetepsError(problem)
            if call.opening is None:
                call.offers[worker.incarnation] = request["offer"]
                call.error = call.error or problem
            self.advance()
        if call.error and number != self._gathering:
            raise HetepsError(call.error)
        if call.opening is None or not call.ready:
            return None
        if call.result is None:  # the duty is open, and moves on if the chief does
            chief = self.membership.chief()
            if worker is not chief:
                return None
            if call.chief != worker.incarnation:
                self._move_duty(call, worker)
                return None
        return {
            "opening": call.opening,
            "result": call.result,
            "is_chief": call.chief == worker.incarnation,
            "plan": self.plan.version,
        }

    def finish(self, worker: Member, request: Header) -> Header:
        """The chief has done its duty for a call."""
        call = self._calls[request["number"]]
        if call.result is None and call.chief == worker.incarnation:
            call.result = request["result"]
            self.changes += 1
        return {}

    def lease(self, worker: Member, request: Header) -> Header | None:
        ledger = self.passes[request["pass"]]
        if ledger.result is None:
            if worker.call > ledger.call:  # a late copy of a request: nobody would work on its lease
                raise ProtocolError(f"{worker.name} has left this epoch, so it gets no lease.")
            if ledger.hear(worker.incarnation, request):
                self.changes += ledger.lock_step
                if self.sizing.observe(worker.name, request["batch"], request["seconds"], self.now):
                    self._batches = None
            if self._batches is None:
                self._size_batches()
                self._batches = {taker.incarnation: self.sizing.sizes[taker.name] for taker in self._takers(ledger)}
            held = len(ledger.holders)
            if leased := ledger.lease(worker.incarnation, request, self._batches):
                self.changes += ledger.lock_step and len(ledger.holders) > held
                return {**leased, "lone": self.sizing.lone}
            if ledger.drained and not self.orders.pending:
                self.advance()
        return None if ledger.result is None else {"settled": ledger.result}

    def draw(self, worker: Member, request: Header) -> Header:
        if request["stream"] not in self._streams:
            self._streams[request["stream"]] = Stream([each.incarnation for each in self._ranked()])
        return {"batch": self._streams[request["stream"]].draw(worker.incarnation, request["sequence"])}

    def awaited(self, request: Header) -> str:
        """In words, what a parked request is waiting for."""
        workers = self.membership.live_workers()
        if self.orders.pending:
            return f"{listed(self.orders.pending)} to answer the coordinator"
        if request["op"] == "lease":
            ledger = self.passes[request["pass"]]
            holders = listed(worker.name for worker in workers if worker.incarnation in ledger.holders)
            return f"{holders or 'the other workers'} to finish the {'step' if ledger.lock_step else 'epoch'}"
        if behind := [worker.name for worker in workers if worker.call < request["number"]]:
            return f"{listed(behind)} to reach the same point of the script"
        return "the chief to send its weights"

    def advance(self) -> None:
        """Do whatever has become possible: settle the open pass, else open the next call."""
        self._batches = None  # a worker may have come, gone or moved on
        if self.orders.pending:
            return
        workers = self.membership.live_workers()
        if self.passes and (ledger := self.passes[-1]).result is None:
            takers = self._takers(ledger)
            self.changes += ledger.keep_only({taker.incarnation for taker in takers})
            if not takers:
                ledger.abandon()
            if ledger.drained:
                self._settle(ledger)
        elif self._gathering is not None and workers and all(w.call >= self._gathering for w in workers):
            number, self._gathering = self._gathering, None
            self._open(number, self._calls[number])

    def _takers(self, ledger: Ledger) -> list[Member]:
        return [worker for worker in self._ranked() if worker.call <= ledger.call]

    def _settle(self, ledger: Ledger) -> None:
        def settled(results: list[Header]) -> None:
            shards = [shard for result in results for shard in result["shards"]]
            ledger.settle(shards, self.now, takers=bool(self._takers(ledger)))

        self._order_settle(ledger.number, settled)

    def _move_duty(self, call: Call, chief: Member) -> None:
        """The old chief may still be sending its weights, so it is fenced before the new one starts."""

        def fenced(results: list[Header]) -> None:
            call.ready = True

        call.chief, call.ready = chief.incarnation, False
        self._order_settle(len(self.passes) - 1, fenced)

    def _order_settle(self, number: int, then: Callable[[list[Header]], None]) -> None:
        order = {"op": "settle", "pass": number, "fenced": list(self.membership.fenced)}
        self.orders.issue({p.capacity.name: order for p in self.plan.placements if p.bytes}, then)
        self.changes += 1

    def _open(self, number: int, call: Call) -> None:
        self.changes += 1
        chief = self.membership.chief()
        assert chief
        offers, call.offers = call.offers, {}
        if call.error:
            return
        offer, terms = offers[chief.incarnation], call.first["terms"]
        call.chief, call.ready = chief.incarnation, True
        call.result = None if call.first["duty"] else {}
        call.opening = opening(offer, list(offers.values()))
        match call.first["kind"]:
            case "declare":
                try:
                    call.opening |= self._place(call, terms, offer["iterations"])
                except HetepsError as error:
                    call.error = str(error)
            case "pass" if not any(placement.bytes for placement in self.plan.placements):
                call.error = "An epoch cannot start while the servers hold no variables. Declare a model first."
            case "pass":
                self._size_batches()
                self.passes.append(self.plan.ledger(len(self.passes), number, terms, offer["seed"], self.now))
                call.opening["pass"] = self.passes[-1].number
            case "share" if "logs" in offer and self.passes:
                self.passes[-1].logs = offer["logs"]

    def _size_batches(self) -> None:
        groups = self.membership.groups()
        self.sizing.admit({worker.name: groups[worker.name] for worker in self._ranked()})
        self.batch_sizes |= self.sizing.sizes

    def _ranked(self) -> list[Member]:
        return sorted(self.membership.live_workers(), key=lambda worker: self.membership.ranks[worker.name])

    def _place(self, call: Call, terms: Header, iterations: list[int]) -> Header:
        sizing, groups = Sizing(terms, terms["reference"]), self.membership.groups()
        sizing.admit({worker.name: groups[worker.name] for worker in self._ranked()})
        sizing.check()
        self.plan, orders, routes = draw_up(
            self.plan.version + 1, terms, iterations, sizing.sizes.values(), self.membership
        )
        self.sizing, self.batch_sizes = sizing, dict(sizing.sizes)

        def placed(results: list[Header]) -> None:
            call.ready = True

        call.ready = False
        self.orders.issue(orders, placed)
        return {"plan": self.plan.version, "shards": routes}
