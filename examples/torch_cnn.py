"""Trains a CNN in PyTorch on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).

Only the lines with `heteps` or `strategy` differ from a script for one machine.

heteps run --workers 3 examples/torch_cnn.py /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import heteps.torch


def load(folder: Path, part: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return TensorDataset(read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long())


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder of the four .gz files, as in Debian's dataset-fashion-mnist")
parser.add_argument("--epochs", type=int, default=5)
arguments = parser.parse_args()

strategy = heteps.torch.Strategy()
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(load(arguments.data, "train"), batch_size=64, shuffle=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=arguments.epochs * len(loader))
model, optimizer, loader, scheduler = strategy.prepare(model, optimizer, loader, scheduler)

for _ in range(arguments.epochs):
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        strategy.mean("loss", loss)  # optional: for the progress bar and the report

if strategy.is_chief:
    model.eval()
    with torch.no_grad():
        test = DataLoader(load(arguments.data, "t10k"), batch_size=500)
        right = torch.cat([model(images.to(device)).argmax(1).cpu() == labels for images, labels in test])
    torch.save(model.state_dict(), "cnn.pt")
    print(f"Test accuracy {right.float().mean():.1%}. Saved cnn.pt.")
