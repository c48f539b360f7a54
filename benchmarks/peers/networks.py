"""The PyTorch models of the peers benchmark, in the shapes of the convergence benchmark's. Both give logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.convergence.data import ALPHABET, CONTEXT

WIDTH = 32
HEADS = 2
BLOCKS = 2


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 24, 3, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(24 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def transformer() -> nn.Module:
    """A causal one over characters, normalised before each sublayer."""
    return nn.Sequential(
        _Embedding(), *(_Block() for _ in range(BLOCKS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ALPHABET)
    )


class _Embedding(nn.Module):
    """A learned embedding of each character, plus one of its position."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Parameter(torch.empty(ALPHABET, WIDTH).uniform_(-0.05, 0.05))
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH).uniform_(-0.05, 0.05))

    def forward(self, x: Tensor) -> Tensor:
        return functional.embedding(x, self.characters) + self.positions


class _Block(nn.Module):
    """Causal self-attention and an MLP, each with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x.add(self.mix(heads.transpose(1, 2).flatten(2)))
        return x.add(self.mlp(x))
