"""The workloads of the peers benchmark: the convergence benchmark's CNN and transformer, as PyTorch trains them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.convergence import data
from benchmarks.convergence.workloads import WARM_UP
from benchmarks.peers import networks

BATCHES = 1000  # reference batches of an epoch
EPOCHS = 8  # of one machine's run, whose final loss is the target
Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    """A model and its data, with the batch and the rate that suit one machine."""

    title: str
    network: Callable[[], nn.Module]
    load: Callable[[data.Folders], list[data.Part]]
    batch: int  # the reference batch
    rate: float
    update_seconds: float  # about what the loader, the clipping and Adam really take in a paced step
    beta_2: float = 0.999
    clip_norm: float | None = None

    @property
    def examples(self) -> int:
        """Those of an epoch."""
        return BATCHES * self.batch

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.network().parameters())

    def parts(self, images: Path | None) -> list[Examples]:
        """The examples to train on, and the held-out ones."""
        parts = self.load(data.Folders(images))
        return [(torch.tensor(x if x.ndim == 2 else x[:, None, ..., 0]), torch.tensor(y).long()) for x, y in parts]

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.network()

    def optimizer(self, model: nn.Module, rate: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), rate, (0.9, self.beta_2), fused=True)

    def clip(self, model: nn.Module) -> None:
        if self.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm, foreach=True)


WORKLOADS = {
    "cnn": Workload("CNN", networks.cnn, data.images, batch=16, rate=0.004, update_seconds=0.001),
    "transformer": Workload(
        "Transformer",
        networks.transformer,
        data.text,
        batch=8,
        rate=0.005,
        update_seconds=0.0018,
        beta_2=0.99,
        clip_norm=1.0,
    ),
}


def order(examples: int, length: int, seed: int) -> Tensor:
    """The first indices of a run over a data set of so many examples, where each pass has an order of its own."""
    random = torch.Generator().manual_seed(seed)
    return torch.cat([torch.randperm(examples, generator=random) for _ in range(0, length, examples)])[:length]


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """A linear warm-up, and cosine decay to the end of so many steps."""

    def fraction(step: int) -> float:
        progress = min((step + 0.5) / steps, 1)
        if progress < WARM_UP:
            return progress / WARM_UP
        return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2

    return LambdaLR(optimizer, fraction)


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def held_out_loss(model: nn.Module, examples: Examples) -> float | None:
    with torch.no_grad():
        value = float(loss(model.eval(), *examples))
    return value if math.isfinite(value) else None
