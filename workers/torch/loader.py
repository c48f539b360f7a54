"""A DataLoader whose batches are leased by index."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from heteps.errors import HetepsError, Unsupported
from heteps.protocol.messages.base import Range
from heteps.workers.loop.data import Data, Keys, Wanted

MOST_EXAMPLES = 100_000_000  # of an epoch, whose indices every worker holds in memory
_MOST_PASSES = 100  # through the dataset, after which a sampler with no length is taken to have no end
_COMPARED = 4096  # indices or labels
_OF_PROCESSES = ("num_workers", "persistent_workers", "multiprocessing_context", "worker_init_fn", "timeout")
_KEPT = (*_OF_PROCESSES, "prefetch_factor", "pin_memory")  # of a loader's settings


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


class _Batches(Dataset[Any]):
    """A dataset whose keys are whole batches of another's, or None for no batch.

    It passes attributes through, since a `worker_init_fn` finds it in `get_worker_info()`.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        vars(self)["_parts"] = dataset, collate, is_batched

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


class LoaderData(Data):
    """The batches of a script's DataLoader. Its sampler draws them, and a second loader like it loads those leased.

    What the second one has loaded in vain, such as a batch whose lease was lost, is dropped as it comes out.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        _check(loader)
        self._loader = loader
        sampler = loader.batch_sampler
        self.batch_size = int(getattr(sampler, "batch_size", None) or 1)
        self.can_cut = type(sampler) is BatchSampler  # whether any examples may make up a batch
        owners = (loader, loader.sampler, sampler, getattr(sampler, "sampler", None))
        own = (getattr(owner, "generator", None) for owner in owners)
        self._generators = [
            torch.default_generator,
            *{id(g): g for g in own if isinstance(g, torch.Generator)}.values(),
        ]
        self._requests, self._has_begun = _Requests(), False
        self._second: DataLoader[Any]
        self._loaded: Iterator[Any] | None = None

    def begin(self, stream: object | None) -> None:
        """A DataLoader draws a seed for its processes whenever it starts them, before its sampler draws."""
        own = self._loader
        if own.persistent_workers and self._has_begun:
            return
        self.lookahead = own.num_workers * (own.prefetch_factor or 0)
        generator = own.generator or torch.default_generator
        seeds, self._has_begun = generator.clone_state(), True
        seed = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator).item()
        if stream is not None:
            seeds.manual_seed(random.Random(repr((seed, stream))).getrandbits(62))
        self._second = DataLoader(
            _Batches(own.dataset, own.collate_fn, own.batch_sampler is not None),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=seeds,
            **{name: getattr(own, name) for name in _KEPT},
        )

    def draw(self) -> Sequence[Keys]:
        loader, batches, examples = self._loader, list[Keys](), 0
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        try:
            size, most = len(sampler) * self.batch_size, MOST_EXAMPLES  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            size, most = 0, min(_MOST_PASSES * _length(loader.dataset), MOST_EXAMPLES)
        for keys in sampler if size <= most else ():
            batches.append([keys] if loader.batch_sampler is None else list(keys))
            if (examples := examples + (len(batches[-1]) or 1)) > most:
                break
        if max(size, examples) > most:
            raise Unsupported(f"a sampler with more than {most:,} examples in an epoch", "Let it end sooner.")
        return batches

    def random_states(self) -> dict[str, Any]:
        own = {f"generator {number}": each.get_state().numpy() for number, each in enumerate(self._generators)}
        return super().random_states() | own

    def set_random_states(self, states: dict[str, Any]) -> None:
        for number, generator in enumerate(self._generators):
            if (state := states.get(f"generator {number}")) is not None:
                generator.set_state(torch.from_numpy(state))
        super().set_random_states({name: state for name, state in states.items() if not name.startswith("generator")})

    def checksum(self) -> int:
        """Of a split's indices, and of labels that are in memory. It loads nothing."""
        dataset, found = self._loader.dataset, list[Any]()
        while isinstance(dataset, Subset):
            found.append([int(index) for index in dataset.indices[:_COMPARED]])
            dataset = dataset.dataset
        for tensor in dataset.tensors if isinstance(dataset, TensorDataset) else ():
            if not (tensor.is_floating_point() or tensor.is_complex()):  # machines may round those differently
                found.append(tensor[:: len(tensor) // _COMPARED + 1].reshape(-1)[:_COMPARED].tolist())
        return zlib.crc32(repr(found).encode())

    def load(self, batch: Wanted, upcoming: Iterator[Wanted]) -> Any:
        self._requests.want([batch, *islice(upcoming, self.lookahead)])
        if self._loaded is None:
            self._loaded = iter(self._second)
        while True:
            loaded = next(self._loaded)
            if self._requests.asked.popleft() == batch.positions:
                return loaded

    def end(self) -> None:
        self._loaded = None
        self._requests.asked.clear()


def _unchanged(batch: Any) -> Any:
    return batch


def _length(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, "__len__") else MOST_EXAMPLES


def _check(loader: DataLoader[Any]) -> None:
    if isinstance(loader.dataset, IterableDataset):
        raise Unsupported(
            f"the iterable dataset {type(loader.dataset).__name__}, whose examples cannot be leased by index",
            "Give it `__len__` and `__getitem__`. With batch_size=None in the loader, an item may be a whole batch.",
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise Unsupported(
            f"{type(loader).__name__}, a DataLoader with an `__iter__` of its own",
            "Prepare a plain DataLoader, and move what that method does into `collate_fn` or the loop.",
        )
    samplers = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    if split := next((each for each in samplers if getattr(each, "num_replicas", 1) > 1), None):
        raise HetepsError(
            f"The loader's {type(split).__name__} gives each worker a part of the data, but heteps divides the data "
            "itself. Use shuffle=True in its place."
        )
