"""Rows by group, as a few padded batches: groups of similar size form a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array

from jaxglm.formula.levels import factorize_column, match_levels
from jaxglm.formula.rowdata import RowData, select_rows
from jaxglm.numerics.precision import get_namespace
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.locking import hold_pandas_lock

# Each class costs a compilation, so one more has to save this many cells of the design.
_MIN_CELLS_SAVED_PER_CLASS = 2**20


@hold_pandas_lock
def number_groups(keys: Sequence[pd.Series]) -> tuple[np.ndarray, pd.DataFrame]:
    """Each row's group, or -1 where a key is missing, and the sorted keys of the groups."""
    if len(keys) == 1 and (result := _number_small_integers(keys[0])):
        return result
    columns = [RowData.drop_nulls(key, np.ones(len(key), bool)) for key in keys]
    mask = np.logical_and.reduce([column.mask for column in columns])
    values = [column.restrict(mask).data for column in columns]
    codes = _rank_values(values[0])
    for ranks in map(_rank_values, values[1:]):
        codes = pd.factorize(codes * (ranks.max(initial=0) + 1) + ranks, sort=True)[0]
    example_rows = np.empty(codes.max(initial=-1) + 1, np.intp)
    example_rows[codes] = np.arange(len(codes))
    labels = {
        str(key.name): select_rows(x, example_rows) for key, x in zip(keys, values, strict=True)
    }
    for name, label in labels.items():
        if label.dtype == "category":
            labels[name] = label.cat.remove_unused_categories()
    all_codes = np.full(len(mask), -1)
    all_codes[mask] = codes
    return all_codes, pd.DataFrame(labels)


def _rank_values(column: pd.Series) -> np.ndarray:
    """Each row's index among the sorted distinct values."""
    if column.dtype != np.float16:
        return pd.factorize(column, sort=True)[0]
    return np.unique(column, return_inverse=True)[1]


def _number_small_integers(key: pd.Series) -> tuple[np.ndarray, pd.DataFrame] | None:
    """Counting is several times faster than hashing."""
    if key.dtype not in (np.int32, np.int64):
        return None
    values = key.to_numpy()
    if values.min() < 0 or values.max() > len(values):
        return None
    is_present = np.bincount(values) > 0
    codes = (np.cumsum(is_present, dtype=np.int32) - 1).take(values)
    return codes, pd.DataFrame({str(key.name): np.flatnonzero(is_present)})


@hold_pandas_lock
def look_up_groups(keys: Sequence[Any], labels: pd.DataFrame) -> np.ndarray:
    """Each row's position among `labels`, or -1. Keys match by value, whatever their dtype."""
    key_codes, label_codes = [], []
    for key, (_, label) in zip(keys, labels.items(), strict=True):
        key = pd.Series(key)
        if key.dtype == object and label.dtype == "str":
            # A column that mixes text and numbers was fitted as text.
            key = key.astype(str)
        if key.dtype == label.dtype and key.dtype in (np.int64, "str"):
            # No conversion is needed, and a batch may have a million labels.
            (value_codes, values), (codes, levels) = map(pd.factorize, (key, label))
            indices = levels.get_indexer(values)
        else:
            (value_codes, values), (codes, levels) = map(factorize_column, (key, label))
            indices = match_levels(values, levels)
        key_codes.append(np.append(indices, -1)[value_codes])
        # A missing label has the code -1 too, which must not match an unknown key.
        label_codes.append(np.where(codes < 0, -2 - np.arange(len(codes)), codes))
    return pd.MultiIndex.from_arrays(label_codes).get_indexer(pd.MultiIndex.from_arrays(key_codes))


@dataclass(frozen=True, eq=False)
class SizeClass:
    groups: np.ndarray
    # (groups, padded length): the frame's row at each index, and whether it is not padding.
    rows: np.ndarray
    is_valid: np.ndarray

    def gather(self, values: BatchArray) -> BatchArray:
        return values.take(self.rows, axis=0)


@dataclass(frozen=True, eq=False)
class GroupLayout:
    classes: tuple[SizeClass, ...]
    row_count: int

    @classmethod
    def from_codes(cls, codes: np.ndarray, column_count: int) -> "GroupLayout":
        """Rows with the code -1 are in no class."""
        # Transposing a sparse matrix is a counting sort.
        n, index_dtype = len(codes), np.int32 if len(codes) < 2**31 else np.int64
        entries = (
            np.ones(n, bool),
            np.add(codes, 1, dtype=index_dtype),
            np.arange(n + 1, dtype=index_dtype),
        )
        by_group = csr_array(entries).tocsc()
        order, starts = by_group.indices, by_group.indptr[1:]
        sizes = np.diff(starts)
        lengths = _choose_padded_lengths(
            np.sort(sizes[sizes > 0]), _MIN_CELLS_SAVED_PER_CLASS // column_count
        )
        order = np.pad(order, (0, lengths[-1]))
        classes, previous_length = [], 0
        for longest in lengths:
            groups = np.flatnonzero((sizes > previous_length) & (sizes <= longest))
            is_valid = np.arange(longest) < sizes[groups, None]
            rows = sliding_window_view(order, longest)[starts[groups]]
            rows *= is_valid
            classes.append(SizeClass(groups, rows, is_valid))
            previous_length = longest
        return cls(tuple(classes), len(codes))

    def merge(self, parts: Sequence[Any], axis: int = 0) -> Any:
        """Join the classes' results along the axis of the groups, in the groups' order."""
        order = np.argsort(np.concatenate([part.groups for part in self.classes]))
        xp = get_namespace(parts)

        def join_leaves(*leaves: BatchArray) -> BatchArray:
            # Values per row differ in length between classes.
            longest, is_wide = max(x.shape[-1] for x in leaves), leaves[0].ndim > axis + 1
            padding = [[(0, 0)] * (x.ndim - 1) + [(0, longest - x.shape[-1])] for x in leaves]
            padded = list(map(xp.pad, leaves, padding)) if is_wide else leaves
            return xp.concatenate(padded, axis).take(order, axis)

        return jax.tree.map(join_leaves, *parts)

    def scatter(self, parts: Sequence[Any]) -> Any:
        """Each class's (..., groups, length) arrays as one with a value per row of the frame."""
        source = np.full(self.row_count, -1)
        start = 0
        for part in self.classes:
            source[part.rows[part.is_valid]] = start + np.flatnonzero(part.is_valid)
            start += part.is_valid.size

        def scatter_leaves(*leaves: BatchArray) -> BatchArray:
            xp = get_namespace(leaves)
            joined = xp.concatenate([x.reshape(*x.shape[:-2], -1) for x in leaves], -1)
            return xp.where(source < 0, np.nan, joined[..., source])

        return jax.tree.map(scatter_leaves, *parts)


def _choose_padded_lengths(sizes: np.ndarray, min_saving: int) -> list[int]:
    """The padded length of each class, for sorted group sizes."""
    # Four significant bits, so that similar data share compiled code.
    unit = 1 << np.maximum(np.frexp(sizes)[1] - 4, 0)
    padded = -(-sizes // unit) * unit
    savings = (padded[-1] - padded) * np.searchsorted(padded, padded, side="right")
    if savings.max() <= min_saving:
        return [int(padded[-1])]
    is_short = padded <= padded[savings.argmax()]
    return _choose_padded_lengths(sizes[is_short], min_saving) + _choose_padded_lengths(
        sizes[~is_short], min_saving
    )
