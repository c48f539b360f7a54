"""The PyTorch adapter on a real GPU: `make gpu-test`. Without one these skip."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

from heteps.workers import randomness
from heteps.workers.torch import staging
from tests.workers.torch.support import (
    Counter,
    Plain,
    alone,
    assert_all_equal,
    cnn,
    exchange_often,
    indices,
    on_workers,
    pictures,
    train,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU.")

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def often(monkeypatch):
    exchange_often(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def fit(strategy, model, autocast=None):
    weight = next(model.parameters())
    loader = DataLoader(pictures(800), 16, pin_memory=True)
    model, optimizer, loader = strategy.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
    scaler = torch.amp.GradScaler("cuda", enabled=autocast == torch.float16)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", autocast, enabled=bool(autocast)):
                loss = nn.functional.cross_entropy(model(x.to(weight)), y.to(weight.device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(("dtype", "autocast"), [(None, None), (torch.bfloat16, None), (None, torch.float16)], ids=str)
def test_alone_it_equals_plain_pytorch(dtype, autocast):
    model = cnn().to(GPU, dtype, memory_format=torch.channels_last)
    torch.manual_seed(0)
    expected = fit(Plain(), copy.deepcopy(model), autocast)
    torch.manual_seed(0)
    with alone() as strategy:
        torch.testing.assert_close(fit(strategy, model, autocast), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_example_is_applied_once_beside_a_worker_on_the_cpu(dtype):
    def script(strategy):
        model = Counter(4000, dtype).to(GPU if strategy.rank else "cpu")
        model, optimizer, loader = strategy.prepare(model, SGD(model.parameters(), 1.0), indices(4000, shuffle=True))
        return [bool(train(model, optimizer, loader)) for _ in range(2)], model.counts.tolist()

    results, _ = on_workers(script)
    assert [counts for _, counts in results] == [[2] * 4000] * 3
    assert all(any(trained) for trained, _ in results)


def test_every_worker_holds_the_same_model_between_epochs():
    def script(strategy):
        return fit(strategy, cnn().to(GPU if strategy.rank else "cpu", memory_format=torch.channels_last))

    results, _ = on_workers(script, correction="full")
    assert_all_equal(results)
    assert results[0]["1.num_batches_tracked"] == 150


def test_snapshots_and_merges_wait_for_no_step():
    """The steps' stream is kept busy, and must still be when each call has returned."""
    weights, host, work = torch.zeros(1 << 22, device=GPU), torch.ones(1 << 22), torch.ones(8192, 8192, device=GPU)

    def exchange(busy):
        for _ in range(busy):
            torch.mm(work, work)
        weights.fill_(3)
        merge = staging.upload(GPU, host, weights.add_)
        finish = staging.download(GPU, lambda snapshot: snapshot.copy_(weights), host)
        merge()
        was_busy = not torch.cuda.current_stream(GPU).query()
        finish()
        return was_busy

    exchange(1)  # allocating memory for the first time may wait for the device
    host.fill_(1)
    assert exchange(50)
    np.testing.assert_array_equal(host, 3)
    np.testing.assert_array_equal(weights.cpu(), 4)


def test_workers_draw_other_numbers_on_the_gpu():
    torch.cuda.init()
    drawn = []
    for rank in (0, 1, 0):
        with randomness.branched(rank, ["torch"]):
            drawn.append(torch.rand(3, device=GPU).tolist())
    assert drawn[0] == drawn[2] != drawn[1]
