"""Validate hypotheses, and convert statistics to p-values."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxglm.inference.estimates import Estimates
from jaxglm.inference.expressions import parse_contrasts
from jaxglm.inference.reports import JointTest
from jaxglm.numerics.distributions import (
    compute_f_tail,
    compute_log_f_tail,
    compute_log_two_sided_p,
    compute_two_sided_p,
)
from jaxglm.numerics.precision import apply_precision_rule, get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, BatchMatrix
from jaxglm.validation import arrays
from jaxglm.validation.labels import (
    align_axis,
    align_columns,
    build_index,
    convert_mapping,
    get_axis_labels,
    has_labels,
)


class Hypothesis(NamedTuple):
    """matrix @ coef = null, with shapes (k, p) and (..., k)."""

    matrix: BatchMatrix
    null: BatchArray
    # The caller gave one contrast, so results have no axis for it.
    is_single: bool


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices[:-1])
        raise ValueError(f'{name} must be {listed} or "{choices[-1]}", not {value!r}')


def compute_tail_area(level: Any, alternative: str = "two-sided") -> float:
    """The probability beyond each finite end of an interval."""
    check_choice("alternative", alternative, ("two-sided", "greater", "less"))
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}")
    return (1 - float(level)) / (2 if alternative == "two-sided" else 1)


def read_hypothesis(fit: Estimates, a: Any, null: Any) -> Hypothesis:
    """A contrast of the coefficients that the fit shows, or else of all predictors'."""
    if fit.predictor is None:
        return _read_hypothesis(fit, a, null, fit.names, fit.column_count)
    shown = fit.selection.indices
    try:
        matrix, null, is_single = _read_hypothesis(fit, a, null, fit.names, shown.shape[-1])
    except ValueError:
        if not _refers_to_all_predictors(fit, a):
            raise
        return read_hypothesis(fit.joint, a, null)
    # For classes, it applies to the coefficients of each in turn.
    units = np.eye(fit.column_count, dtype=matrix.dtype)[shown]
    matrix = (matrix @ units).reshape(-1, fit.column_count)
    null = get_namespace(null).tile(null, shown.size // shown.shape[-1])
    return Hypothesis(matrix, null, is_single and shown.ndim == 1)


def _refers_to_all_predictors(fit: Estimates, a: Any) -> bool:
    """Whether `a` has an entry for every coefficient, or names another predictor's."""
    rows = a if isinstance(a, list | tuple) and a and np.ndim(a[0]) == 0 else [a]
    if any(isinstance(row, str | Mapping) or has_labels(row) for row in [*rows, a]):
        return True
    return np.shape(a)[-1:] == (fit.column_count,)


def _read_hypothesis(
    fit: Estimates, a: Any, null: Any, names: Sequence[str] | None, p: int
) -> Hypothesis:
    constants: Any = 0
    null, texts = convert_mapping(null), None
    if isinstance(a, list | tuple) and a and all(isinstance(entry, str) for entry in a):
        texts = list(a)
        a, constants = parse_contrasts(a, names)
    elif isinstance(a, str):
        texts = [text.strip() for text in a.split(",")]
        a, constants = parse_contrasts(a, names)
        if len(a) == 1:
            a, constants, texts = a[0], constants[0], None
    a, contrast_labels = _align_contrasts(a, names, p)
    if texts and has_labels(null):
        contrast_labels = build_index(texts)
    a, null = apply_precision_rule(fit.solution, (a, null))
    a = arrays.read_numbers("the contrast", a)
    is_single = a.ndim == 1
    null = fit.axis_labels.align_models("null", null, -1 if is_single else -2)
    null = arrays.read_numbers(
        "null", align_axis("null", null, -1, contrast_labels, "the contrasts")
    )
    if a.ndim not in (1, 2) or a.shape[-1] != p or not a.size:
        raise ValueError(
            f"a contrast must have shape ({p},) or (k, {p}), one entry per column, not {a.shape}"
        )
    if not is_traced(a) and not (np.isfinite(a).all() and np.any(np.asarray(a), -1).all()):
        raise ValueError("each contrast must be finite, with an entry that is not zero")
    arrays.broadcast_batch_shapes({"the result": fit.shape + a.shape[:-1], "null": null.shape})
    xp, dtype = get_namespace(fit.solution, a, null), fit.solution.coef.dtype
    a, null = xp.asarray(a).astype(dtype), xp.asarray(null + constants).astype(dtype)
    if is_single:
        return Hypothesis(a[None], null[..., None], True)
    return Hypothesis(a, xp.broadcast_to(null, (*null.shape[:-1], len(a))), False)


def _align_contrasts(a: Any, names: Sequence[str] | None, p: int) -> tuple[Any, Any]:
    """Labelled contrasts in the order of the columns, and the labels of a frame's contrasts."""
    if isinstance(a, list | tuple) and any(isinstance(x, Mapping) or has_labels(x) for x in a):
        return [_align_contrasts(row, names, p)[0] for row in a], None
    if (labels := get_axis_labels(a := convert_mapping(a), -1)) is None:
        return a, None
    # Columns without names have their positions as labels, or the names that a summary shows.
    prefix = "" if labels.dtype.kind in "iu" else "x"
    names = names or [f"{prefix}{j}" for j in range(p)]
    if (index := get_axis_labels(a, -2)) is not None:
        is_by_row, is_by_column = (set(map(str, x)) <= set(names) for x in (labels, index))
        # A contrast matrix in R's layout has a row per coefficient.
        a = a.T if is_by_column and not is_by_row else a
    return align_columns("the contrast", a, names, fill_absent=True), get_axis_labels(a, -2)


def compute_signed_p_values(
    statistic: BatchArray, df: BatchArray | None, alternative: str
) -> tuple[BatchArray, BatchArray]:
    """The p-value of a t or z statistic, and its logarithm."""
    xp = get_namespace(statistic)
    p = compute_two_sided_p(statistic, df)
    log_p = compute_log_two_sided_p(statistic, df, p)
    if alternative == "two-sided":
        return p, log_p
    is_in_tail = statistic > 0 if alternative == "greater" else statistic < 0
    log_p = xp.where(is_in_tail, log_p - math.log(2), xp.log1p(-p / 2))
    return xp.where(is_in_tail, p / 2, 1 - p / 2), log_p


def build_joint_test(
    statistic: BatchArray, ratio: BatchArray, df: BatchArray, df_resid: BatchArray | None
) -> JointTest:
    """Refer `ratio` to F on `df` and `df_resid`. With no df there is nothing to test."""
    xp = get_namespace(ratio)
    statistic, ratio, df = xp.broadcast_arrays(statistic, ratio, df)
    is_defined, df_numerator = (df > 0) & ~xp.isnan(ratio), xp.maximum(df, 1).astype(ratio.dtype)
    ratio = xp.where(is_defined, ratio, 1)
    p = compute_f_tail(ratio, df_numerator, df_resid)
    log_p = compute_log_f_tail(ratio, df_numerator, df_resid, p)
    p, log_p = xp.where(is_defined, p, np.nan), xp.where(is_defined, log_p, np.nan)
    if df_resid is not None:
        df_resid = xp.array(xp.broadcast_to(df_resid, p.shape))
    return JointTest(xp.array(statistic), xp.array(df), p, log_p, df_resid)
