"""A torch DataLoader as training data, on either back end. A worker loads only the batches that it has leased."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from heteps.errors import Unsupported
from heteps.workers import randomness
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.sources import Arrays, BatchedSource, View, batch_checksum

_WORKER_SETTINGS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"),
)


class _Batches:
    """A loader's batches in one order of its sampler, by number. They are loaded in this process."""

    def __init__(self, loader: Any, seed: int) -> None:
        self._loader = loader
        with randomness.seeded(seed):
            self.keys = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        self.num_batches = len(self.keys)

    def __getitem__(self, number: int) -> Any:
        return next(iter(_like(self._loader, [self.keys[number]], 0)))

    def __iter__(self) -> Iterator[Any]:
        return iter(_like(self._loader, self.keys, 0))


def _like(loader: Any, keys: Iterable[Any], seed: int, **settings: Any) -> DataLoader[Any]:
    """A loader of the same examples, for the batches with these keys. It draws nothing from the script's streams."""
    order: dict[str, Any] = {"batch_sampler": keys}
    if loader.batch_sampler is None:  # each element of its dataset is a batch
        order = {"sampler": keys, "batch_size": None}
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, generator=generator, **order, **settings)


class LoaderSource(BatchedSource):
    """A DataLoader of a map-style dataset. Its sampler draws each pass's order from the chief's seed.

    Its batches come through a loader with the same settings, whose processes serve one lease after another.
    """

    def __init__(self, view: View, arguments: FitArguments) -> None:
        super().__init__(view, arguments)
        loader = self._data
        self._sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(loader.dataset, IterableDataset):
            raise Unsupported(
                "a DataLoader of an IterableDataset as training data",
                "Give it a dataset with an index, or give `fit` a generator of its batches and steps_per_epoch.",
            )
        if isinstance(self._sampler, DistributedSampler) and self._sampler.num_replicas > 1:
            raise Unsupported("a DistributedSampler", "Leave it out: heteps divides the batches among the workers.")
        self.indexed = batches = _Batches(loader, 0)
        with randomness.seeded(0):
            self._begin_with(self._standard(batches[0]) if batches.keys else None)
        self.length = batches.num_batches * self.reference
        self._passes, self._keys = 0, batches.keys
        self._leased: list[Any] = []  # the keys that `_loader` goes through
        self._loader: Any = None
        self._coming: Iterator[Any] = iter(())
        self._numbers = range(0)  # of the batches that are coming
        self._last: tuple[int, Arrays] | None = None  # a worker with a batch size of its own takes one in parts

    def prepare(self) -> int:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._passes)
        self._passes += 1
        return super().prepare()

    def order_checksum(self) -> int:
        with randomness.seeded(0):
            return batch_checksum(self._standard(_Batches(self._data, 0)[0]))

    def restart(self, seed: int) -> None:
        self._keys, self._numbers, self._last = _Batches(self._data, seed).keys, range(0), None
        if len(self._keys) != self.indexed.num_batches:
            raise Unsupported("a DataLoader whose length changes", "Keep its length, or call `fit` for each length.")

    def pause(self) -> None:
        self._coming, self._numbers = iter(()), range(0)
        if not self._data.persistent_workers:
            self._loader = None

    def close(self, position: int) -> None:
        self._coming, self._loader = iter(()), None

    def _batch(self, number: int, until: int) -> tuple[Arrays, bool]:
        if self._last is None or self._last[0] != number:
            if not self._numbers or self._numbers[0] != number:
                self._load(range(number, max(until, number + 1)))
            self._numbers, self._last = self._numbers[1:], (number, self._standard(next(self._coming)))
        return self._last[1], True

    def _load(self, numbers: range) -> None:
        """Within an epoch PyTorch's seed is this worker's own, so each worker's processes draw other numbers."""
        if self._loader is None:
            settings = {name: getattr(self._data, name) for name in _WORKER_SETTINGS}
            seed = random.Random(f"{torch.initial_seed()} {self._passes}").getrandbits(62)
            self._loader = _like(
                self._data, self._leased, seed, persistent_workers=self._data.num_workers > 0, **settings
            )
        self._leased[:] = self._keys[numbers.start : numbers.stop]
        self._coming, self._numbers = iter(self._loader), numbers


def sampled(loader: Any) -> Callable[[], Iterator[Any]]:
    """`Backend.batches`. The passes through an IterableDataset are empty, since reading it may lose batches."""
    return ([] if isinstance(loader.dataset, IterableDataset) else _Batches(loader, 0)).__iter__
