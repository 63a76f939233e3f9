"""Linear combinations of the coefficients, for one model or with batch axes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.basis import is_outside_row_space
from jaxglm.numerics.control import compute_if
from jaxglm.numerics.precision import get_namespace
from jaxglm.numerics.types import (
    BatchArray,
    BatchColumns,
    BatchMatrix,
    ColumnMask,
    Matrix,
    RowVector,
)
from jaxglm.objective.solution import ALIASED, DIVERGING, Solution, Status

# A matrix of contrasts, or one model's design.
type Rows = BatchMatrix | AbstractMatrixDesign


class Combinations(NamedTuple):
    estimate: BatchArray
    se: BatchArray
    estimable: BatchArray
    # (..., k, p + auxiliary parameters): times its transpose, the covariance of the estimates.
    factor: BatchMatrix


def compute_row_norms(rows: BatchArray) -> BatchArray:
    """Norms along the last axis, with a derivative of zero, not NaN, at zero."""
    return compute_safe_sqrt(get_namespace(rows).einsum("...j,...j->...", rows, rows))


def compute_safe_sqrt(squares: BatchArray) -> BatchArray:
    xp = get_namespace(squares)
    return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))


def standardise_difference(difference: BatchArray, se: BatchArray) -> BatchArray:
    xp = get_namespace(difference, se)
    is_finite = xp.isfinite(se)
    return xp.where(
        is_finite, xp.where(is_finite, difference, 0) / xp.where(is_finite, se, 1), np.nan
    )


def get_directions(solution: Solution, parameter_status: int) -> BatchMatrix:
    """The coefficients' rows of the covariance factor, zero in columns of any other status."""
    factor = solution.covariance_factor[..., : solution.coef.shape[-1], :]
    is_selected = solution.parameter_status[..., None, : factor.shape[-1]] == parameter_status
    return get_namespace(factor).where(is_selected, factor, 0)


def is_undetermined(rows: Rows, solution: Solution, parameter_status: int) -> BatchArray:
    """Whether each of `rows` has a component along a direction that is ALIASED, or DIVERGING."""
    if get_namespace(rows, solution) is not np:
        directions = get_directions(solution, parameter_status)
        default = jnp.zeros((*directions.shape[:-2], rows.shape[-2]), bool)
        is_needed = (solution.parameter_status == parameter_status).any()
        operands = jax.lax.stop_gradient((rows, directions))
        return compute_if(is_needed, is_outside_row_space, default, *operands)
    result = np.zeros((*solution.status.shape, rows.shape[-2]), bool)
    if (is_affected := (solution.parameter_status == parameter_status).any(-1)).any():
        selected = jax.tree.map(lambda leaf: leaf[is_affected], solution)
        result[is_affected] = is_outside_row_space(rows, get_directions(selected, parameter_status))
    return result


def combine_coefficients(
    rows: BatchMatrix, solution: Solution, factor: BatchMatrix, has_se: BatchColumns
) -> Combinations:
    """`rows @ coef`, given the covariance factor and which coefficients have a standard error."""
    xp, status = get_namespace(rows, solution), solution.status[..., None]
    estimable = ~is_undetermined(rows, solution, ALIASED) & (status != Status.INVALID_INPUT)
    estimate = xp.where(status == Status.INVALID_INPUT, 0, solution.coef) @ rows.T
    factor = rows @ factor[..., : rows.shape[-1], :]
    lacks_se = (~has_se).astype(rows.dtype) @ xp.abs(rows).T > 0
    se = _mask_standard_errors(compute_row_norms(factor), rows, solution, has_se, lacks_se)
    estimate, se = xp.where(estimable, estimate, np.nan), xp.where(estimable, se, np.nan)
    return Combinations(estimate, se, estimable, factor)


def compute_row_standard_errors(
    X: AbstractMatrixDesign, solution: Solution, factor: Matrix, has_se: ColumnMask
) -> RowVector:
    """The standard errors of `combine_coefficients`, for the estimable rows of a design."""
    se = compute_safe_sqrt((X @ factor[: X.shape[-1]]).compute_row_squares())
    lacks_se = X.abs_matvec((~has_se).astype(X.dtype)) > 0
    return jnp.asarray(_mask_standard_errors(se, X, solution, has_se, lacks_se))


def _mask_standard_errors(
    se: BatchArray, rows: Rows, solution: Solution, has_se: BatchColumns, lacks_se: BatchArray
) -> BatchArray:
    xp, is_separated = get_namespace(se), solution.status[..., None] <= Status.SEPARATED
    se = xp.where(lacks_se | ~has_se.any(-1, keepdims=True), np.nan, se)
    return xp.where(is_undetermined(rows, solution, DIVERGING) & is_separated, np.inf, se)
