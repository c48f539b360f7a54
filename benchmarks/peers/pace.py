"""Waits within each step of a PyTorch model, which stand for a GPU."""

import time

from torch import Tensor, nn

from benchmarks.peers.workloads import Workload

_FORWARD = 1 / 3  # of a step


def pace(model: nn.Module, workload: Workload, step_seconds: float) -> None:
    """Make a step on the reference batch last so long, and others in proportion. The real arithmetic counts too.

    The waits lie in the forward and backward pass, and leave `workload.update_seconds` for the rest of the step.
    The gradients of the layers become ready at even intervals of the backward pass, so DDP can send them meanwhile.
    """
    layers = [weight for weight in model.parameters() if weight.ndim > 1]
    deadlines: list[float] = []

    def begin(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        now, seconds = time.perf_counter(), len(inputs[0]) / workload.batch * step_seconds - workload.update_seconds
        deadlines[:] = (now + seconds * (1 - (1 - _FORWARD) * later / len(layers)) for later in range(len(layers)))

    def wait(_: Tensor) -> None:
        if (seconds := deadlines.pop() - time.perf_counter()) > 0:
            time.sleep(seconds)

    model.register_forward_pre_hook(begin)
    for weight in layers:
        weight.register_hook(wait)
