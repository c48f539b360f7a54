"""The batches of any DataLoader of a map-style dataset: loading those that a worker leases."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from heteps.errors import Unsupported
from heteps.protocol.messages.base import Range
from heteps.workers.loop.data import Keys, Wanted
from heteps.workers.torch.samplers import samplers

_OF_PROCESSES = ("num_workers", "persistent_workers", "multiprocessing_context", "worker_init_fn", "timeout")
_KEPT = (*_OF_PROCESSES, "prefetch_factor", "pin_memory")  # of a loader's settings


class WholeBatches(Dataset[Any]):
    """A dataset whose keys are whole batches of another's, or None for no batch.

    It passes attributes through, since a `worker_init_fn` finds it in `get_worker_info()`.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        vars(self)["_parts"] = loader.dataset, loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, keys: Keys | None) -> Any:
        dataset, collate, is_batched = vars(self)["_parts"]
        if keys is None:
            return None
        if not is_batched:
            return collate(dataset[keys[0]])
        together = getattr(dataset, "__getitems__", None)
        return collate(together(keys) if together else [dataset[key] for key in keys])

    def __len__(self) -> int:
        return len(vars(self)["_parts"][0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_parts"][0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["_parts"][0], name, value)


class _Requests:
    """The sampler of a loader that asks for a fixed number of batches ahead, and gives them in that order.

    Where this worker's next lease is not known yet, it asks for None.
    """

    def __init__(self) -> None:
        self.asked: deque[Range | None] = deque()  # the positions of the batches that are being loaded
        self._next: deque[Wanted] = deque()

    def want(self, batches: Sequence[Wanted]) -> None:
        self._next = deque(each for each in batches if each.positions not in self.asked)

    def __iter__(self) -> Iterator[Keys | None]:
        while True:
            positions, keys = self._next.popleft() if self._next else (None, None)
            self.asked.append(positions)
            yield keys


class BatchLoader:
    """A second loader like the script's, for the batches that it is asked for. Its processes are seeded from `seeds`.

    What it has loaded in vain, such as a batch whose lease was lost, is dropped as it comes out.
    """

    def __init__(self, like: DataLoader[Any], seeds: torch.Generator) -> None:
        self.lookahead = like.num_workers * (like.prefetch_factor or 0)
        self._requests = _Requests()
        self._loaded: Iterator[Any] | None = None
        kept = {name: getattr(like, name) for name in _KEPT}
        self._loader = DataLoader(
            WholeBatches(like), None, sampler=self._requests, collate_fn=_unchanged, generator=seeds, **kept
        )

    def load(self, batch: Wanted, upcoming: Iterable[Wanted]) -> Any:
        self._requests.want([batch, *islice(upcoming, self.lookahead)])
        if self._loaded is None:
            self._loaded = iter(self._loader)
        while True:
            loaded = next(self._loaded)
            if self._requests.asked.popleft() == batch.positions:
                return loaded

    def end(self) -> None:
        """Stop loading ahead, as at an epoch's end."""
        self._loaded = None
        self._requests.asked.clear()


def _unchanged(batch: Any) -> Any:
    return batch


def check(loader: DataLoader[Any]) -> None:
    if isinstance(loader.dataset, IterableDataset):
        raise Unsupported(
            f"the iterable dataset {type(loader.dataset).__name__}, whose examples cannot be leased by index",
            "Give it `__len__` and `__getitem__`. With batch_size=None in the loader, an item may be a whole batch.",
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise Unsupported(
            f"{type(loader).__name__}, a DataLoader with an `__iter__` of its own",
            "Use a plain DataLoader, and move what that method does into `collate_fn`.",
        )
    if split := next((each for each in samplers(loader) if getattr(each, "num_replicas", 1) > 1), None):
        raise Unsupported(
            f"a {type(split).__name__} that gives each worker a part of the data",
            "heteps divides the data itself, so use shuffle=True in its place.",
        )
