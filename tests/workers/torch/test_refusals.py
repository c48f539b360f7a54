"""What the PyTorch adapter cannot honour is refused by name, with the way out."""

import itertools

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, WeightedRandomSampler

import heteps.torch
from heteps import HetepsError
from heteps.workers.torch.strategy import TorchStrategy
from tests.support.threaded_jobs import job
from tests.workers.torch.support import Counter, alone, indices, train

DATA = indices(40).dataset


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class AdamWScheduleFree(SGD):
    pass


class Lookahead(torch.optim.Optimizer):
    def __init__(self):
        self.param_groups = []


@pytest.fixture
def strategy():
    with alone() as strategy:
        yield strategy


def prepared(strategy, loader=None):
    model = Counter(40)
    return strategy.prepare(model, SGD(model.parameters(), 1.0), indices(40) if loader is None else loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"mode": mode}, f'mode="{mode}" with PyTorch.*auto, local') for mode in ("async", "bounded", "sync")),
        ({"mode": "locl"}, "Did you mean 'local'"),
        ({"correction": "divide"}, 'correction="divide"'),
    ],
)
def test_modes(options, message):
    with pytest.raises(HetepsError, match=message):
        heteps.torch.Strategy(**options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(Stream()), "iterable dataset Stream.*__getitem__"),
        (lambda: OwnLoader(DATA), "OwnLoader, a DataLoader with an `__iter__`"),
        (lambda: DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0)), "DistributedSampler.*shuffle=True"),
        (lambda: [1, 2], "preparing a list"),
        (lambda: nn.LazyLinear(3), "weight has no values yet"),
        (lambda: nn.Linear(3, 3, device="meta"), "weight has no values yet"),
        (lambda: nn.ParameterList([torch.eye(3).to_sparse()]), "the sparse weight 0"),
        (lambda: AdamWScheduleFree(Counter(1).parameters()), "AdamWScheduleFree.*Use AdamW"),
        (Lookahead, "Lookahead.*Prepare the optimizer inside it"),
    ],
)
def test_objects(strategy, make, message):
    with pytest.raises(HetepsError, match=message):
        strategy.prepare(make())


@pytest.mark.parametrize("sampler", [itertools.cycle([0]), WeightedRandomSampler([1], 10**12)], ids=["endless", "huge"])
def test_an_epoch_with_no_end(strategy, sampler):
    with pytest.raises(HetepsError, match="a sampler with more than"):
        train(*prepared(strategy, DataLoader(DATA, 8, sampler=sampler)))


def test_a_loop_with_no_model(strategy):
    with pytest.raises(HetepsError, match="No model is prepared"):
        next(iter(strategy.prepare(indices(40))))


def test_a_loop_over_a_loader_that_is_not_prepared(strategy):
    model, optimizer, _ = prepared(strategy)
    with pytest.raises(HetepsError, match="outside a loop over a prepared DataLoader"):
        train(model, optimizer, indices(40))


def test_a_loop_that_updates_weights_unseen(strategy):
    model, _, loader = prepared(strategy)
    with pytest.raises(HetepsError, match="a loop that changes counts with no step of a prepared optimizer"):
        for _ in loader:
            model.counts.data += 1


def test_weights_that_are_set_between_a_break_and_the_epochs_end():
    def script(client):
        strategy = TorchStrategy(lambda: client, "auto", "full")
        model, optimizer, loader = prepared(strategy)
        for _ in loader:
            optimizer.step()
            break
        nn.init.ones_(model.counts)
        strategy.barrier()

    with job(batches=(None, None)) as running:
        assert all("has set weights after a `break`" in str(error) for error in running.errors(script))


def test_two_prepared_loaders_at_once(strategy):
    with pytest.raises(HetepsError, match="A loader that is not prepared works anywhere"):
        list(zip(prepared(strategy)[2], strategy.prepare(indices(40)), strict=True))


def test_the_optimizer_of_a_replaced_model(strategy):
    model, optimizer, loader = prepared(strategy)
    train(model, optimizer, loader)
    other = prepared(strategy)
    with pytest.raises(HetepsError, match="prepare them and their optimizers in one call"):
        train(model, optimizer, loader)
    strategy.prepare(model, optimizer, *other)
    train(model, optimizer, loader)
    assert model.counts.tolist() == [2] * 40


def test_a_scheduler_that_is_given_one_workers_count(strategy):
    _, optimizer, loader = prepared(strategy)
    scheduler = strategy.prepare(lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1))
    with pytest.raises(HetepsError, match=r"an argument to CosineAnnealingWarmRestarts\.step"):
        for number, _ in enumerate(loader):
            scheduler.step(number / len(loader))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0.5,), "a name first"), (("loss", torch.ones(3)), r"single numbers, not a Tensor of shape \(3,\)")],
)
def test_means(strategy, arguments, message):
    with pytest.raises(HetepsError, match=message):
        strategy.mean(*arguments)


@pytest.mark.parametrize(
    ("loader", "batches", "message"),
    [
        (lambda rank: DataLoader(Subset(DATA, range(rank, 20 + rank))), (None, None), "other examples than the chief"),
        (lambda rank: indices(40, 8 + rank), (None, None), "differ in the batch_size"),
        (lambda rank: DataLoader(DATA, batch_sampler=[[0, 1], [2]]), (None, 4), "has a batch_size.*cannot be cut"),
    ],
)
def test_workers_that_cannot_share_their_data(loader, batches, message):
    def script(client):
        train(*prepared(TorchStrategy(lambda: client, "auto", "full"), loader(client.rank)))

    with job(batches=batches) as running:
        for error in running.errors(script):
            with pytest.raises(HetepsError, match=message):
                raise error
