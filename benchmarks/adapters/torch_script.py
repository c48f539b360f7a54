"""The PyTorch script. Two copies of a model train in turn, an epoch each: one plainly, and one through heteps."""

import copy
import time
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import heteps.torch
from benchmarks.adapters.cases import WIDTHS, Case, Outcome
from benchmarks.adapters.resnet import resnet50

_DISTINCT = 8  # batches of made-up data, which lie on the device so that loading takes no time


def run(case: Case) -> Outcome:
    strategy = heteps.torch.Strategy()
    device = torch.device("cpu" if strategy.rank else case.device)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    models = [model := _model(case).to(device), copy.deepcopy(model)]
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.01, 0.9) if case.resnet else torch.optim.Adam(m.parameters(), 1e-4)
        for m in models
    ]
    loaders: list[Any] = [DataLoader(range(case.batches), None) for _ in models]  # type: ignore[arg-type]
    loaders[1] = strategy.prepare(models[1], optimizers[1], loaders[1])[2]
    shape = (3, case.side, case.side) if case.resnet else WIDTHS[:1]
    x = torch.randn(_DISTINCT, case.batch, *shape, device=device)
    y = torch.randint(WIDTHS[-1], (_DISTINCT, case.batch), device=device)

    def train(side: int) -> float:
        started, steps = time.perf_counter(), 0
        for number in loaders[side]:
            optimizers[side].zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = nn.functional.cross_entropy(models[side](x[number % _DISTINCT]), y[number % _DISTINCT])
            loss.backward()
            optimizers[side].step()
            steps += 1
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / (max(steps, 1) * case.batch)

    times: tuple[list[float], list[float]] = [], []
    for _ in range(case.epochs):
        plain = strategy.broadcast(None if strategy.rank else train(0))
        times[0].append(plain)
        times[1].append(
            _follow(models[1], optimizers[1], loaders[1], plain * case.batch) if strategy.rank else train(1)
        )
    pairs = zip(*(each.state_dict().values() for each in models), strict=True)
    difference = max(float((one - other).abs().max()) for one, other in pairs)
    return Outcome(*times, difference, sum(weight.numel() for weight in model.parameters()))


def _model(case: Case) -> nn.Module:
    if case.resnet:
        return resnet50().to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]
    layers = (layer for inputs, outputs in pairwise(WIDTHS) for layer in (nn.Linear(inputs, outputs), nn.Tanh()))
    return nn.Sequential(*layers)[:-1]


def _follow(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Iterable[Any], step_seconds: float) -> float:
    """The partner's epoch, which needs no GPU: it waits as long as a step takes there, and shrinks a few weights."""
    for _ in loader:
        started = time.perf_counter()
        for weight in model.parameters():
            weight.data[:1] *= 0.999
        optimizer.step()  # which has no gradient, and only tells heteps of the step
        time.sleep(max(started + step_seconds - time.perf_counter(), 0))
    return 0.0
