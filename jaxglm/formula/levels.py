"""The levels of a column, and matching values to levels whatever the dtype of either."""

import datetime
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.validation.naming import format_values
from jaxglm.validation.table import MAX_EXACT_FLOAT

UNSEEN_REMEDY = '. To predict such rows, pass unseen="nan", or unseen="zero" for no effect'


def factorize_column(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Each row's index among the distinct values, or -1, and those values as Python objects."""
    if column.dtype == np.float16:
        return _factorize_narrow_floats(np.asarray(column))
    codes, uniques = pd.factorize(column)
    if isinstance(uniques.dtype, pd.CategoricalDtype):
        uniques = np.asarray(uniques) if uniques.categories.dtype.kind == "f" else uniques
    if getattr(uniques.dtype, "numpy_dtype", uniques.dtype) == np.float32:
        return codes, [float(str(value)) for value in np.asarray(uniques, np.float32)]
    return codes, uniques.tolist()


def _factorize_narrow_floats(values: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """pandas cannot hash float16. A level is the shortest decimal that rounds to the value."""
    uniques, codes = np.unique(values, return_inverse=True)
    return np.where(np.isnan(values), -1, codes), [float(str(value)) for value in uniques]


def sort_levels(column: pd.Series, values: list[Any]) -> list[Any]:
    """The distinct `values` of a column, in the order of its categories or else sorted."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        order = match_levels(values, factorize_column(column.cat.categories)[1])
        return [values[index] for index in np.argsort(order)]
    return sorted(values)


def _make_key(value: Any) -> Hashable:
    """Python equates True, 1 and 1.0. A rounded float must not equal a large integer."""
    if isinstance(value, np.generic):
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else value.item()
    if isinstance(value, float) and abs(value) >= MAX_EXACT_FLOAT:
        return float, value
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        return datetime.datetime(value.year, value.month, value.day)
    return value


def match_levels(values: Sequence[Any], levels: Sequence[Any]) -> np.ndarray:
    """The index of each value among `levels`, or -1."""
    indices = {_make_key(level): index for index, level in enumerate(levels)}
    return np.array([indices.get(_make_key(value), -1) for value in values], np.intp)


def require_levels(
    name: str, values: Sequence[Any], levels: Sequence[Any], source: str, remedy: str = ""
) -> np.ndarray:
    """`match_levels`, refusing values that are not levels."""
    indices = match_levels(values, levels)
    if unseen := [value for value, index in zip(values, indices, strict=True) if index < 0]:
        raise ValueError(
            f"{name} has levels that were not {source}: {format_values(unseen)}. "
            f"Its levels are {format_values(levels)}{remedy}"
        )
    return indices
