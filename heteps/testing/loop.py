"""Virtual time, and the processes that live in it."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any

Action = Callable[..., object]


class EventLoop:
    """The virtual clock and its events, which run in order of time, and then in the order of their scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action, tuple[Any, ...]]] = []
        self._numbers = count()
        self._stopped = False

    def at(self, time: float, action: Action, *arguments: Any) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), action, arguments))

    def after(self, seconds: float, action: Action, *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), action, arguments))

    def run(self) -> None:
        """Until `stop`, or until nothing is left to happen. An action's exception ends it too."""
        events = self._events
        while events and not self._stopped:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)

    def stop(self) -> None:
        self._stopped = True


class Process:
    """One life of a member. Whatever it does goes through `do`, so that it can be paused and killed."""

    def __init__(self, loop: EventLoop, name: str) -> None:
        self.loop = loop
        self.name = name
        self.alive = True
        self.terminate: Action = self.exit  # what it does when it is asked to stop
        self._pauses = 0
        self._paused_at = self.skipped = 0.0
        self._held: list[tuple[Action, tuple[Any, ...]]] = []
        self.at_exit: list[Action] = []

    @property
    def running(self) -> bool:
        return self.alive and not self._pauses

    def awake(self) -> float:
        """The time, less that in which it was paused."""
        return self.loop.now - self.skipped

    def do(self, action: Action, *arguments: Any) -> None:
        if self._pauses:
            self._held.append((action, arguments))
        elif self.alive:
            action(*arguments)

    def pause(self) -> None:
        self._paused_at = self._paused_at if self._pauses else self.loop.now
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self.skipped += 0.0 if self._pauses else self.loop.now - self._paused_at
        held, self._held = self._held, []
        for action, arguments in held:
            self.do(action, *arguments)

    def exit(self) -> None:
        """End the process. Its tasks are never resumed, so they get no chance to tidy up."""
        if self.alive:
            self.alive = False
            for action in self.at_exit:
                action()
