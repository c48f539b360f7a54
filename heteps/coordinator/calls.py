"""Job-wide calls: numbered steps of the script that every worker reaches, and that take effect once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from heteps.message import Header

_DOING = {"declare": "declaring a model", "pass": "starting an epoch", "share": "waiting for the others"}
_TERMS = {
    "examples": "number of examples",
    "shapes": "shape of the examples",
    "reference": "batch_size",
    "place": "place that they have reached in the script",
    "first_epoch": "initial_epoch",
}


@dataclass
class Call:
    """The first worker to arrive sets the terms. The call opens when all have arrived with the same.

    The chief may then have a duty, such as sending its weights. A latecomer gets what was recorded.
    """

    first: Header  # that worker's request
    offers: dict[int, Header] = field(default_factory=dict)  # by incarnation, until the call opens
    opening: Header | None = None
    ready: bool = False  # the servers have done their part
    chief: int = 0
    result: Header | None = None
    error: str | None = None

    def disagreement(self, request: Header) -> str | None:
        """How a worker's call differs from the first worker's, in words."""
        one, other = self.first["name"], request["name"]
        if self.first["kind"] != request["kind"]:
            return (
                f"{one} is {_DOING[self.first['kind']]} while {other} is {_DOING[request['kind']]}. "
                "Every worker must make the same calls in the same order."
            )
        if self.first["duty"] != request["duty"]:
            return (
                f"{one} and {other} are waiting for each other at different points of the script. "
                "Every worker must make the same calls in the same order."
            )
        for key in self.first["terms"] | request["terms"]:
            expected, found = self.first["terms"].get(key), request["terms"].get(key)
            if key == "variables" and (difference := _first_difference(expected, found)):
                return (
                    f"The models of {one} and {other} differ: {difference[0]} on {one}, but {difference[1]} on "
                    f"{other}. Every worker must build and compile the same model."
                )
            if key != "variables" and found != expected:
                return (
                    f"The workers differ in the {_TERMS.get(key, key)}: {expected} on {one}, but {found} on "
                    f"{other}. Give every worker the same data and arguments; heteps divides the work."
                )
        return None


def opening(chiefs: Header, offers: Sequence[Header]) -> Header:
    """What every worker learns of the others: the chief's offer, and a few keys combined over all offers."""
    sums: dict[str, list[float]] = {}
    for offer in offers:
        for key, values in offer.get("add", {}).items():
            sums[key] = [one + other for one, other in zip_longest(sums.get(key, ()), values, fillvalue=0.0)]
    return {
        "offer": chiefs,
        "stop": any(offer.get("stop") for offer in offers),
        "same_order": all(offer.get("order") == chiefs.get("order") for offer in offers),
        "sums": sums,
    }


def _first_difference(ours: list[list[object]], theirs: list[list[object]]) -> tuple[str, str] | None:
    for index, (one, other) in enumerate(zip_longest(ours, theirs)):
        if one is None or other is None:
            return f"there are {len(ours)} variables", str(len(theirs))
        if one[1:3] != other[1:3]:
            return f"variable {index} ({one[0]}) is {one[2]} {one[1]}", f"{other[2]} {other[1]}"
        if one[4] != other[4]:
            return f"variable {index} ({one[0]}) follows {one[4]}", str(other[4])
    return None
