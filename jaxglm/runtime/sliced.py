"""Arrays that are read a slice at a time: HDF5, Zarr, sparse matrices and the like."""

import functools
import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

# Scattered entries are gathered from slices of about this many elements.
_WINDOW_SIZE = 2**20
# One lock for all sources, since libraries such as netCDF share state between open files.
_read_lock = threading.RLock()


def to_dense_array(part: Any) -> np.ndarray:
    """A slice as a dense array, with NaN for its masked entries."""
    if isinstance(part, np.ma.MaskedArray):
        return part.astype(float).filled(np.nan) if np.ma.is_masked(part) else part.data
    return part.toarray() if hasattr(part, "toarray") else np.asarray(part)


def slice_rows(source: Any, rows: slice) -> Any:
    """`source[rows]`, dense, sparse or masked. Only one thread at a time reads from a file."""
    if isinstance(source, np.ndarray) or hasattr(source, "tocsr"):
        return source[rows]
    with _read_lock:
        part = source[rows]
        # A lazy slice would otherwise be read outside the lock.
        return part if hasattr(part, "toarray") else np.asanyarray(part)


@dataclass(frozen=True, eq=False)
class SlicedArray:
    """A proxy for `source` as a leaf of a batch, with some leading axes of length one added."""

    source: Any
    added_ndim: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,) * self.added_ndim + tuple(self.source.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """That of the slices: a source may unpack integers to floats, or mask some entries."""
        if not hasattr(self.source, "__getitem__"):
            return self.source.dtype
        sample = slice_rows(self.source, slice(0, 1))
        is_maskable = isinstance(sample, np.ma.MaskedArray) and sample.dtype.kind in "biu"
        return np.dtype(float) if is_maskable else sample.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        array = to_dense_array(slice_rows(self.source, slice(None)))
        return np.asarray(array, dtype).reshape(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> Any:
        """Add or remove leading axes of length one."""
        added_ndim = len(shape) - len(self.source.shape)
        return (
            SlicedArray(self.source, added_ndim)
            if added_ndim >= 0
            else np.asarray(self).reshape(shape)
        )

    def __getitem__(self, key: Any) -> Any:
        """New axes, one slice, or integer arrays for the leading axes."""
        parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not ...]
        if all(part is None for part in parts):
            return SlicedArray(self.source, self.added_ndim + len(parts))
        if isinstance(key, slice) and not self.added_ndim:
            return to_dense_array(slice_rows(self.source, key))
        indices = np.broadcast_arrays(*parts)
        if len(indices) <= self.added_ndim:
            return SlicedArray(self.source, self.added_ndim - len(indices) + indices[0].ndim)
        return self._gather(*indices[self.added_ndim :])

    def _gather(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        """Index by slices alone, the only index type that every source accepts."""
        shape = self.source.shape
        result = np.empty((first.size, *shape[1 + len(others) :]), self.dtype)
        order = np.argsort(first, axis=None)
        windows = first.ravel()[order] // max(_WINDOW_SIZE // math.prod(shape[1:]), 1)
        for group in np.split(order, np.flatnonzero(np.diff(windows)) + 1) if first.size else ():
            rows = first.ravel()[group]
            part = slice_rows(self.source, slice(int(rows[0]), int(rows[-1]) + 1))
            part = (part if hasattr(part, "toarray") else to_dense_array(part))[rows - rows[0]]
            inner = (other.ravel()[group] for other in others)
            values = to_dense_array(part)[(np.arange(len(group)), *inner)]
            # An integer source may mask entries in this slice only.
            result = result.astype(np.result_type(result, values), copy=False)
            result[group] = values
        return result.reshape(first.shape + result.shape[1:])
