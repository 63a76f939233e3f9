"""Spline bases for formulas. `bs` and `ns` equal those of R's splines package."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms.basis_spline import SplineExtrapolation
from formulaic.transforms.cubic_spline import cubic_spline


class Basis(NamedTuple):
    """Several numerical columns. If they span the intercept, the first is dropped beside one."""

    values: Any
    labels: Sequence[Any]
    spans_intercept: bool = False


def _choose_knots(
    x: np.ndarray,
    df: int | None,
    knots: Iterable[float] | None,
    min_df: int,
    lower_bound: float | None,
    upper_bound: float | None,
) -> list[float]:
    """The lower bound, the interior knots and the upper bound. `min_df` needs no interior knot."""
    lower = float(x.min() if lower_bound is None else lower_bound)
    upper = float(x.max() if upper_bound is None else upper_bound)
    if not lower < upper:
        raise ValueError(f"the lower bound {lower:g} must be below the upper bound {upper:g}")
    if knots is not None:
        if df is not None:
            raise ValueError("pass df or knots, not both")
        interior = np.sort(np.ravel(np.asarray(knots, float)))
        if not ((lower <= interior) & (interior <= upper)).all():
            raise ValueError(f"knots must be between the bounds {lower:g} and {upper:g}")
        return [lower, *interior.tolist(), upper]
    df = min_df if df is None else df
    if not df == int(df) >= min_df:
        raise ValueError(f"df must be an integer of at least {min_df}, not {df}")
    if not len(inside := x[(lower <= x) & (x <= upper)]):
        raise ValueError(f"no value is between the bounds {lower:g} and {upper:g}")
    interior = np.quantile(inside, np.linspace(0, 1, int(df) - min_df + 2)[1:-1])
    # Ties can put a quantile on a bound, where its column would be zero. It moves inwards.
    interior[interior == lower] += (interior[interior > lower].min(initial=upper) - lower) / 8
    interior[interior == upper] -= (upper - interior[interior < upper].max(initial=lower)) / 8
    return [lower, *interior.tolist(), upper]


def _make_b_splines(knots: list[float], degree: int) -> Any:
    """A function of x that gives every B-spline, extending the outer polynomials."""
    from scipy.interpolate import BSpline

    padded_knots = np.pad(knots, degree, mode="edge")
    return BSpline(padded_knots, np.eye(len(knots) + degree - 1), degree)


def compute_b_spline(
    x: np.ndarray,
    df: int | None = None,
    knots: Iterable[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
    *,
    state: dict[str, Any],
) -> Basis:
    if not state:
        min_df = degree + include_intercept
        state["knots"] = _choose_knots(x, df, knots, min_df, lower_bound, upper_bound)
    lower, *_, upper = state["knots"]
    mode, is_outside = SplineExtrapolation(extrapolation).value, (x < lower) | (x > upper)
    if mode == "raise" and is_outside.any():
        raise ValueError(f"{x[is_outside][0]:g} is outside the bounds {lower:g} and {upper:g}")
    b_splines = _make_b_splines(state["knots"], degree)
    values = b_splines(x if mode == "extend" else np.clip(x, lower, upper))
    if mode in ("na", "zero"):
        values[is_outside] = np.nan if mode == "na" else 0
    first = 0 if include_intercept else 1
    return Basis(values[:, first:], range(first, values.shape[1]), include_intercept)


def compute_natural_spline(
    x: np.ndarray,
    df: int | None = None,
    knots: Iterable[float] | None = None,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    *,
    state: dict[str, Any],
) -> Basis:
    """Cubic B-splines with zero second derivative at the bounds, and linear beyond them."""
    if not state:
        min_df = 1 + include_intercept
        state["knots"] = _choose_knots(x, df, knots, min_df, lower_bound, upper_bound)
    bounds = state["knots"][0], state["knots"][-1]
    b_splines, clipped = _make_b_splines(state["knots"], 3), np.clip(x, *bounds)
    values, is_outside = b_splines(clipped), x != clipped
    values[is_outside] += (x - clipped)[is_outside, None] * b_splines(clipped[is_outside], nu=1)
    first = 0 if include_intercept else 1
    # Adding zero turns -0.0, which would flip a Householder reflection, into 0.0.
    constraints = b_splines(bounds, nu=2)[:, first:] + 0.0
    null_space = np.linalg.qr(constraints.T, mode="complete").Q[:, 2:]
    labels = range(1, null_space.shape[1] + 1)
    return Basis(values[:, first:] @ null_space, labels, include_intercept)


def compute_cubic_spline(x: np.ndarray, *args: Any, state: dict[str, Any], **options: Any) -> Basis:
    """Formulaic's basis, whose columns sum to one unless they are constrained."""
    columns = cubic_spline(x, *args, **options, _state=state)
    values = np.column_stack(list(columns.values()))
    return Basis(values, list(columns), spans_intercept=state["constraints"] is None)


def compute_cyclic_spline(x: np.ndarray, *args: Any, **options: Any) -> Basis:
    return compute_cubic_spline(x, *args, **options, cyclic=True)
