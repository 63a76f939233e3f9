"""Per-row results that are written, a block of models at a time, to a caller's array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxglm.inference.estimates import Estimates
from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import BatchRows

_BLOCK_SIZE = 2**22

# Per-row results from some models of a fit, and their indices in its flattened batch.
type RowFunction = Callable[[Estimates, np.ndarray], BatchRows]


def check_output(out: Any, shape: tuple[int, ...]) -> None:
    dtype = getattr(out, "dtype", None)
    is_array = hasattr(out, "__setitem__") and not hasattr(out, "tocsr")
    if not (is_array and isinstance(dtype, np.dtype) and dtype.kind == "f"):
        raise TypeError(
            "out must be a dense array of floats, such as a memory map or an HDF5 or Zarr array, "
            f"not {type(out).__name__}" + f" of {dtype}" * (dtype is not None)
        )
    if tuple(out.shape) != shape:
        hint = "; pass its transpose" * (tuple(out.shape) == shape[::-1])
        raise ValueError(f"out must have shape {shape}, not {tuple(out.shape)}{hint}")


def map_models(fit: Estimates, compute: RowFunction, out: Any) -> BatchRows:
    """`compute` for all models: at once, or into `out` in slices of its first axis."""
    indices = np.arange(math.prod(fit.shape)).reshape(fit.shape)
    if out is None:
        return compute(fit, indices)
    if is_traced(fit.solution):
        raise TypeError("out= cannot be used under jit, vmap or grad")
    check_output(out, (*fit.shape, fit.batch.n_rows))
    if not fit.shape:
        out[:] = np.asarray(compute(fit, indices))
        return out
    height = min(max(_BLOCK_SIZE // math.prod(out.shape[1:]), 1), len(fit))
    for start in range(0, len(fit), height):
        # The last block overlaps the one before, so that all share one compiled program.
        first = min(start, len(fit) - height)
        rows = compute(fit[first : first + height], indices[first : first + height])
        out[start : first + height] = np.asarray(rows[start - first :], out.dtype)
    return out
