"""A torch DataLoader as training data, on either back end. A worker loads only the batches that it has leased."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from heteps.errors import Unsupported
from heteps.workers import randomness
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.sources import Arrays, BatchedSource, View, batch_checksum
from heteps.workers.loop.data import Wanted
from heteps.workers.torch.batches import BatchLoader, WholeBatches, check
from heteps.workers.torch.samplers import draw


class _Batches:
    """A loader's batches in one order of its sampler, by number. They are loaded in this process."""

    def __init__(self, loader: Any, seed: int, *, listed: bool = False) -> None:
        self._whole = WholeBatches(loader)
        with randomness.seeded(seed):
            self.keys = draw(loader, listed=listed)
        self.num_batches = len(self.keys)

    def __getitem__(self, number: int) -> Any:
        return self._whole[self.keys[number]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.num_batches))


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
        check(loader)
        self.indexed = batches = _Batches(loader, 0)
        with randomness.seeded(0):
            self._begin_with(self._standard(batches[0]) if batches.keys else None)
        self.length = batches.num_batches * self.reference
        self._passes, self._keys = 0, batches.keys
        self._loading: BatchLoader | None = None
        self._last: tuple[int, Arrays] | None = None  # a worker with a batch size of its own takes one in parts

    def prepare(self) -> int:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._passes)
        self._passes += 1
        return super().prepare()

    def order_checksum(self) -> int:
        with randomness.seeded(0):
            return batch_checksum(self._standard(_Batches(self._data, 0)[0]))

    def restart(self, seed: int, *, listed: bool = False) -> None:
        self._keys, self._last = _Batches(self._data, seed, listed=listed).keys, None
        if len(self._keys) != self.indexed.num_batches:
            raise Unsupported("a DataLoader whose length changes", "Keep its length, or call `fit` for each length.")

    def pause(self) -> None:
        if self._loading:
            self._loading.end()
        if not self._data.persistent_workers:
            self._loading = None

    def close(self, position: int) -> None:
        self._loading = None

    def _batch(self, number: int, until: int) -> tuple[Arrays, bool]:
        """Within an epoch PyTorch's seed is this worker's own, so each worker's processes draw other numbers."""
        if self._loading is None:
            seed = random.Random(f"{torch.initial_seed()} {self._passes}").getrandbits(62)
            self._loading = BatchLoader(self._data, torch.Generator().manual_seed(seed))
        if self._last is None or self._last[0] != number:
            wanted = (Wanted((each, each + 1), self._keys[each]) for each in range(number, max(until, number + 1)))
            self._last = number, self._standard(self._loading.load(next(wanted), wanted))
        return self._last[1], True


def sampled(loader: Any) -> Callable[[], Iterator[Any]]:
    """`Backend.batches`. The passes through an IterableDataset are empty, since reading it may lose batches."""
    return ([] if isinstance(loader.dataset, IterableDataset) else _Batches(loader, 0)).__iter__
