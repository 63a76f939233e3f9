"""The `absorb` argument: labels as codes at the fit, and matched to its levels afterwards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.inference.clusters import MISSING, factorize_labels, read_levels
from jaxglm.validation.labels import Labels
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import format_values


@dataclass(frozen=True, eq=False)
class Factor:
    name: str | int
    # Sorted. A MultiIndex for an interaction.
    levels: pd.Index


def split_factors(absorb: Any) -> dict[Any, Any]:
    """Each factor's labels, by its name or else its position."""
    if hasattr(absorb, "columns"):
        absorb = {name: absorb[name] for name in absorb.columns}
    if not isinstance(absorb, Mapping):
        is_list = isinstance(absorb, list | tuple) and all(
            isinstance(x, list | tuple | range) or np.ndim(x) for x in absorb[:1]
        )
        values = absorb if is_list else [absorb]
        names = [getattr(x, "name", None) for x in values]
        has_names = all(names) and len(set(names)) == len(names)
        absorb = dict(zip(names if has_names else range(len(values)), values, strict=True))
    if not absorb:
        raise ValueError("absorb is empty; pass a label for each row, or leave absorb= out")
    return dict(absorb)


def _read_columns(
    name: Any, value: Any, labels: Labels, row_count: int
) -> list[tuple[Any, pd.Index]]:
    """The codes and levels of a factor's columns: several for an interaction, given as a frame."""
    columns = {x: value[x] for x in value.columns} if hasattr(value, "columns") else {name: value}
    result = []
    for key, column in columns.items():
        description = f"absorb[{key!r}]"
        if isinstance(column, str) or len(shape := getattr(column, "shape", (0,))) != 1:
            given = repr(column) if isinstance(column, str) else f"the shape {shape}"
            raise ValueError(
                f"{description} must have a label per row, for {row_count} rows, not {given}; "
                "pass several factors as a list, such as absorb=[firm, year]"
            )
        codes, levels = read_levels(description, column, labels, row_count)
        result.append((codes, pd.Index(levels, name=key, tupleize_cols=False).infer_objects()))
    return result


@hold_pandas_lock
def encode_factor(
    name: Any, value: Any, labels: Labels, row_count: int
) -> tuple[Factor, np.ndarray]:
    """The factor, and each row's index among its levels, or MISSING."""
    (codes, levels), *others = columns = _read_columns(name, value, labels, row_count)
    if not others:
        return Factor(name, levels), codes
    for other, other_levels in others:
        is_known = (codes != MISSING) & (other != MISSING)
        pairs, codes = (codes * len(other_levels) + other)[is_known], np.full(row_count, MISSING)
        codes[is_known], distinct = factorize_labels(name, pairs)
    rows = np.zeros(len(distinct), int)
    rows[codes[is_known]] = np.flatnonzero(is_known)
    return Factor(name, pd.MultiIndex.from_arrays([x[i[rows]] for i, x in columns])), codes


@hold_pandas_lock
def match_factors(
    factors: Sequence[Factor], absorb: Any, labels: Labels, row_count: int, unseen: str
) -> list[np.ndarray]:
    """Each row's index among each factor's levels. Past them are two more: missing, and unseen."""
    given, names = split_factors(absorb), [factor.name for factor in factors]
    if set(names) <= set(given):
        given = {name: given[name] for name in names}
    is_misnamed = list(given) != names and any(isinstance(x, str) and x in names for x in given)
    if len(given) != len(factors) or is_misnamed:
        raise ValueError(f"absorb must have the fit's factors {names}, not {list(given)}")
    result = []
    for factor, value in zip(factors, given.values(), strict=True):
        new, codes = encode_factor(factor.name, value, labels, row_count)
        indices = factor.levels.get_indexer(new.levels)
        if unseen == "raise" and (indices < 0).any():
            raise ValueError(
                f"the absorbed factor {factor.name!r} has levels that were not seen in the fit: "
                f"{format_values(new.levels[indices < 0])}. Its levels are "
                f'{format_values(factor.levels)}; pass unseen="nan" to predict the other rows'
            )
        size = len(factor.levels)
        result.append(np.append(np.where(indices < 0, size + 1, indices), size)[codes])
    return result
