"""A script's learning-rate schedulers, made to follow the whole job."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from heteps.errors import Unsupported
from heteps.workers.loop.loop import Loop
from heteps.workers.loop.schedule import Schedule


class Schedulers:
    """The prepared schedulers. Each keeps its identity and `state_dict`, and gets a subclass with another `step`."""

    def __init__(self, loop: Loop) -> None:
        self.followed: dict[Schedule, Callable[[int], None]] = {}
        self.optimizers: WeakSet[Optimizer] = WeakSet()  # theirs
        self._loop = loop
        self._stepping = False  # so that a scheduler inside another is left to that

    def add(self, scheduler: LRScheduler) -> None:
        stock: Any = getattr(scheduler, "unprepared_class", type(scheduler))
        schedule = Schedule()

        def advance(steps: int) -> None:
            with self._alone():
                for _ in range(steps):
                    stock.step(scheduler)

        def step(own: LRScheduler, *args: Any, **kwargs: Any) -> None:
            if own is not scheduler or self._stepping:
                stock.step(own, *args, **kwargs)
            elif self._loop.in_epoch and not isinstance(own, ReduceLROnPlateau):
                if any(each is not None for each in (*args, *kwargs.values())):
                    raise Unsupported(
                        f"an argument to {stock.__name__}.step within an epoch, where it counts one worker's batches",
                        "Call step() with none, and give the scheduler its periods in batches.",
                    )
                advance(self._loop.schedule_steps(schedule))
            else:
                if isinstance(own, ReduceLROnPlateau) and not self._loop.in_epoch:  # all must cut the rate together
                    args = (self._loop.average(args[0] if args else kwargs.pop("metrics")), *args[1:])
                with self._alone():
                    stock.step(own, *args, **kwargs)

        def reduce(own: LRScheduler, protocol: SupportsIndex) -> Any:
            return object.__new__, (stock,), vars(own)

        namespace = {"__reduce_ex__": reduce, "unprepared_class": stock, "__module__": stock.__module__}
        namespace["step"] = torch.compiler.disable(step)
        scheduler.__class__ = type(stock.__name__, (stock,), namespace)
        self.followed[schedule] = advance
        self.optimizers.add(scheduler.optimizer)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """PyTorch warns of a scheduler that steps before its optimizer, as it must on a worker that had no batch."""
        self._stepping = True
        try:
            if self._loop.in_epoch:
                yield
            else:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                    yield
        finally:
            self._stepping = False
