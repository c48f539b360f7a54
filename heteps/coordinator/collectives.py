"""Collectives: numbered steps of the script that every worker reaches, and that take effect once."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from msgspec import Struct, field, structs

from heteps.coordinator.membership.members import Member
from heteps.protocol.layout import Variable
from heteps.protocol.messages.training import (
    Arrive,
    BarrierSignature,
    Broadcast,
    ChiefTask,
    EpochSignature,
    ModelSignature,
    Payload,
    Signature,
)

_DOING = {
    "ModelSignature": "declaring a model",
    "EpochSignature": "starting an epoch",
    "ValueSignature": "sharing a value",
}
_IN_WORDS = {
    "examples": "number of examples",
    "shapes": "shape of the examples",
    "reference": "batch_size",
    "place": "place that they have reached in the script",
    "first_epoch": "initial_epoch",
}
_SAME_CALLS = "Every worker must make the same calls in the same order."


class Collective(Struct, dict=True, eq=False, omit_defaults=True):
    """A barrier with a broadcast. The first worker to arrive sets the signature, and it opens when all have arrived.

    The chief may then have a task, such as sending its weights. The fields are stored, for workers that come later.
    """

    by: str  # the first worker
    signature: Signature
    chief_task: ChiefTask | None
    broadcast: Broadcast = field(default_factory=Broadcast)
    result: Payload | None = None  # of the chief's task
    error: str | None = None
    checkpoint: str | None = None  # the one that it was read from

    def __post_init__(self) -> None:
        self.payloads: dict[str, Payload] = {}  # by worker, until it opens
        self.cleared = 0  # the incarnation that may do the chief's task: any chief before it is fenced
        self.heard_by: str | None = None  # the instance id of the last worker that was answered as the chief

    @property
    def declares(self) -> bool:
        return isinstance(self.signature, ModelSignature)

    @property
    def opens_epoch(self) -> bool:
        return isinstance(self.signature, EpochSignature) and not self.broadcast.called_off

    @property
    def needs_all(self) -> bool:
        """Whether it must wait even for a straggler: the script waits here itself, or it takes a value of each.

        So does a declaration, which drops the weights that a straggler has yet to pull.
        """
        named = is_scripts_barrier(self.signature)
        return bool(self.declares or named or any(each.everyone or each.chunk for each in self.payloads.values()))

    def open(self, chief: Member, workers: Sequence[Member]) -> None:
        chunks = [chunk for worker in workers if (chunk := self.payloads[worker.name].chunk)]
        own, payloads, self.payloads = (
            structs.replace(self.payloads[chief.name], chunk=None),
            self.payloads.values(),
            {},
        )
        sums, means = _added(each.sums for each in payloads), _added(each.means for each in payloads)
        same_order = all(payload.fingerprint == own.fingerprint for payload in payloads)
        self.broadcast = Broadcast(own, any(payload.stop for payload in payloads), same_order, sums, chunks=chunks)
        self.broadcast.means = {name: pair[0] / pair[1] for name, pair in means.items() if any(pair[1:2])}
        self.broadcast.pushes = max(payload.pushes for payload in payloads)
        self.broadcast.rates = sorted({payload.described_rate for payload in payloads} - {""})
        self.broadcast.called_off = own.tentative and (not same_order or any(each.changed for each in payloads))
        has_task = self.chief_task and (self.chief_task != "weights" or self.declares or own.changed)
        self.cleared, self.result = chief.incarnation, None if has_task else Payload()

    def disagreement(self, other: str, arrival: Arrive) -> str | None:
        """How a worker's arrival differs from the first worker's, in words."""
        one = self.checkpoint or self.by
        if type(self.signature) is not type(arrival.signature):
            doing = [
                _DOING.get(type(s).__name__, "waiting for the others") for s in (self.signature, arrival.signature)
            ]
            return f"{one} is {doing[0]} while {other} is {doing[1]}. {_SAME_CALLS}"
        if self.chief_task != arrival.chief_task:
            return f"{one} and {other} are waiting for each other at different points of the script. {_SAME_CALLS}"
        ours, theirs = _flattened(self.signature), _flattened(arrival.signature)
        difference = _first_difference(ours.pop("variables", []), theirs.pop("variables", []))
        if difference and ours["mode"] == theirs["mode"]:  # in local mode every variable has another rule
            advice = "" if self.checkpoint else " Every worker must build and compile the same model."
            return (
                f"The models of {one} and {other} differ: {difference[0]} on {one}, but {difference[1]} on "
                f"{other}.{advice}"
            )
        for key in ours | theirs:
            expected, found = ours.get(key), theirs.get(key)
            if found != expected and not (self.checkpoint and key == "epochs" and (found or 0) > (expected or 0)):
                what = f"in the {_IN_WORDS.get(key, key)}: {expected} on {one}, but {found} on {other}."
                advice = "Give every worker the same data and arguments; heteps divides the work."
                return f"They differ {what}" if self.checkpoint else f"The workers differ {what} {advice}"
        return None


def starts_epoch(signature: Signature) -> bool:
    """Whether a collective starts an epoch, or may do so in a custom loop, which names its places."""
    return isinstance(signature, EpochSignature) or is_scripts_barrier(signature)


def is_scripts_barrier(signature: Signature) -> bool:
    """Whether a collective is a barrier that names a place in the script. Those of heteps's own name none."""
    return isinstance(signature, BarrierSignature) and bool(signature.place)


def _added(all_sums: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    total: dict[str, list[float]] = {}
    for sums in all_sums:
        for key, values in sums.items():
            total[key] = [one + other for one, other in zip_longest(total.get(key, ()), values, fillvalue=0.0)]
    return total


def _flattened(signature: Signature) -> dict[str, Any]:
    values = structs.asdict(signature)
    if isinstance(signature, ModelSignature):
        mode, script = structs.asdict(values.pop("mode")), values.pop("script")
        values |= {"mode": mode.pop("name"), **mode, **script}
    return values


def _first_difference(ours: list[Variable], theirs: list[Variable]) -> tuple[str, str] | None:
    for index, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        variable = f"variable {index} ({one.name})"
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return f"{variable} is {one.dtype} {list(one.shape)}", f"{other.dtype} {list(other.shape)}"
        if one.rule != other.rule:
            return f"{variable} follows {one.rule_spec}", str(other.rule_spec)
    return None if len(ours) == len(theirs) else (f"there are {len(ours)} variables", str(len(theirs)))
