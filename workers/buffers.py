"""The memory that a worker pushes from, and that replies arrive in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Floats
from heteps.optimizers.kernels.gather import Gather
from heteps.protocol.layout import Layout
from heteps.protocol.memory import Buffer, allocate

_MOST_GATHERS = 16  # one is kept for each set of variables that are staged together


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
        self._gathers: dict[tuple[int, ...], Gather] = {}
        for index, (variable, offset) in enumerate(zip(layout.variables, layout.offsets, strict=True)):
            extent = slice(offset, offset + variable.nbytes)
            dtype = variable.dtype if variable.dtype in np.sctypeDict else f"V{variable.itemsize}"  # such as bfloat16
            self.weights.append(self.weight_bytes[extent].view(dtype).reshape(variable.shape))
            if variable.rule.pushed:
                self.gradients[index] = self.gradient_bytes[extent].view(np.float32).reshape(variable.shape)

    @staticmethod
    def size(layout: Layout) -> int:
        return layout.size + layout.pushed_size

    def stage(self, positions: tuple[int, ...], gradients: Sequence[Floats]) -> str | None:
        """Copy in the gradients of the variables at these positions. Returns the name of one that is not finite."""
        if (gather := self._gathers.get(positions)) is None:
            shapes, offsets = [self.gradients[at].shape for at in positions], self.layout.offsets
            gather = Gather(shapes, [offsets[at] // 4 for at in positions], self.gradient_bytes.view(np.uint32))
            self._gathers = {positions: gather} | (self._gathers if len(self._gathers) < _MOST_GATHERS else {})
        if gather(gradients):
            return None
        spoilt = (position for position in positions if not np.isfinite(self.gradients[position]).all())
        return self.layout.variables[next(spoilt)].name
