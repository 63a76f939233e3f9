"""The left side of a formula: numbers, two levels, or successes and failures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.families import Family
from jaxglm.formula.design import convert_to_numbers
from jaxglm.formula.levels import factorize_column, sort_levels
from jaxglm.formula.rowdata import RowData
from jaxglm.formula.transforms import Categories
from jaxglm.validation.classes import read_classes
from jaxglm.validation.naming import format_values
from jaxglm.validation.table import infer_kind
from jaxglm.validation.text import fold_text, group_spellings, warn_on_spelling_variants


class Response(NamedTuple):
    y: np.ndarray
    trials: np.ndarray | None = None
    note: str | None = None
    classes: tuple[Any, ...] | None = None


def read_response(
    name: str, columns: Sequence[RowData], family: Family, has_groups: bool
) -> Response:
    """`columns` has an entry per term of the left side, or per argument of `cbind`."""
    if family.density.has_classes:
        return _read_class_labels(name, columns, family)
    if len(columns) == 1 and columns[0].data.ndim == 2:
        columns = [RowData(pd.Series(values), columns[0].mask) for values in columns[0].data.T]
    if len(columns) == 1:
        return _read_one_column(name, columns[0], family)
    if len(columns) > 2 or family.support != "binary":
        raise ValueError(
            f"the response has {len(columns)} columns, which only a binomial family takes, as "
            "successes and failures; write a sum as I(a + b), and pass many responses as y="
        )
    successes, failures = (convert_to_numbers(x, "successes and failures") for x in columns)
    is_negative = (successes < 0) | (failures < 0)
    is_invalid = is_negative | np.isinf(successes) | np.isinf(failures)
    if is_invalid.any() and not has_groups:
        row = np.flatnonzero(is_invalid)[0]
        violation = "negative" if is_negative[row] else "infinite"
        raise ValueError(f"successes and failures cannot be {violation}, as in row {row}")
    with np.errstate(invalid="ignore"):
        trials = np.where(is_invalid, 1, successes + failures)
    # A response outside the support invalidates its own group only.
    invalid_y = np.where(is_negative, np.minimum(successes, failures), np.inf)
    y = np.where(is_invalid, invalid_y, successes / np.where(trials == 0, 1, trials))
    return Response(y, trials)


def _read_class_labels(name: str, columns: Sequence[RowData], family: Family) -> Response:
    if len(columns) > 1 or columns[0].data.ndim > 1:
        raise ValueError(
            f"the response of a {family.name} model is one column of class labels; for counts of "
            "each class, give each class a row and pass the counts as frequency="
        )
    column, mask, encoding = columns[0]
    levels = encoding.levels if isinstance(encoding, Categories) else None
    codes, classes = read_classes(column, family.density, f"the response {name}", levels)
    return Response(convert_to_numbers(RowData(codes, mask), name), classes=classes)


def _read_one_column(name: str, values: RowData, family: Family) -> Response:
    column, encoding = values.data, values.encoding
    has_categories = isinstance(column.dtype, pd.CategoricalDtype)
    has_levels = has_categories or infer_kind(column) == "categorical"
    if family.support != "binary" or not (has_levels or isinstance(encoding, Categories)):
        return Response(convert_to_numbers(values, f"the response {name} of a {family.name} model"))

    codes, uniques = factorize_column(column)
    levels = sort_levels(column, uniques)
    if isinstance(encoding, Categories) and encoding.levels is not None:
        levels = [*encoding.levels, *(x for x in levels if x not in encoding.levels)]
    elif all(isinstance(level, str) for level in levels) and levels == sorted(levels):
        # Any other order was chosen by the caller. This one may come from `astype("category")`.
        is_ordered = has_categories and column.cat.ordered
        levels = levels if is_ordered else sorted(levels, key=fold_text)
    spellings = list(group_spellings(levels).values())
    if len(spellings) != 2:
        raise ValueError(
            f"the response {name} must have two levels, apart from letter case and spaces, not "
            f"{format_values(levels)}; to single one out, write I({name} == {levels[-1]!r})"
        )
    warn_on_spelling_variants(f"the response {name}", levels, "They were fitted as one outcome")
    failure, success = spellings
    is_success = np.array([value in success for value in uniques])[codes]
    y = convert_to_numbers(RowData(pd.Series(is_success), values.mask), name)
    return Response(y, note=f"the mean is the chance that {name} is {success[0]}, not {failure[0]}")
