"""The type of each column at the fit, to which the same column of new data is converted."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.formula.levels import UNSEEN_REMEDY, factorize_column, match_levels, require_levels
from jaxglm.formula.rowdata import RowData, find_null_rows, select_rows
from jaxglm.validation.naming import format_values
from jaxglm.validation.table import decode_categories, infer_kind, normalize_dtype


class ColumnType(NamedTuple):
    # As from `infer_kind`.
    kind: str
    # Those of a categorical dtype, on which codes and comparisons depend.
    categories: list[Any] | None = None
    is_ordered: bool = False


def infer_column_type(column: Any, mask: np.ndarray) -> ColumnType:
    """`mask` selects the rows that are fitted and have a value in this column."""
    if column.ndim > 1:
        return ColumnType("numerical")
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = factorize_column(column.cat.categories)[1]
        return ColumnType(infer_kind(column), categories, bool(column.cat.ordered))
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.StringDtype):
        column = normalize_dtype(select_rows(column, mask))
    return ColumnType(infer_kind(column))


def convert_column(
    name: str, column: pd.Series, expected: ColumnType, unseen: str = "raise"
) -> pd.Series:
    """The column with the type that it had at the fit, if that preserves its values."""
    has_categories = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind in "iuf" and expected == ColumnType("numerical"):
        return column
    if not (is_present := ~find_null_rows(column)).any():
        return column
    values = column if is_present.all() else select_rows(column, is_present)
    if has_categories and expected.categories is None:
        values = decode_categories(values)
    is_object, values = values.dtype == object, normalize_dtype(values)
    kind = infer_kind(values)
    if expected.categories is not None:
        values = _convert_to_categories(name, values, expected, unseen)
    elif (expected.kind, kind) == ("boolean", "numerical") and values.isin((0, 1)).all():
        values = values != 0
    elif (expected.kind, kind) == ("numerical", "boolean"):
        values = values.astype(np.int64)
    elif expected.kind == "categorical" and kind == "numerical" and is_object:
        # Part of a column that mixes text and numbers.
        values = select_rows(column, is_present).astype(str)
    elif kind != expected.kind:
        raise ValueError(
            f"{name} was {expected.kind} in the fit, but is {kind} here: "
            f"{format_values(values.drop_duplicates(), 3)}"
        )
    return RowData(values, is_present).expand(np.ones(len(column), bool))


def _convert_to_categories(
    name: str, values: pd.Series, expected: ColumnType, unseen: str
) -> pd.Series:
    codes, uniques = factorize_column(values)
    categories = list(expected.categories or ())
    indices, is_ordered = match_levels(uniques, categories), expected.is_ordered
    if (indices < 0).any() and infer_kind(values) == expected.kind:
        if is_ordered and unseen == "nan":
            return pd.Series(pd.Categorical.from_codes(indices[codes], categories, ordered=True))
        if not is_ordered or unseen == "zero":
            # `g == "a"` is defined for a new category and `g < "a"` is not. A factor checks it.
            categories += [x for x, index in zip(uniques, indices, strict=True) if index < 0]
            is_ordered = False
    indices = require_levels(name, uniques, categories, "seen in the fit", UNSEEN_REMEDY)
    return pd.Series(pd.Categorical.from_codes(indices[codes], categories, is_ordered))
