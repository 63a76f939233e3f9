"""The rows that are dropped for missing values, and the count for each cause."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


class MissingValues:
    def __init__(self, row_count: int) -> None:
        # Rows that every model drops, and cells (..., n) that only some models of a batch drop.
        self.rows = np.zeros(row_count, bool)
        self.cells = np.zeros(row_count, bool)
        # Whether some array, sparse or on disk, was not scanned and could hold NaNs.
        self.has_unscanned_array = False
        self._dropped_by_fit = np.zeros((), int)
        self._counts: dict[str, int] = {}

    def add(self, name: str, is_missing: np.ndarray) -> None:
        if not is_missing.any():
            return
        self._counts[name] = int(np.count_nonzero(is_missing))
        if is_missing.ndim == 1:
            self.rows |= is_missing
        else:
            self.cells = self.cells | is_missing

    def add_nans(self, name: str, values: Any) -> None:
        if isinstance(values, dict | jax.Array | None) or values.dtype.kind != "f":
            return
        if isinstance(values, np.ndarray) and not (values.ndim > 1 and _is_memory_mapped(values)):
            self.add(name, np.isnan(values))
        else:
            self.has_unscanned_array = True

    def add_rows_dropped_by_fit(self, per_row: Mapping[str, Any], n_obs: np.ndarray) -> None:
        """Count the rows that the fit dropped from unscanned arrays, given its `n_obs`."""
        keys = "frequency", "weights"
        frequency, weights = (1 if per_row[x] is None else np.asarray(per_row[x]) for x in keys)
        given = np.where(~self.rows & ~self.cells & (weights != 0), frequency, 0).sum(-1)
        self._dropped_by_fit = np.nan_to_num(given - n_obs).round().astype(int)
        if self._dropped_by_fit.any():
            self._counts["sparse or on-disk data"] = self._dropped_by_fit.sum()

    @property
    def count_per_model(self) -> np.ndarray:
        return (self.rows | self.cells).sum(-1) + self._dropped_by_fit

    @property
    def causes(self) -> str:
        return ", ".join(f"{count:,} in {name}" for name, count in self._counts.items())

    def require_complete_row(self) -> None:
        if self.rows.all():
            raise ValueError(f"no rows are left: each has a missing value ({self.causes})")

    def format_note(self) -> str | None:
        count, parts = np.count_nonzero(self.rows), []
        if count:
            parts.append(f"{count:,} of {len(self.rows):,} rows")
        if cells := np.count_nonzero(self.cells & ~self.rows) + self._dropped_by_fit.sum():
            parts.append(f"{cells:,} rows of single models")
        note = f"dropped {' and '.join(parts)} with missing values ({self.causes})"
        return note if parts else None


def _is_memory_mapped(array: Any) -> bool:
    """Whether the array is a memory map, or a view of one."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)
