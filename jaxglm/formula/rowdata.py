"""Values for a subset of a table's rows: the operands and results of a formula's expressions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.formula.splines import Basis
from jaxglm.formula.transforms import Categories
from jaxglm.validation.table import MAX_EXACT_FLOAT, normalize_dtype


def select_rows(data: Any, selection: np.ndarray) -> Any:
    """Rows of a Series or a matrix, by a mask or by indices. A Series is indexed by position."""
    if isinstance(data, pd.Series):
        return pd.Series(data.array[selection], name=data.name, dtype=data.dtype, copy=False)
    return data[selection]


def find_null_rows(data: Any) -> np.ndarray:
    if isinstance(data.dtype, np.dtype) and data.dtype.kind in "biu":
        return np.zeros(len(data), bool)
    is_null = np.asarray(pd.isna(data.array if isinstance(data, pd.Series) else data))
    if data.dtype.kind == "f" and not isinstance(data.dtype, np.dtype):
        # A nullable float column can hold NaN beside its own missing value.
        is_null = np.isnan(data.to_numpy(float, na_value=np.nan))
    return is_null if is_null.ndim == 1 else is_null.any(1)


class RowData(NamedTuple):
    """`data` has an entry for each row where `mask` is true, and no missing values."""

    # A Series that is indexed by position, or a matrix.
    data: Any
    mask: np.ndarray
    # How a transform asks to be encoded. Its `values` are not used.
    encoding: Basis | Categories | None = None

    @classmethod
    def drop_nulls(cls, data: Any, mask: np.ndarray, encoding: Any = None) -> "RowData":
        if (is_null := find_null_rows(data)).any():
            data, mask = select_rows(data, ~is_null), mask.copy()
            mask[mask] = ~is_null
        return cls(normalize_dtype(data) if data.ndim == 1 else data, mask, encoding)

    def restrict(self, mask: np.ndarray) -> "RowData":
        """The rows that are also in `mask`."""
        if mask is self.mask or (selection := mask[self.mask]).all():
            return self
        return RowData(select_rows(self.data, selection), self.mask & mask, self.encoding)

    def expand(self, mask: np.ndarray) -> Any:
        """A value for each row of `mask`, which is missing where this has none."""
        data, is_present = self.restrict(mask).data, self.mask[mask]
        if is_present.all():
            return data
        if data.ndim > 1 or not len(data):
            values = np.full((len(is_present), *data.shape[1:]), np.nan)
            values[is_present] = data
            return values if data.ndim > 1 else pd.Series(values)
        is_large = data.dtype.kind in "iu" and data.abs().max() >= MAX_EXACT_FLOAT
        if is_large or data.dtype.kind == "b":
            data = data.convert_dtypes()
        indices = np.where(is_present, np.cumsum(is_present) - 1, -1)
        return pd.Series(data.array.take(indices, allow_fill=True), name=data.name)


def convert_result(result: Any, row_count: int) -> tuple[Any, Any] | None:
    """A function's result as a Series or a matrix, and its encoding; None if it is not per row."""
    encoding = None
    if isinstance(result, Basis | Categories):
        result, encoding = result.values, result._replace(values=None)
    elif metadata := getattr(result, "__formulaic_metadata__", None):
        result = result.__wrapped__
        if metadata.kind.value == "categorical":
            encoding = Categories(None, spans_intercept=metadata.spans_intercept)
        elif metadata.column_names:
            encoding = Basis(None, metadata.column_names)
    if isinstance(result, Mapping) and result and all(np.ndim(x) == 1 for x in result.values()):
        result = pd.DataFrame(dict(result))
    is_array = hasattr(result, "__array__") and np.ndim(result)
    if not (is_array or isinstance(result, list | range)) or len(result) != row_count:
        return None
    if isinstance(result, pd.Series | pd.DataFrame):
        positions = pd.RangeIndex(row_count)
        if not result.index.equals(positions):
            # Sorting and grouping return the rows in another order, under their labels.
            is_permuted = result.index.dtype.kind == "i" and positions.isin(result.index).all()
            result = result.sort_index() if is_permuted else result.reset_index(drop=True)
        if isinstance(result, pd.DataFrame):
            return result.to_numpy(float, na_value=np.nan), Basis(None, list(result.columns))
        return result, encoding
    if not isinstance(result, list | pd.Index | pd.api.extensions.ExtensionArray):
        result = np.asarray(result)
    if np.ndim(result) > 2:
        raise ValueError(f"the result must have one or two axes, not shape {np.shape(result)}")
    return (np.asarray(result, float) if np.ndim(result) == 2 else pd.Series(result)), encoding


def require_rows(result: Any, row_count: int) -> tuple[Any, Any]:
    if (output := convert_result(result, row_count)) is None:
        raise ValueError(f"the result must have a value for each of the {row_count:,} rows")
    return output
