"""The weights and buffers of the modules and optimizers that a script has prepared, each with its role."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from heteps.errors import HetepsError, Unsupported
from heteps.workers.loop.model import Role

_SMALL = 1 << 14  # elements. A larger buffer is mostly a constant, such as a mask, so it travels only once it changes
_STATISTICS = ("running_mean", "running_var")


class Found(NamedTuple):
    """One tensor of the script's."""

    name: str
    get: Callable[[], torch.Tensor]  # a module may replace its buffer at any step
    role: Role
    forget: float = 1.0
    is_optimized: bool = False


def find(modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> list[Found]:
    """Every tensor once, however often it is tied. Those of the first module have the names of its `state_dict`."""
    found: dict[int, Found] = {}
    for each in _every_use(modules, optimizers):
        _check(each)
        found.setdefault(id(each.get()), each)
    return list(found.values())


def is_finite_float(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and tensor.numel() > 0
    return is_dense and tensor.is_floating_point() and bool(tensor.isfinite().all())


def _every_use(modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Iterator[Found]:
    """With no optimizer, the script may update any parameter that has a gradient."""
    optimized = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    known = set(map(id, optimized))

    def parameter(name: str, weight: torch.Tensor) -> Found:
        is_optimized = id(weight) in known or (weight.requires_grad and not optimizers)
        return Found(
            name, lambda: weight, "trained" if is_optimized and weight.requires_grad else "own", 1.0, is_optimized
        )

    for number, module in enumerate(modules):
        prefix = f"module{number}." if number else ""
        yield from (parameter(prefix + name, weight) for name, weight in module.named_parameters())
        saved = set(map(id, module.state_dict(keep_vars=True).values()))  # the others are caches
        for path, owner in module.named_modules():
            for name, buffer in owner.named_buffers(recurse=False):
                if id(buffer) in saved:
                    yield _buffer(prefix + f"{path}.{name}".lstrip("."), owner, name)
    yield from (parameter(f"optimized{number}", weight) for number, weight in enumerate(optimized))


def _buffer(path: str, owner: nn.Module, name: str) -> Found:
    get = partial(getattr, owner, name)
    if name == "num_batches_tracked":
        return Found(path, get, "summed")
    if name in _STATISTICS:
        return Found(path, get, "averaged", float(getattr(owner, "momentum", None) or 1.0))
    is_small = get().numel() <= _SMALL and get().itemsize <= 4  # the exchange would round a float64
    return Found(path, get, "averaged" if is_small and is_finite_float(get()) else "own")


def _check(found: Found) -> None:
    tensor = found.get()
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise HetepsError(f"{found.name} has no values yet. Load or run the module once before `prepare`.")
    if hasattr(tensor, "device_mesh"):
        raise Unsupported(f"{found.name}, which is sharded over processes", "Give each worker the whole model.")
    if found.role == "trained" and tensor.layout != torch.strided:
        raise Unsupported(f"training the sparse weight {found.name}", "Make it dense. Its gradient may stay sparse.")
