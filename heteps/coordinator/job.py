"""The course of a job: calls open, plans are placed, passes are leased and settled."""

from collections.abc import Callable
from typing import NamedTuple

from heteps.cluster import Cluster
from heteps.coordinator.calls import Call
from heteps.coordinator.ledger import Ledger
from heteps.coordinator.membership import Member, Membership, listed
from heteps.coordinator.orders import Orders
from heteps.errors import HetepsError, ProtocolError
from heteps.layout import Layout, Variable
from heteps.message import Header
from heteps.optimizers.batches import batch_sizes, expected_lag
from heteps.placement import Placement, place


class Plan(NamedTuple):
    version: int
    reference: int
    placements: list[Placement]


class Job:
    """Methods that return None mean "not yet". `changes` counts the events that can end such a wait."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.membership = Membership(cluster)
        self.orders = Orders()
        self.plan = Plan(0, 0, [])
        self.batch_sizes: dict[str, int] = {}
        self.passes: list[Ledger] = []
        self.changes = 0
        self.now = 0.0
        self._calls: dict[int, Call] = {}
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
            if request["stop"]:
                ledger.stop()
            if worker.name not in self.batch_sizes:
                self._size_batches()
            batch, fleet = self.batch_sizes[worker.name], sum(self.batch_sizes.values())
            leased = ledger.lease(worker.incarnation, request["sequence"], batch, request["batches"], fleet)
            if leased:
                return {"range": leased, "batch": batch, "lone": fleet == batch == self.plan.reference}
            if ledger.drained:
                self.advance()
        return None if ledger.result is None else {"settled": ledger.result}

    def awaited(self, request: Header) -> str:
        """In words, what a parked request is waiting for."""
        workers = self.membership.live_workers()
        if self.orders.pending:
            return f"{listed(self.orders.pending)} to answer the coordinator"
        if request["op"] == "lease":
            ledger = self.passes[request["pass"]]
            return f"{listed(w.name for w in workers if w.incarnation in ledger.holders)} to finish the epoch"
        if behind := [worker.name for worker in workers if worker.call < request["number"]]:
            return f"{listed(behind)} to reach the same point of the script"
        return "the chief to send its weights"

    def advance(self) -> None:
        """Do whatever has become possible: settle the open pass, else open the next call."""
        if self.orders.pending:
            return
        workers = self.membership.live_workers()
        if self.passes and (ledger := self.passes[-1]).result is None:
            takers = self._takers(ledger)
            for holder in ledger.holders.keys() - takers:
                ledger.release(holder)
            if not takers:
                ledger.abandon()
            if ledger.drained:
                self._settle(ledger)
        elif self._gathering is not None and workers and all(w.call >= self._gathering for w in workers):
            number, self._gathering = self._gathering, None
            self._open(number, self._calls[number])

    def _takers(self, ledger: Ledger) -> set[int]:
        return {w.incarnation for w in self.membership.live_workers() if w.call <= ledger.call}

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
        call.opening = {"offer": offer, "stop": any(each.get("stop") for each in offers.values())}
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
                self.passes.append(Ledger(len(self.passes), number, terms, offer["seed"], self.now))
                call.opening["pass"] = self.passes[-1].number
            case "share" if "logs" in offer and self.passes:
                self.passes[-1].logs = offer["logs"]

    def _size_batches(self) -> None:
        sizes = batch_sizes(self.membership.groups(), self.plan.reference)
        self.batch_sizes = {worker.name: sizes[worker.name] for worker in self.membership.live_workers()}

    def _place(self, call: Call, terms: Header, iterations: int) -> Header:
        layout = Layout([Variable.from_wire(wire) for wire in terms["variables"]])
        placements = place(layout, self.membership.capacities(), len(self.membership.live_workers()))
        self.plan = Plan(self.plan.version + 1, terms["reference"], placements)
        self._size_batches()
        common = {
            "optimizers": 1,
            "reference": self.plan.reference,
            "lag": expected_lag(self.batch_sizes.values(), self.plan.reference),
            "iterations": iterations,
        }
        orders: dict[str, Header] = {}
        routes: list[Header] = []
        for placement in placements:
            name = placement.capacity.name
            orders[name] = {"op": "place", "plan": self.plan.version, "shards": []}
            if placement.bytes:
                cuts = zip(layout.sections, placement.pieces, strict=True)
                pieces = [[section.rule.to_wire(), stop - start] for section, (start, stop) in cuts]
                orders[name]["shards"] = [{**common, "shard": len(routes), "counts": not routes, "pieces": pieces}]
                joined = self.membership.members[name].joined
                address = None if joined["first"] else joined["address"]  # workers know the first one's
                routes.append({"server": name, "address": address, "pieces": placement.pieces})

        def placed(results: list[Header]) -> None:
            call.ready = True

        call.ready = False
        self.orders.issue(orders, placed)
        return {"plan": self.plan.version, "shards": routes}
