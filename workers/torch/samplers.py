"""The batches that a DataLoader's sampler draws. PyTorch's own samplers are computed, where a list would be long."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from heteps.errors import Unsupported
from heteps.workers.loop.data import Batches, ComputedBatches, Keys
from heteps.workers.order import MOST_LISTED, SEEDS, Permutation

KeysAt = Callable[[int, int], Keys]  # what a sampler yields from one position until another

MOST_EXAMPLES = 100_000_000  # of an epoch whose keys every worker lists
_MOST_PASSES = 100  # through the dataset, after which a sampler with no length is taken to have no end
_VAST = 1 << 62  # so many numbers that the remainders of a few of them are as good as independent
_OF_FIXED_SIZE = (DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """A loader's sampler and its sampler of batches, and the one inside each. Any may be None."""
    outer = [loader.sampler, loader.batch_sampler]
    return [*outer, *(getattr(each, "sampler", None) for each in reversed(outer))]


def size_of(loader: DataLoader[Any]) -> int:
    """The examples of a full batch, or 1 if its sampler does not say."""
    return int(getattr(loader.batch_sampler, "batch_size", None) or 1)


def has_fixed_size(loader: DataLoader[Any]) -> bool:
    """Whether the number of its batches is known not to be random. That of a sampler which groups by length may be."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) is BatchSampler:
        sampler = sampler.sampler
    return type(sampler) in (*_OF_FIXED_SIZE, list, range)


def draw(loader: DataLoader[Any], *, listed: bool = False) -> Batches:
    """The keys of each batch in one pass of its sampler. `listed` asks for the sampler's own order at any length."""
    sampler = BatchSampler(loader.sampler, 1, False) if loader.batch_sampler is None else loader.batch_sampler
    computed = None if listed else _computed_batches(sampler)
    return _listed(sampler, loader) if computed is None else computed


def _listed(sampler: Any, loader: DataLoader[Any]) -> list[Keys]:
    batches, examples = list[Keys](), 0
    try:
        size, most = len(sampler) * size_of(loader), MOST_EXAMPLES
    except (TypeError, NotImplementedError):
        size, most = 0, min(_MOST_PASSES * _length(loader.dataset), MOST_EXAMPLES)
    for keys in sampler if size <= most else ():
        batches.append(list(keys))
        if (examples := examples + (len(batches[-1]) or 1)) > most:
            break
    if max(size, examples) > most:
        raise Unsupported(
            f"a sampler with more than {most:,} examples in an epoch",
            "Let it end sooner. With shuffle=True or a RandomSampler, an epoch may have any length.",
        )
    return batches


def _length(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, "__len__") else MOST_EXAMPLES


def _computed_batches(sampler: Any) -> ComputedBatches | None:
    if type(sampler) is not BatchSampler or not (keys := _computed(inner := sampler.sampler)):
        return None
    return ComputedBatches(keys, len(inner), sampler.batch_size, drop_last=sampler.drop_last)  # type: ignore[arg-type]


def _computed(sampler: Any) -> KeysAt | None:
    """None if the sampler is to be listed: it is a short shuffle, or its class is not one whose order is known."""
    kind = type(sampler)
    if (batches := _computed_batches(sampler)) is not None:
        return lambda start, stop: [batches[number] for number in range(start, stop)]
    is_whole = kind is DistributedSampler and sampler.num_replicas == 1
    if kind is SequentialSampler or (is_whole and not sampler.shuffle):
        return lambda start, stop: list(range(start, stop))
    if is_whole and len(sampler) > MOST_LISTED:
        return _shuffles(len(sampler), sampler.seed + sampler.epoch)
    if kind is SubsetRandomSampler and len(sampler) > MOST_LISTED:
        indices, among = sampler.indices, _shuffles(len(sampler), _seed(sampler))
        return lambda start, stop: [indices[each] for each in among(start, stop)]
    if kind is RandomSampler and (examples := len(sampler.data_source)):
        if sampler.replacement and len(sampler) > MOST_LISTED:
            numbers = Permutation(_VAST, _seed(sampler))
            return lambda start, stop: (numbers[start:stop] % examples).tolist()
        if not sampler.replacement and max(examples, len(sampler)) > MOST_LISTED:
            return _shuffles(examples, _seed(sampler))
    return None


def _seed(sampler: Any) -> int:
    """One number, from the generator that the sampler would draw from."""
    generator = sampler.generator or torch.default_generator
    return int(torch.randint(SEEDS, (), generator=generator, device=generator.device))


def _shuffles(examples: int, seed: int) -> KeysAt:
    """One permutation after another, as a RandomSampler draws if it is asked for more samples than there are."""
    shuffle = lru_cache(2)(lambda number: Permutation(examples, (seed + number) % SEEDS))

    def keys(start: int, stop: int) -> Keys:
        firsts = range(start - start % examples, stop, examples)
        parts = [shuffle(first // examples)[max(start - first, 0) : stop - first] for first in firsts]
        return list(np.concatenate(parts).tolist())

    return keys
