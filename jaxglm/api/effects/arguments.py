"""The arguments of `marginal_effects` and `marginal_means`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.api.effects.covariates import AbstractCovariates
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import format_values
from jaxglm.validation.text import warn_on_spelling_variants

# Each combination of values is a pass over the rows, or a row of a grid.
MAX_SETTING_COUNT = 100_000


def _list_values(values: Any) -> list[Any]:
    if hasattr(values, "tolist") or hasattr(values, "to_list"):
        values = values.tolist() if hasattr(values, "tolist") else values.to_list()
    return list(values) if isinstance(values, list | tuple | range) else [values]


def read_values(name: str, values: Any) -> list[Any]:
    values = _list_values(values)
    if not values or any(not pd.api.types.is_scalar(x) or pd.isna(x) for x in values):
        raise ValueError(f"{name} must be one value or a list of values, none of them missing")
    if len(set(values)) < len(values):
        raise ValueError(f"{name} has repeated values: {format_values(values)}")
    return values


def read_variables(covariates: AbstractCovariates, names: Any) -> list[str]:
    names = [] if names is None else _list_values(names)
    return list(dict.fromkeys(map(covariates.resolve_variable, names)))


def read_at(covariates: AbstractCovariates, at: Any) -> dict[str, list[Any]]:
    if not isinstance(at, Mapping | None):
        raise TypeError(f'at must be a dict, such as {{"age": 50}}, not {type(at).__name__}')
    items = (at or {}).items()
    return {covariates.resolve_variable(x): read_values(f"at[{x!r}]", y) for x, y in items}


def check_setting_count(values: Mapping[str, list[Any]]) -> None:
    if (count := math.prod(map(len, values.values()))) > MAX_SETTING_COUNT:
        raise ValueError(
            f"the values of {format_values(values)} make {count:,} combinations, and the limit is "
            f"{MAX_SETTING_COUNT:,}; give fewer values in at="
        )


@hold_pandas_lock
def find_two_values(covariates: AbstractCovariates, name: str) -> list[Any] | None:
    """The sorted values of a numerical variable, if it has just two."""
    column = covariates.read_column(name).dropna()
    if column[:64].nunique() > 2 or len(values := column.unique().tolist()) != 2:
        return None
    return sorted(values)


@hold_pandas_lock
def read_groups(covariates: AbstractCovariates, by: Any) -> tuple[np.ndarray | None, Any]:
    """Each row's group, or -1 if it has none, and the groups' sorted keys, as a label part."""
    if by is None or (isinstance(by, list | tuple) and not by):
        return None, [{}]
    names = [by] if isinstance(by, str | numbers.Integral) else by
    if isinstance(names, list | tuple) and len(names) != covariates.row_count:
        keys = pd.DataFrame({str(name): covariates.read_column(name) for name in names})
    else:
        keys = covariates.read_labels("by", by).to_frame(str(getattr(by, "name", None) or "group"))
    groups = keys.groupby(list(keys), observed=True)
    if not len(labels := groups.size().index.to_frame(index=False)):
        raise ValueError("by has no label in any row that is used")
    for name, column in labels.items():
        if column.dtype.kind == "O":
            warn_on_spelling_variants(name, column.unique(), "They were averaged separately")
    return groups.ngroup().fillna(-1).to_numpy(np.int32), labels
