"""Labels that put rows into clusters or folds, as integer codes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchRows, RowMask
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.validation.labels import Labels
from jaxglm.validation.locking import PANDAS_LOCK

# The code of a row whose label is missing.
MISSING = -1


def read_codes(name: str, value: Any, labels: Labels, row_count: int) -> BatchRows:
    """A column name, Series, frame or array as codes, (..., n), in the labels' sorted order."""
    return read_levels(name, value, labels, row_count)[0]


def read_levels(name: str, value: Any, labels: Labels, row_count: int) -> tuple[BatchRows, Any]:
    """The result of `read_codes`, and the label of each code unless `value` is traced."""
    value = labels.get_column(name, value) if isinstance(value, str) else value
    value = labels.align_models(name, value, -2)
    if is_traced(value):
        codes, levels = _encode_traced_labels(value), None
    else:
        codes, levels = factorize_labels(name, value)
    is_transposed = codes.ndim == 2 and len(codes) == row_count != codes.shape[1]
    if not is_transposed:
        positions = labels.find_rows(name, value if hasattr(value, "shape") else codes, True)
        if positions is not None:
            codes = get_namespace(codes).where(positions < 0, MISSING, codes[..., positions])
    if codes.shape[-1:] != (row_count,):
        raise ValueError(
            f"{name} must have a label per row, for {row_count} rows, not the shape {codes.shape}"
        )
    return codes, levels


def _encode_traced_labels(value: Any) -> BatchRows:
    labels = jnp.asarray(value)
    flat = labels.ravel()
    return jnp.where(jnp.isnan(labels), MISSING, jnp.searchsorted(jnp.sort(flat), labels))


def factorize_labels(name: str, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each label's index among the sorted distinct labels, or MISSING; and those labels."""
    if hasattr(value, "drop_nulls") and np.ndim(value) == 1:
        # With its nulls, a polars integer column would become floats and lose precision.
        codes = np.full(len(value), MISSING)
        is_present = ~np.asarray(value.is_null())
        codes[is_present], distinct = factorize_labels(name, np.asarray(value.drop_nulls()))
        return codes, distinct
    if hasattr(value, "factorize") and value.ndim == 1:
        # Hashing leaves only the distinct labels to sort, and gives a missing one the code -1.
        with PANDAS_LOCK:
            unsorted, distinct = value.factorize()
        ranks, distinct = factorize_labels(name, np.asarray(distinct))
        return np.append(ranks, MISSING)[unsorted], distinct
    values = np.asarray(value)
    is_small = values.dtype.kind == "i" and values.size and values.min() >= 0
    if is_small and values.max() < 4 * values.size and not np.ma.is_masked(value):
        # Counting is many times faster than sorting.
        is_present = np.bincount(values.ravel()) > 0
        return (is_present.cumsum() - 1)[values], np.flatnonzero(is_present)
    if isinstance(value, list | tuple) and values.dtype.kind in "Uf":
        # NumPy would turn a NaN among strings into "nan", and round large integers beside one.
        values = np.array(value, object)
    if values.dtype == object:
        import pandas as pd

        is_missing = pd.isna(values)
    else:
        is_missing = values != values
    is_missing = is_missing | np.ma.getmask(value) if isinstance(value, np.ndarray) else is_missing
    codes = np.full(values.shape, MISSING)
    try:
        distinct, codes[~is_missing] = np.unique(values[~is_missing], return_inverse=True)
    except TypeError as error:
        types = sorted({type(label).__name__ for label in values[~is_missing]})
        raise ValueError(
            f"{name} has labels of mixed types ({', '.join(types)}); convert them to one type"
        ) from error
    if distinct.dtype.kind in "OUT":
        from jaxglm.validation.text import warn_on_spelling_variants

        warn_on_spelling_variants(name, distinct.tolist(), "They are treated as distinct labels")
    return codes, distinct


def get_active_rows(model: Model) -> RowMask:
    return Problem(model).active


def require_labels(
    name: str, codes: BatchRows, compute_active: Callable[[], BatchRows]
) -> np.ndarray:
    """Refuse a missing label on a row that some model uses. Other rows get the code zero."""
    is_missing = codes == MISSING
    if not is_missing.any():
        return np.asarray(codes)
    if len(missing_indices := np.argwhere(is_missing & np.asarray(compute_active()))):
        raise ValueError(
            f"{name} has a missing label in row {missing_indices[0, -1]}, which the model uses; "
            "fill in the missing labels, or leave those rows out of the fit"
        )
    return np.maximum(codes, 0)


def intersect_clusters(variables: Sequence[BatchRows]) -> tuple[list[BatchRows], tuple[int, ...]]:
    """The codes of each subset of the variables, and its sign in the inclusion-exclusion sum."""
    variable_codes = [_renumber_codes(codes) for codes in variables]
    all_codes, signs = [], []
    for size in range(1, len(variable_codes) + 1):
        for first, *others in itertools.combinations(variable_codes, size):
            for other in others:
                first = _renumber_codes(first, other)
            all_codes.append(first)
            signs.append(1 if size % 2 else -1)
    return all_codes, tuple(signs)


def _renumber_codes(*keys: BatchRows) -> BatchRows:
    """The distinct combinations of the keys as 0, 1, ... along the last axis."""
    xp = get_namespace(keys)
    if xp is np and all(key.ndim == 1 for key in keys):
        combined = np.ravel_multi_index(keys, [key.max() + 2 for key in keys], "wrap")
        codes = factorize_labels("clusters", combined)[0]
        return np.where((np.array(keys) == MISSING).any(0), MISSING, codes).astype(np.int32)
    stacked = xp.stack(xp.broadcast_arrays(*keys))
    order = xp.lexsort(stacked, axis=-1)
    ascending = xp.take_along_axis(stacked, order[None], -1)
    is_new = (xp.diff(ascending, axis=-1, prepend=ascending[..., :1]) != 0).any(0)
    codes = xp.take_along_axis(is_new.cumsum(-1), xp.argsort(order, axis=-1), -1)
    return xp.where((stacked == MISSING).any(0), MISSING, codes).astype(np.int32)
