"""The functions that a formula may call without importing them.

A transform with a `state` parameter fills that dictionary at the fit, with numbers, lists and
arrays, and reads it for new rows. The splines are in `splines.py`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import transforms as formulaic_transforms
from formulaic.transforms.hashed import md5_to_int

from jaxglm.formula import splines
from jaxglm.formula.levels import factorize_column
from jaxglm.formula.splines import Basis
from jaxglm.validation.table import read_numbers

# The square of a larger value overflows, so it would make a variance infinite.
MAX_LEARNABLE = 1e150


class Categories(NamedTuple):
    """Values that are to be encoded as levels."""

    values: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    spans_intercept: bool = True


def learn_from_finite_rows(transform: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a non-finite row out of the state. Its result is infinite, so its model is invalid."""

    @functools.wraps(transform)
    def apply_transform(x: Any, *args: Any, state: Any = None, **options: Any) -> Any:
        state = {} if state is None else state
        x = read_numbers(x, "its argument") if isinstance(x, pd.Series) else np.asarray(x, float)
        is_finite = (np.abs(x) < MAX_LEARNABLE).reshape(len(x), -1).all(1)
        if is_finite.all():
            return transform(x, *args, state=state, **options)
        if not state and not is_finite.any():
            raise ValueError("its argument has no finite value")
        finite_rows = x[is_finite] if is_finite.any() else np.zeros_like(x[:1])
        result = transform(finite_rows, *args, state=state, **options)
        finite_values = result.values if isinstance(result, Basis) else result
        values = np.full((len(x), *finite_values.shape[1:]), np.inf)
        values[is_finite] = finite_values
        return result._replace(values=values) if isinstance(result, Basis) else values

    apply_transform.takes_state = True  # type: ignore[attr-defined]
    return apply_transform


def scale_values(
    x: np.ndarray, center: Any = True, scale: Any = True, ddof: float = 1, *, state: dict[str, Any]
) -> np.ndarray:
    """R's `scale`. Each of `center` and `scale` is a flag or the value to use."""
    if not state:
        state["center"] = x.mean(0) if center is True else np.asarray(center, float)
        if scale is True:
            scale = np.sqrt(np.square(x - state["center"]).sum(0) / (len(x) - ddof))
            if not np.all(scale > 0):
                raise ValueError("its argument is constant, so it has no scale")
        state["scale"] = np.asarray(1 if scale is False else scale, float)
    centered = x - state["center"]
    return centered if scale is False else centered / state["scale"]


def center_values(x: np.ndarray, *, state: dict[str, Any]) -> np.ndarray:
    return scale_values(x, scale=False, state=state)


def standardize_values(
    x: np.ndarray, center: Any = True, rescale: Any = True, ddof: float = 0, *, state: Any
) -> np.ndarray:
    """patsy's `standardize`."""
    return scale_values(x, center, rescale, ddof, state=state)


def compute_polynomials(
    x: np.ndarray, degree: int = 1, raw: bool = False, *, state: dict[str, Any]
) -> Basis:
    """R's `poly`."""
    if not degree == int(degree) >= 1:
        raise ValueError(f"degree must be a positive integer, not {degree}")
    degree = int(degree)
    if raw:
        state["degree"] = degree
        return Basis(x[:, None] ** np.arange(1, degree + 1), range(degree))
    if not state and (distinct_count := len(pd.unique(x))) <= degree:
        raise ValueError(f"degree must be less than the {distinct_count} distinct values")
    values = formulaic_transforms.poly(x, degree, _state=state).__wrapped__
    for key, coefficients in state.items():
        state[key] = [float(coefficients[index]) for index in range(len(coefficients))]
    return Basis(values, range(1, degree + 1))


def mark_categorical(
    data: Any,
    contrasts: Any = None,
    *,
    levels: Iterable[Any] | None = None,
    spans_intercept: bool = True,
) -> Categories:
    if levels is not None:
        column = pd.Series(levels if hasattr(levels, "dtype") else list(levels))
        levels = factorize_column(column)[1]
    return Categories(data, contrasts, levels, spans_intercept)


def hash_levels(
    data: Any,
    levels: int,
    contrasts: Any = None,
    *,
    hash_func: Callable[[str], int] = md5_to_int,
    spans_intercept: bool = False,
) -> Categories:
    """Formulaic's `hashed`, except that 1 and 1.0 have the same hash."""
    codes, values = factorize_column(pd.Series(data))
    keys = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]
    buckets = np.array([hash_func(str(key)) % levels for key in keys])
    return Categories(buckets[codes], contrasts, list(range(levels)), spans_intercept)


def lag_values(data: Any, k: int = 1, *, offset: int | None = None) -> pd.Series:
    """The value `k` rows earlier. `evaluation.py` applies it to row indices, within groups."""
    shiftable = data if hasattr(data, "shift") else pd.Series(data)
    return shiftable.shift(k if offset is None else offset)


def difference_values(data: Any, k: int = 1) -> pd.Series:
    return data - lag_values(data, k)


def return_unchanged(value: Any) -> Any:
    return value


def compute_exp10(x: Any) -> Any:
    return np.power(10.0, x)


_UFUNC_NAMES = "log log2 log10 log1p exp exp2 expm1 sqrt abs sign floor ceil sin cos tan tanh"
_CONTRAST_NAMES = "contr Treatment Sum Poly Helmert Diff"

TRANSFORMS: dict[str, Any] = {
    "np": np,
    **{name: getattr(np, name) for name in _UFUNC_NAMES.split()},
    **{name: formulaic_transforms.TRANSFORMS[name] for name in _CONTRAST_NAMES.split()},
    "exp10": compute_exp10,
    "I": return_unchanged,
    "C": mark_categorical,
    "hashed": hash_levels,
    "lag": lag_values,
    "diff": difference_values,
    "center": learn_from_finite_rows(center_values),
    "scale": learn_from_finite_rows(scale_values),
    "standardize": learn_from_finite_rows(standardize_values),
    "poly": learn_from_finite_rows(compute_polynomials),
    "bs": learn_from_finite_rows(splines.compute_b_spline),
    "ns": learn_from_finite_rows(splines.compute_natural_spline),
    "cr": learn_from_finite_rows(splines.compute_cubic_spline),
    "cs": learn_from_finite_rows(splines.compute_cubic_spline),
    "cc": learn_from_finite_rows(splines.compute_cyclic_spline),
}


def is_library_version(name: str, value: Any) -> bool:
    """Whether a caller's `value` is a library's version of the built-in transform `name`."""
    library = str(getattr(value, "__module__", "")).partition(".")[0]
    is_imported = any(getattr(module, name, None) is value for module in (math, np))
    is_formulaic = value is formulaic_transforms.TRANSFORMS.get(name)
    return name in TRANSFORMS and (is_imported or is_formulaic or library == "patsy")
