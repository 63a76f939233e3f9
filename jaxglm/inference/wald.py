"""Intervals and tests from the estimates and their covariance alone."""

import numpy as np

from jaxglm.inference.combinations import Combinations, combine_coefficients, compute_row_norms
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import Hypothesis, build_joint_test
from jaxglm.inference.reports import JointTest
from jaxglm.numerics.distributions import compute_upper_quantile
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, BatchMatrix


def compute_combinations(fit: Estimates, matrix: BatchMatrix) -> Combinations:
    return combine_coefficients(matrix, fit.solution, fit.covariance_factor, fit.has_standard_error)


def compute_confidence_limits(
    fit: Estimates, estimate: BatchArray, se: BatchArray, tail: float
) -> tuple[BatchArray, BatchArray]:
    margin = compute_upper_quantile(tail, fit.t_df) * se
    return estimate - margin, estimate + margin


def compute_joint_test(fit: Estimates, hypothesis: Hypothesis) -> JointTest:
    matrix, null = _remove_dependent_rows(hypothesis)
    combinations, k = compute_combinations(fit, matrix), len(matrix)
    xp = get_namespace(combinations)
    if not combinations.factor.shape[-1]:
        chi_squared = xp.full_like(combinations.estimate - null, np.nan)[..., 0]
    else:
        chi_squared = _compute_squared_distance(combinations, null)
    df_resid = fit.wald_df
    statistic = chi_squared if df_resid is None else chi_squared / k
    return build_joint_test(statistic, chi_squared / k, xp.asarray(k), df_resid)


def _compute_squared_distance(combinations: Combinations, null: BatchArray) -> BatchArray:
    """By QR of the factor, since forming the covariance would halve the precision."""
    xp, (k, width) = get_namespace(combinations), combinations.factor.shape[-2:]
    is_usable = (xp.isfinite(combinations.se) & (combinations.se > 0)).all(-1)[..., None]
    se = xp.where(is_usable, combinations.se, 1)
    identity = xp.eye(k, width, dtype=se.dtype)
    factor = xp.where(is_usable[..., None], combinations.factor / se[..., None], identity)
    lower = xp.linalg.qr(factor.mT, mode="r").mT
    # A covariance from too few clusters is singular.
    pivots = abs(xp.diagonal(lower, 0, -2, -1))
    is_usable &= pivots.min(-1, keepdims=True) > 500 * xp.finfo(se.dtype).eps
    lower = xp.where(is_usable[..., None], lower, xp.eye(k, dtype=se.dtype))
    z = xp.where(is_usable, combinations.estimate - null, 0) / se
    distance = compute_row_norms(xp.linalg.solve(lower, z[..., None])[..., 0])
    return xp.where(is_usable[..., 0], distance**2, np.nan)


def _remove_dependent_rows(hypothesis: Hypothesis) -> tuple[BatchMatrix, BatchArray]:
    """The hypothesis without rows that follow from others, as among all pairwise differences."""
    import scipy.linalg

    matrix, null, _ = hypothesis
    if is_traced(matrix):
        return matrix, null
    rows = np.asarray(matrix, float)
    rows = rows / np.where(rows.any(0), abs(rows).max(0), 1)
    lengths = np.linalg.norm(rows, axis=1)
    R, order = scipy.linalg.qr(rows.T / lengths, mode="r", pivoting=True)
    eps = np.finfo(matrix.dtype).eps
    independent = np.sort(order[: np.count_nonzero(abs(np.diag(R)) > 500 * eps)])
    if len(independent) < len(rows) and not is_traced(null):
        implied = (
            np.asarray(null)[..., independent] @ np.linalg.lstsq(rows[independent].T, rows.T)[0]
        )
        if not np.allclose(implied, null, rtol=0, atol=eps**0.5 * np.abs(null).max()):
            raise ValueError(
                "the hypothesis contradicts itself: some of its rows are combinations of others, "
                "and their null values do not agree"
            )
    return matrix[independent], null[..., independent]
