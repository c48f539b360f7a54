"""Small models and jobs for the tests of the PyTorch adapter. Workers are threads, so they share random generators."""

import time
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from heteps import Client
from heteps.workers.local.pacing import Pacing
from heteps.workers.torch.strategy import TorchStrategy
from tests.support.threaded_jobs import job

torch.set_num_threads(1)  # its idle threads would keep the cores from the other workers


class Plain:
    """What a script has in place of a strategy on one machine."""

    def prepare(self, *objects):
        return objects


@contextmanager
def alone(correction="full"):
    with Client() as client:
        yield TorchStrategy(lambda: client, "auto", correction)


def on_workers(script, batches=(None, None, None), correction="none"):
    """What `script(strategy)` returns on each worker, and the job's report."""
    with job((2, 1), batches) as running:
        return running.run(lambda client: script(TorchStrategy(lambda: client, "auto", correction))), running.report()


def exchange_often(monkeypatch):
    """So that even a short test reads and merges fragments between its steps."""
    monkeypatch.setattr(Pacing, "due", lambda self, seconds, fleet, fragments: fragments)


class Counter(nn.Module):
    """With SGD at a rate of 1, each example adds 1 to a weight of its own."""

    def __init__(self, examples, dtype=torch.float32):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(examples, dtype=dtype))

    def forward(self, indices):
        time.sleep(0.001)  # so that every worker gets some
        return -self.counts[indices.to(self.counts.device)].sum()


def indices(examples, batch_size=8, **options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(torch.arange(examples)), batch_size, generator=generator, **options)


def train(model, optimizer, loader, *schedulers):
    """One epoch. Returns this worker's batches."""
    seen = []
    for (batch,) in loader:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        seen.append(batch.tolist())
    return seen


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8 * 4 * 4, 5)
    return nn.Sequential(*layers)


def pictures(count=100):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 3, 6, 6, generator=generator)
    return TensorDataset(x, x.flatten(1)[:, :5].argmax(1))


def assert_all_equal(states):
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
