"""A shard: one piece of every section, and the clocks and applied sets that go with them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from heteps import optimizers
from heteps.errors import NotFinite, ProtocolError
from heteps.message import Buffer, Header, Request
from heteps.optimizers.kernels import all_finite
from heteps.optimizers.policy import Clock
from heteps.servers.applied import Applied
from heteps.servers.store import Store


class Shard:
    """A plain object, with no socket, thread or clock. A refused request leaves it unchanged.

    `count` is told the worker, examples and staleness of each applied push; one shard of a job has it.
    """

    def __init__(self, spec: Header, count: Callable[[str, int, float], None] | None = None) -> None:
        self._stores = [Store(optimizers.from_wire(rule), size, spec["iterations"]) for rule, size in spec["pieces"]]
        self._pushed = [section for section, store in enumerate(self._stores) if store.rule.pushed]
        self._clocks = [Clock(spec["reference"], spec["lag"]) for _ in range(spec["optimizers"])]
        self._applied = [Applied() for _ in self._clocks]
        self._fenced: set[int] = set()
        self._count = count
        self._metrics: dict[int, NDArray[np.float64]] = {}  # of the current pass alone

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores)

    @property
    def step_bytes(self) -> int:
        """The size of a gradient and its reply."""
        return 2 * sum(store.size for store in self._stores if store.rule.pushed)

    @property
    def progress(self) -> tuple[int, int]:
        """The current pass, and how many of its examples are applied."""
        return self._applied[0].number, len(self._applied[0].examples)

    def handle(self, request: Request) -> Header:
        header = request.header
        if header["incarnation"] in self._fenced:
            raise ProtocolError(f"{header['worker']} has been replaced or has left, so its request is refused.")
        match header["op"]:
            case "push":
                return self._push(request)
            case "pull":
                for window, target in self._windows(header, request.into):
                    target[:] = window
            case "assign":
                for window, source in self._windows(header, request.buffers):
                    window[:] = source
            case other:
                raise ProtocolError(f"A shard has no operation '{other}'.")
        return {"clocks": [clock.examples for clock in self._clocks]}

    def settle(self, number: int, fenced: Sequence[int]) -> Header:
        """Fence incarnations and report a pass, as one operation: what they have not pushed never arrives."""
        self._fenced.update(fenced)
        metrics = self._metrics.get(number)
        return {
            "applied": [applied.of(number).ranges() for applied in self._applied],
            "metrics": None if metrics is None else metrics.tobytes(),
        }

    def _windows(self, header: Header, buffers: Sequence[Buffer]) -> list[tuple[Buffer, Buffer]]:
        return [
            (self._stores[section].window(row, offset, buffer.size), buffer)
            for (section, row, offset), buffer in zip(header["windows"], buffers, strict=True)
        ]

    def _push(self, request: Request) -> Header:
        push = request.header
        clock, applied = self._clocks[push["optimizer"]], self._applied[push["optimizer"]]
        stores = [self._stores[section] for section in self._pushed]
        sizes = [store.size for store in stores]
        if list(push["sections"]) != self._pushed or any(
            [buffer.size for buffer in buffers] != sizes for buffers in (request.buffers, request.into)
        ):
            raise ProtocolError(f"A push of {push['worker']} does not have the sizes of this shard.")
        counts = all(isinstance(push[key], int) and push[key] > 0 for key in ("weight", "examples"))
        if not (counts and 0 <= push["pulled_at"] <= clock.examples and math.isfinite(push["rate"])):
            raise ProtocolError(f"A push of {push['worker']} has an impossible weight, clock or rate.")

        parts = list(zip(stores, request.buffers, request.into, strict=True))
        staleness = 0.0
        if applied.has(push):
            for store, _, reply in parts:
                reply[:] = store.window(0, 0, store.size)
        else:
            if not all(all_finite(gradient.view(np.uint32)) for _, gradient, _ in parts):
                raise NotFinite(f"A push of {push['worker']} holds NaN or infinity, and was refused.")
            if self._count and "metrics" in push:
                self._add_metrics(push)
            applied.add(push)
            step = clock.advance(push["weight"], push["pulled_at"], push["rate"])
            for store, gradient, reply in parts:
                store.apply(step, gradient, reply)
            staleness = step.staleness
            if self._count:
                self._count(push["worker"], push["examples"], staleness)
        return {"clock": clock.examples, "staleness": staleness, "covered": len(applied.examples)}

    def _add_metrics(self, push: Header) -> None:
        delta = np.frombuffer(push["metrics"], "<f8")
        total = self._metrics.get(push["pass"])
        if total is not None and total.size != delta.size:
            raise ProtocolError(
                f"The metrics of {push['worker']} differ from those of the other workers. "
                "Compile the model with the same metrics on every worker."
            )
        self._metrics = {push["pass"]: delta if total is None else total + delta}
