"""A declared model: where its bytes lie, and what the servers and the workers are told of that."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from heteps.coordinator.ledger import Ledger
from heteps.coordinator.membership import Membership
from heteps.coordinator.modes import BoundedLedger, SyncLedger
from heteps.layout import Layout, Variable
from heteps.message import Header
from heteps.optimizers.batches import expected_lag
from heteps.placement import Placement, place


class Plan(NamedTuple):
    version: int
    reference: int
    placements: list[Placement]
    terms: Header

    def ledger(self, number: int, call: int, terms: Header, seed: int, now: float) -> Ledger:
        """For a new pass, in this model's mode."""
        arguments = number, call, terms, seed, now
        match self.terms.get("mode"):
            case "sync":
                return SyncLedger(*arguments, self.reference)
            case "bounded":
                return BoundedLedger(*arguments, int(self.terms["max_staleness"] * self.reference))
        return Ledger(*arguments)


def draw_up(
    version: int, terms: Header, iterations: list[int], batches: Collection[int], membership: Membership
) -> tuple[Plan, Mapping[str, Header], list[Header]]:
    """The plan, each server's order, and each shard's route."""
    layout = Layout([Variable.from_wire(wire) for wire in terms["variables"]])
    reference, mode, correction = terms["reference"], terms.get("mode"), terms.get("correction", "full")
    # A sync round's sum is budgeted as one more worker's buffers.
    placements = place(layout, membership.capacities(), len(batches) + (mode == "sync"))
    lag = 0 if mode == "sync" else expected_lag(batches, reference)
    if mode == "bounded":
        lag = min(lag, terms["max_staleness"])
    common = {"reference": reference, "lag": lag, "iterations": iterations, "correction": correction}
    orders: dict[str, Header] = {}
    routes: list[Header] = []
    for placement in placements:
        name = placement.capacity.name
        orders[name] = {"op": "place", "plan": version, "shards": []}
        if placement.bytes:
            cuts = zip(layout.sections, placement.pieces, strict=True)
            pieces = [[section.rule.to_wire(), stop - start, section.optimizer] for section, (start, stop) in cuts]
            orders[name]["shards"] = [{**common, "shard": len(routes), "counts": not routes, "pieces": pieces}]
            joined = membership.members[name].joined
            address = None if joined["first"] else joined["address"]  # workers know the first one's
            routes.append({"server": name, "address": address, "pieces": placement.pieces})
    return Plan(version, reference, placements, terms), orders, routes
