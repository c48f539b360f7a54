"""Copies between a GPU and main memory that do not stall the steps.

The stream of the steps only copies within the device, to or from a staging tensor. That crosses the bus on a side
stream, through pinned memory, and only a lane's thread waits for it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from heteps.workers.local.replica import Deferred

DEVICE_TYPES = ("cuda",)  # which includes AMD's GPUs. Other devices are copied to and from between two steps


def download(device: torch.device, fill: Callable[[torch.Tensor], None], target: torch.Tensor) -> Deferred:
    """Have `fill` take a snapshot after the steps so far. Returns the function that brings it to `target`."""
    runtime = torch.get_device_module(device)
    with torch.inference_mode(False):
        snapshot = torch.empty_like(target, device=device)
    fill(snapshot)
    taken = _event(device)
    taken.record(runtime.current_stream(device))

    def finish() -> None:
        pinned = _pinned_like(target, device)
        taken.synchronize()
        _cross(device, lambda: pinned.copy_(snapshot, non_blocking=True))
        target.numpy()[:] = pinned.numpy()  # PyTorch would start a pool of threads for this one

    return finish


def upload(device: torch.device, source: torch.Tensor, use: Callable[[torch.Tensor], None]) -> Deferred:
    """Bring `source` to the device. Returns the function that gives it to `use`, on the stream of the steps."""
    pinned = _pinned_like(source, device)
    pinned.numpy()[:] = source.numpy()
    staged = _cross(device, lambda: pinned.to(device, non_blocking=True))

    def finish() -> None:
        use(staged)
        if staged.is_cuda:  # or the side stream could get this memory again while `use` is still queued
            staged.record_stream(torch.cuda.current_stream(device))

    return finish


def _cross(device: torch.device, copy: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Make a copy on the side stream, and wait for it."""
    runtime, side = torch.get_device_module(device), _side_stream(device)
    with runtime.stream(side):
        result, done = copy(), _event(device)
        done.record(side)
    done.synchronize()
    return result


def _event(device: torch.device) -> Any:
    """A thread that waits for it sleeps. By default it would spin."""
    return torch.cuda.Event(blocking=True) if device.type == "cuda" else torch.get_device_module(device).Event()


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.get_device_module(device).Stream()


def _pinned_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """PyTorch keeps pinned memory that is freed, so only the first rounds pay for pinning."""
    torch.get_device_module(device).set_device(device)  # of this thread, which would otherwise open the first GPU too
    return torch.empty_like(tensor, pin_memory=device.type != "cpu")
