"""The memory that a worker pushes from, and that replies arrive in."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heteps.errors import HetepsError
from heteps.optimizers.kernels import Floats, copy_finite
from heteps.optimizers.kernels.vectors import scatter_finite
from heteps.protocol.layout import Layout
from heteps.protocol.memory import Buffer, allocate

SMALL_ELEMENTS = 4096  # copying a variable of so few takes less time than the call that does it
_MOST_STAGINGS = 16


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
        self._stagings: dict[tuple[int, ...], _Staging] = {}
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
        if (staging := self._stagings.get(positions)) is None:
            if len(self._stagings) >= _MOST_STAGINGS:
                self._stagings.clear()
            staging = self._stagings[positions] = _Staging(self, positions)
        if staging.copy(gradients):
            return None
        spoilt = (position for position in positions if not np.isfinite(self.gradients[position]).all())
        return self.layout.variables[next(spoilt)].name


class _Staging:
    """The copy of some variables' gradients into a buffer. The small ones are joined, and take one call in all."""

    def __init__(self, buffers: Buffers, positions: Sequence[int]) -> None:
        self._target = buffers.gradient_bytes.view(np.uint32)
        places = [(buffers.layout.offsets[position] // 4, buffers.gradients[position].size) for position in positions]
        self._is_small = [size <= SMALL_ELEMENTS for _, size in places]
        self._small = np.array(list(compress(places, self._is_small)), np.int64)
        self._large = [
            (n, self._target[at : at + size]) for n, (at, size) in enumerate(places) if size > SMALL_ELEMENTS
        ]
        self._joined = np.empty(sum(size for _, size in self._small), np.float32)
        self._joined_bits = self._joined.view(np.uint32)

    def copy(self, gradients: Sequence[Floats]) -> bool:
        """Returns whether all are finite."""
        if len(gradients) != len(self._is_small):
            raise ValueError(f"There are {len(gradients)} gradients for {len(self._is_small)} variables.")
        finite = True
        if self._joined.size:
            np.concatenate(list(compress(gradients, self._is_small)), axis=None, out=self._joined, casting="no")
            finite = scatter_finite(self._joined_bits, self._target, self._small)
        for number, target in self._large:
            if (gradient := np.asarray(gradients[number])).size != target.size or gradient.dtype != np.float32:
                raise TypeError(f"A gradient is not {target.size} elements of float32, as its variable is.")
            finite &= copy_finite(gradient.ravel().view(np.uint32), target)
        return finite
