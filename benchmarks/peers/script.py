"""One machine's PyTorch script, alone or with heteps: `python -m benchmarks.peers.script TRAINING IMAGES`.

Its first argument is a `ScriptTraining`, and the last line that it prints an `Outcome`, both as JSON.
"""

import sys
import time
from itertools import pairwise
from pathlib import Path

import msgspec
from torch.utils.data import DataLoader, Dataset

from benchmarks.peers.pace import pace
from benchmarks.peers.training import Outcome, ScriptTraining
from benchmarks.peers.workloads import WORKLOADS, Examples, held_out_loss, loss, order, schedule


class Epochs(Dataset[Examples]):
    """A data set that holds one epoch's examples at a time. Row `epoch` of `indices` says which."""

    def __init__(self, examples: Examples, indices: list[list[int]]) -> None:
        self.epoch = 0
        (self._x, self._y), self._indices = examples, indices

    def __len__(self) -> int:
        return len(self._indices[0])

    def __getitem__(self, position: int) -> Examples:
        index = self._indices[self.epoch][position]
        return self._x[index], self._y[index]


def main(training: ScriptTraining, images: Path) -> Outcome:
    workload = WORKLOADS[training.workload]
    train, held_out = workload.parts(images)
    model = workload.model(training.seed)
    optimizer = workload.optimizer(model, workload.rate * training.rate_factor)
    indices = order(len(train[0]), training.epochs * workload.examples, training.seed)
    dataset = Epochs(train, indices.view(training.epochs, -1).tolist())
    loader = DataLoader(dataset, workload.batch)
    scheduler = schedule(optimizer, training.epochs * len(loader))
    if training.step_seconds:
        pace(model, workload, training.step_seconds)
    if training.heteps:
        import heteps.torch

        strategy = heteps.torch.Strategy()
        model, optimizer, loader, scheduler = strategy.prepare(model, optimizer, loader, scheduler)
        strategy.gather(None)  # so that no worker's imports are timed

    times = [time.perf_counter()]  # now, at the first batch, and at the end of each epoch
    for epoch in range(training.epochs):
        dataset.epoch = epoch
        for x, y in loader:
            if len(times) == 1:
                times.append(time.perf_counter())
            optimizer.zero_grad()
            loss(model, x, y).backward()
            workload.clip(model)
            optimizer.step()
            scheduler.step()
        times.append(time.perf_counter())
    set_up, *seconds = (end - start for start, end in pairwise(times))
    return Outcome(held_out_loss(model, held_out), seconds, set_up_seconds=set_up)


if __name__ == "__main__":
    outcome = main(msgspec.json.decode(sys.argv[1], type=ScriptTraining), Path(sys.argv[2]))
    print(msgspec.json.encode(outcome).decode())
