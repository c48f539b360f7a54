"""A DataLoader whose batches are leased by index."""

import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset

from heteps.workers.loop.data import Batches, Data, Wanted, some_labels
from heteps.workers.torch import batches, samplers
from heteps.workers.torch.batches import BatchLoader

_COMPARED = 4096  # indices


class PreparedLoader(DataLoader[Any]):
    """A DataLoader with the attributes and length of the script's, which gives this worker's part of an epoch."""

    def __init__(self, loader: DataLoader[Any], epoch: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(vars(loader), epoch_of_job=epoch, unprepared=loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return vars(self)["epoch_of_job"]()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(vars(self)["unprepared"])

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["unprepared"], name, value)
        vars(self)[name] = value


class LoaderData(Data):
    """The batches of a script's DataLoader, with the random states and seeds that it has on one machine."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        batches.check(loader)
        self._loader = loader
        self.batch_size = samplers.size_of(loader)
        self.can_cut = type(loader.batch_sampler) is BatchSampler  # whether any examples may make up a batch
        self.has_fixed_size = samplers.has_fixed_size(loader)
        own = (getattr(owner, "generator", None) for owner in (loader, *samplers.samplers(loader)))
        self._generators = [
            torch.default_generator,
            *{id(g): g for g in own if isinstance(g, torch.Generator)}.values(),
        ]
        self._has_begun = False
        self._loading: BatchLoader

    def begin(self, stream: object | None) -> None:
        """A DataLoader draws a seed for its processes whenever it starts them, before its sampler draws."""
        own = self._loader
        if own.persistent_workers and self._has_begun:
            return
        generator = own.generator or torch.default_generator
        seeds, self._has_begun = generator.clone_state(), True
        seed = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator).item()
        if stream is not None:
            seeds.manual_seed(random.Random(repr((seed, stream))).getrandbits(62))
        self._loading = BatchLoader(own, seeds)
        self.lookahead = self._loading.lookahead

    def draw(self, *, listed: bool = False) -> Batches:
        return samplers.draw(self._loader, listed=listed)

    def random_states(self) -> dict[str, Any]:
        own = {f"generator {number}": each.get_state().numpy() for number, each in enumerate(self._generators)}
        return super().random_states() | own

    def set_random_states(self, states: dict[str, Any]) -> None:
        for number, generator in enumerate(self._generators):
            if (state := states.get(f"generator {number}")) is not None:
                generator.set_state(torch.from_numpy(state))
        super().set_random_states({name: state for name, state in states.items() if not name.startswith("generator")})

    def checksum(self, *, listed: bool = False) -> int:
        """Of a split's indices, and of labels that are in memory. It loads nothing."""
        dataset, found = self._loader.dataset, list[Any]()
        while isinstance(dataset, Subset):
            found.append([int(index) for index in dataset.indices[:_COMPARED]])
            dataset = dataset.dataset
        for tensor in dataset.tensors if isinstance(dataset, TensorDataset) else ():
            if not (tensor.is_floating_point() or tensor.is_complex()):  # machines may round those differently
                found.append(some_labels(tensor, listed=listed))
        return zlib.crc32(repr(found).encode())

    def load(self, batch: Wanted, upcoming: Iterator[Wanted]) -> Any:
        return self._loading.load(batch, upcoming)

    def end(self) -> None:
        self._loading.end()
