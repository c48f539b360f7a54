"""The memory that a worker pushes from, and that replies arrive in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import copy_finite
from heteps.protocol.layout import Layout
from heteps.protocol.memory import Buffer, allocate


class Buffers:
    """A worker's flat weights and flat gradient. Both are views of `memory`, which servers may share.

    Any memory beyond `size(layout)` bytes is for the embedding rows of a step.
    """

    def __init__(self, layout: Layout, memory: Buffer | None = None) -> None:
        if not layout.pushed_size:
            raise HetepsError("There is nothing to train: no variable has any elements.")
        self.layout, memory = layout, allocate(self.size(layout)) if memory is None else memory
        self.weight_bytes, self.gradient_bytes = memory[: layout.size], memory[layout.size : self.size(layout)]
        self.for_rows = memory[self.size(layout) :]
        self.weights: list[NDArray[Any]] = []
        self.gradients: dict[int, NDArray[np.float32]] = {}  # by position, for the variables that are pushed
        self._bits: dict[int, NDArray[np.uint32]] = {}
        for index, (variable, offset) in enumerate(zip(layout.variables, layout.offsets, strict=True)):
            extent = slice(offset, offset + variable.nbytes)
            dtype = variable.dtype if variable.dtype in np.sctypeDict else f"V{variable.itemsize}"  # such as bfloat16
            self.weights.append(self.weight_bytes[extent].view(dtype).reshape(variable.shape))
            if variable.rule.pushed:
                self.gradients[index] = self.gradient_bytes[extent].view(np.float32).reshape(variable.shape)
                self._bits[index] = self.gradient_bytes[extent].view(np.uint32)

    @staticmethod
    def size(layout: Layout) -> int:
        return layout.size + layout.pushed_size

    def stage(self, index: int, gradient: NDArray[np.float32]) -> bool:
        """Copy one variable's gradient in, and say whether it is finite."""
        bits, target = gradient.ravel().view(np.uint32), self._bits[index]
        if bits.size != target.size:
            raise ValueError(f"A gradient has {bits.size} elements where its variable has {target.size}.")
        return copy_finite(bits, target)
