"""Kernels: loops that Numba compiles, and that run outside the GIL. They check no bounds, so their callers must."""

from heteps.optimizers.kernels.compilation import kernel, nonallocating_kernel
from heteps.optimizers.kernels.vectors import Floats, all_finite, blend, checksum, same_bytes

__all__ = ["Floats", "all_finite", "blend", "checksum", "kernel", "nonallocating_kernel", "same_bytes"]
