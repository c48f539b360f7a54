"""PyTorch's own samplers keep their order up to a length, and beyond it cost nothing in proportion to the data."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from heteps.workers.order import MOST_LISTED
from heteps.workers.torch import samplers
from tests.workers.torch.support import alone, on_workers

LONG, BILLION = MOST_LISTED + 12_345, 10**9
SHUFFLES = {
    "random": lambda data: RandomSampler(data),
    "generator": lambda data: RandomSampler(data, generator=torch.Generator().manual_seed(3)),
    "subset": lambda data: SubsetRandomSampler(range(len(data) - 1, -1, -1)),
    "distributed": lambda data: DistributedSampler(data, 1, 0, seed=-5),
}
SAMPLERS = SHUFFLES | {
    "sequential": SequentialSampler,
    "distributed in order": lambda data: DistributedSampler(data, 1, 0, shuffle=False),
    "replacement": lambda data: RandomSampler(data, True),
    "fewer": lambda data: RandomSampler(data, num_samples=70),
    "more": lambda data: RandomSampler(range(40), num_samples=len(data)),
}


class Backwards(RandomSampler):
    def __iter__(self):
        return reversed(range(len(self)))


def drawn(sampler, size=1 << 17, **options):
    return list(samplers.draw(DataLoader(range(1), size, sampler=sampler, **options)))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_short_epoch_is_the_samplers_own(kind, drop_last):
    torch.manual_seed(0)
    expected, state = list(BatchSampler(SAMPLERS[kind](range(100)), 16, drop_last)), torch.get_rng_state()
    torch.manual_seed(0)
    assert drawn(SAMPLERS[kind](range(100)), 16, drop_last=drop_last) == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kind", "examples", "listed"),
    [(RandomSampler, MOST_LISTED, False), (RandomSampler, LONG, True), (Backwards, LONG, False)],
)
def test_so_is_one_at_the_limit_one_that_is_listed_and_that_of_a_subclass(kind, examples, listed):
    loader = DataLoader(range(examples), 1 << 17, sampler=kind(range(examples)))
    torch.manual_seed(0)
    expected = next(iter(loader.batch_sampler))
    torch.manual_seed(0)
    assert samplers.draw(loader, listed=listed)[0] == expected


@pytest.mark.parametrize("kind", SHUFFLES)
def test_a_long_shuffle_has_each_example_once_and_follows_the_samplers_seed(kind):
    torch.manual_seed(0)
    batches = drawn(sampler := SHUFFLES[kind](range(LONG)))
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(LONG))
    assert {type(key) for key in batches[0]} == {int}
    getattr(sampler, "set_epoch", int)(1)
    assert samplers.draw(DataLoader(range(1), 8, sampler=sampler))[0] != batches[0][:8]
    torch.manual_seed(int(kind in ("generator", "distributed")))  # which do not draw from that
    assert samplers.draw(DataLoader(range(1), 8, sampler=SHUFFLES[kind](range(LONG))))[0] == batches[0][:8]


def test_more_samples_than_examples_are_one_shuffle_after_another():
    keys = np.concatenate(drawn(RandomSampler(range(100_000), num_samples=LONG), drop_last=True))
    assert len(keys) == MOST_LISTED
    passes = keys[:1_000_000].reshape(10, -1)
    assert (np.sort(passes) == np.arange(100_000)).all() and len({each.tobytes() for each in passes}) == 10


def test_samples_with_replacement_are_independent():
    counts = np.bincount(np.concatenate(drawn(RandomSampler(range(LONG), True))), minlength=LONG)
    assert len(counts) == counts.sum() == LONG
    np.testing.assert_allclose(np.bincount(counts)[:4] / LONG, np.array([1, 1, 1 / 2, 1 / 6]) / np.e, atol=0.003)


@pytest.mark.parametrize("kind", [*SAMPLERS, "whole batches"])
def test_an_epoch_of_a_billion_examples_takes_no_memory(kind, monkeypatch):
    monkeypatch.setattr(torch, "randperm", None)  # whose memory is not traced
    data = TensorDataset(torch.ones(1, dtype=torch.int64).expand(BILLION))
    if kind in SAMPLERS:
        loader = DataLoader(data, 32, sampler=SAMPLERS[kind](data))
    else:
        loader = DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 32, False))
    with alone() as strategy:
        _, small, loader = strategy.prepare(nn.Linear(1, 1), DataLoader(range(64), 32), loader)
        next(iter(small))
        tracemalloc.start()
        try:
            (first,) = next(iter(loader))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 4 << 20 and len(first) == 32


@pytest.mark.parametrize("whole", [False, True], ids=["examples", "whole batches"])
def test_workers_whose_generators_differ_take_the_chiefs_long_order(whole):
    class Residues:
        def __getitem__(self, rows):
            return torch.tensor(rows).remainder(1009).bincount(minlength=1009)

        __getitems__ = __getitem__

    def script(strategy):
        sampler = RandomSampler(range(LONG), generator=torch.Generator().manual_seed(strategy.rank))
        batches = BatchSampler(sampler, 1 << 15, False)
        given = {"batch_size": None, "sampler": batches} if whole else {"batch_sampler": batches}
        model = nn.ParameterDict({"counts": torch.zeros(1009)})
        loader = DataLoader(Residues(), collate_fn=torch.as_tensor, **given)
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), 1.0), loader)
        steps = 0
        for counts in loader:
            model["counts"].grad, steps = -counts.float(), steps + 1
            optimizer.step()
        return steps, model["counts"].tolist()

    results, _ = on_workers(script, (None, None))
    assert all(steps and counts == np.bincount(np.arange(LONG) % 1009).tolist() for steps, counts in results)
