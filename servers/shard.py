"""A shard: one piece of every section, and the clocks and applied sets that go with them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from heteps import optimizers
from heteps.errors import NotFinite, ProtocolError
from heteps.message import Buffer, Header, Request
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.policy import Clock, Step
from heteps.optimizers.rule import Optimizer
from heteps.servers.applied import Applied
from heteps.servers.rounds import Round
from heteps.servers.store import Store

_NO_STEP = Step(rate=0.0, weight=0.0, staleness=0.0, lag=0.0)


class Shard:
    """A plain object, with no socket, thread or clock. A refused request leaves it unchanged.

    `count` is told the worker, examples and staleness of each applied push; one shard of a job has it.
    """

    def __init__(self, spec: Header, count: Callable[[str, int, float], None] | None = None) -> None:
        self._clocks = [
            Clock(spec["reference"], spec["lag"], iterations, correction=spec.get("correction", "full"))
            for iterations in spec["iterations"]
        ]
        self._applied = [Applied() for _ in self._clocks]
        self._stores: list[Store] = []
        self._trained: list[list[int]] = [[] for _ in self._clocks]  # each optimizer's sections
        self._deltas: list[int] = []
        for section, (wire, size, optimizer) in enumerate(spec["pieces"]):
            rule = optimizers.from_wire(wire)
            self._stores.append(Store(rule, size, spec["iterations"][optimizer]))
            if rule.pushed:
                (self._trained[optimizer] if isinstance(rule, Optimizer) else self._deltas).append(section)
        self._round = Round()
        self._fenced: set[int] = set()
        self._count = count
        self._metrics: dict[int, NDArray[np.float64]] = {}  # of the current pass alone

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores)

    @property
    def step_bytes(self) -> int:
        """The most that a push can have: a gradient, corrections and the reply."""
        return 3 * sum(store.size for store in self._stores if store.rule.pushed)

    @property
    def progress(self) -> tuple[int, int]:
        """The current pass, and how many of its examples are applied."""
        return self._applied[0].number, self._applied[0].examples

    def handle(self, request: Request) -> Header:
        header = request.header
        if header["incarnation"] in self._fenced:
            raise ProtocolError(f"{header['worker']} has been replaced or has left, so its request is refused.")
        match header["op"]:
            case "push":
                return self._push(request)
            case "pull":
                for window, target in self._windows(header["windows"], request.into):
                    target[:] = window
            case "assign":
                for window, source in self._windows(header["windows"], request.buffers):
                    window[:] = source
            case other:
                raise ProtocolError(f"A shard has no operation '{other}'.")
        return {"clocks": [clock.examples for clock in self._clocks]}

    def settle(self, number: int, fenced: Sequence[int]) -> Header:
        """Fence incarnations and report a pass, as one operation: what they have not pushed never arrives."""
        self._fenced.update(fenced)
        self._close_round()
        metrics = self._metrics.get(number)
        return {**self._applied[0].report(number), "metrics": None if metrics is None else metrics.tobytes()}

    def _windows(self, places: Sequence[Sequence[int]], buffers: Sequence[Buffer]) -> list[tuple[Buffer, Buffer]]:
        if len(places) != len(buffers):
            raise ProtocolError(f"A request has {len(buffers)} buffers for {len(places)} places.")
        return [
            (self._stores[section].window(row, offset, buffer.size), buffer)
            for (section, row, offset), buffer in zip(places, buffers, strict=True)
        ]

    def _push(self, request: Request) -> Header:
        """A push of weight 0 makes no step: it covers its examples, and may carry deltas and corrections.

        Corrections are what a worker has added to trained weights, as a constraint does. They follow the
        gradients among the buffers.
        """
        push = request.header
        clock, applied = self._clocks[push["optimizer"]], self._applied[push["optimizer"]]
        self._check(request, clock)
        stores, count = [self._stores[section] for section in push["sections"]], len(push["sections"])
        corrections = self._windows(push.get("corrections", ()), request.buffers[count:])
        step = _NO_STEP
        if applied.has(push):
            for store, reply in zip(stores, request.into, strict=False):
                reply[:] = store.window(0, 0, store.size)
        else:
            if not all(all_finite(buffer.view(np.uint32)) for buffer in request.buffers):
                raise NotFinite(f"A push of {push['worker']} holds NaN or infinity, and was refused.")
            if self._count and "metrics" in push:
                self._add_metrics(push)
            applied.add(push)
            if "round" in push:
                self._add_to_round(request, corrections)
            else:
                # About `span` workers see the same violation before the first one's correction arrives.
                _correct(corrections, 1 / (1 + clock.lag))
                if push["weight"]:
                    step = clock.advance(push["weight"], push["pulled_at"], push["rate"])
                for store, gradient, reply in zip(stores, request.buffers, request.into, strict=False):
                    store.apply(step._replace(ahead=push.get("ahead", True)), gradient, reply)
            if self._count and push["examples"]:
                self._count(push["worker"], push["examples"], step.staleness)
        return {"clock": clock.examples, "staleness": step.staleness, "counted": applied.counted}

    def _check(self, request: Request, clock: Clock) -> None:
        push = request.header
        counts = all(isinstance(push[key], int) and push[key] >= 0 for key in ("weight", "examples"))
        if not (counts and 0 <= push["pulled_at"] <= clock.examples and math.isfinite(push["rate"])):
            raise ProtocolError(f"A push of {push['worker']} has an impossible weight, clock or rate.")
        trained = self._trained[push["optimizer"]] if push["weight"] else []
        if list(push["sections"]) in (trained, sorted(trained + self._deltas)):
            sizes = [self._stores[section].size for section in push["sections"]]
            given, replies = ([buffer.size for buffer in part] for part in (request.buffers, request.into))
            if given[: len(sizes)] == sizes and replies == ([] if "round" in push else sizes):
                return
        raise ProtocolError(f"A push of {push['worker']} does not have the sizes of this shard.")

    def _add_to_round(self, request: Request, corrections: list[tuple[Buffer, Buffer]]) -> None:
        push = request.header
        extent = [push["pass"], *push["round"]]
        if self._round.extent != extent:  # the round before lost a worker
            self._close_round()
        covered = sum(stop - start for start, stop in push["ranges"])
        self._round.add(extent, covered, push["examples"], zip(push["sections"], request.buffers, strict=False))
        if push["weight"]:
            self._round.rate = push["rate"]
        if corrections:  # every worker of a round has the same weights, and so the same corrections
            self._round.corrections = [(window, values.copy()) for window, values in corrections]
        if self._round.complete:
            self._close_round()

    def _close_round(self) -> None:
        _correct(self._round.corrections, 1.0)
        means, clock, step = self._round.close(), self._clocks[0], _NO_STEP
        if means.keys() - set(self._deltas):
            step = clock.advance(clock.reference, clock.examples, self._round.rate)
        for section, mean in means.items():
            self._stores[section].apply(step, mean, reply=mean)

    def _add_metrics(self, push: Header) -> None:
        delta = np.frombuffer(push["metrics"], "<f8")
        total = self._metrics.get(push["pass"])
        if total is not None and total.size != delta.size:
            raise ProtocolError(
                f"The metrics of {push['worker']} differ from those of the other workers. "
                "Compile the model with the same metrics on every worker."
            )
        self._metrics = {push["pass"]: delta if total is None else total + delta}


def _correct(corrections: Sequence[tuple[Buffer, Buffer]], part: float) -> None:
    for window, values in corrections:
        window.view(np.float32)[:] += np.float32(part) * values.view(np.float32)
