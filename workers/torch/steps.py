"""The hooks by which heteps sees a script's steps: whether it trains, and when it updates its weights."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from heteps.errors import HetepsError, Unsupported
from heteps.workers.loop.loop import Loop

_log = logging.getLogger("heteps")


class OptimizerHooks:
    """The hooks on one optimizer. They also suit its rate to a worker whose group has set another batch size."""

    def __init__(self, optimizer: Optimizer, loop: Loop) -> None:
        if "ScheduleFree" in type(optimizer).__name__:
            raise Unsupported(type(optimizer).__name__, "It computes the weights from its own state. Use AdamW.")
        self.optimizer, self._loop = optimizer, loop
        self.replaced = False  # whether its model has given way to another
        self._depth = 0  # a subclass's step calls its parent's, which has the hooks too
        self._between_epochs = 0  # steps since the last epoch
        self._rates: list[Any] = []
        self._checks_rate = False
        self._first_rate: float | None = None  # of the epoch
        try:
            self._handles = (
                optimizer.register_step_pre_hook(self._before),
                optimizer.register_step_post_hook(self._after),
            )
        except AttributeError:
            raise Unsupported(
                f"{type(optimizer).__name__}, which has not called Optimizer.__init__",
                "Prepare the optimizer inside it.",
            ) from None

    def begin_epoch(self, *, checks_rate: bool) -> None:
        """If it `checks_rate`, it warns of a scheduler that steps within the epoch and is not prepared."""
        self._depth = self._between_epochs = 0
        self._checks_rate, self._first_rate = checks_rate and "initial_lr" in self.optimizer.param_groups[0], None

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before(self, optimizer: Optimizer, *arguments: object) -> None:
        if not self._depth:
            self._note_step()
            if (size := self._loop.relative_batch) != 1:  # an adaptive optimizer does the root of that itself
                self._rates = [group["lr"] for group in optimizer.param_groups]
                for group in optimizer.param_groups:
                    group["lr"] = group["lr"] * (size if isinstance(optimizer, SGD) else math.sqrt(size))
        self._depth += 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after(self, optimizer: Optimizer, *arguments: object) -> None:
        self._depth -= 1
        if not self._depth:
            for group, rate in zip(optimizer.param_groups, self._rates, strict=False):
                group["lr"] = rate
            self._rates = []

    def _note_step(self) -> None:
        """One step after an epoch is allowed, for the gradients that accumulation has left."""
        if self.replaced:
            raise HetepsError(
                "This optimizer's model was replaced when the script prepared another. To train both, prepare them "
                "and their optimizers in one call."
            )
        if self._loop.open and self._loop.in_epoch:
            self._loop.open.trains = self._loop.open.stepped = True
            if self._checks_rate:
                self._check_rate()
            return
        self._loop.end_epoch()
        self._between_epochs += 1
        if self._between_epochs > 1:
            raise Unsupported(
                "steps of an optimizer outside a loop over a prepared DataLoader",
                "Each worker would train alone. Loop over the loader that `prepare` returns.",
            )

    def _check_rate(self) -> None:
        if not isinstance(rate := self.optimizer.param_groups[0]["lr"], float):  # reading a tensor waits for its device
            return
        self._first_rate = rate if self._first_rate is None else self._first_rate
        if rate != self._first_rate:
            self._checks_rate = False
            _log.warning(
                "heteps: a scheduler that is not prepared changes the rate within an epoch, and so counts only this "
                "worker's batches. Give it to `strategy.prepare`, unless it follows `strategy.iterations`."
            )


class BackwardWatch:
    """Hooks that note an epoch's first backward pass, which under accumulation comes some batches before a step."""

    def __init__(self, loop: Loop, weights: Iterable[Any]) -> None:
        self._loop = loop
        self._handles: list[RemovableHandle] = [w.register_post_accumulate_grad_hook(self._note) for w in weights]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _note(self, weight: torch.Tensor) -> None:
        if self._loop.open:
            self._loop.open.trains = True
