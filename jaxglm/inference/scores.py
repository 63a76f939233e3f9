"""The score and information of one model at any coefficients, and Rao's statistic."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.designs.basis import find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.rows import resize_rows
from jaxglm.numerics.linalg import compute_cholesky_inverse_factor, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnMatrix,
    ColumnVector,
    RowMask,
    RowVector,
    Scalar,
)
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import compute_gram, sum_information
from jaxglm.objective.solution import ALIASED, FREE, Solution, Status


def _prepare_evaluation(
    model: Model, solution: Solution, coef: ColumnVector | None
) -> tuple[Problem, RowVector, Scalar]:
    """The problem, eta, and what to divide by: the dispersion, or NaN for an invalid model."""
    scale = jnp.where(solution.status == Status.INVALID_INPUT, jnp.nan, solution.dispersion)
    if coef is None:
        fitted = Fitted(model, solution)
        return fitted.problem, fitted.eta, scale
    problem = Problem(model)
    # So that `fit.coef` can be passed back as it is.
    coef = jnp.where(jnp.isnan(coef) & (solution.parameter_status[: len(coef)] == ALIASED), 0, coef)
    return problem, problem.design @ coef + problem.offset, scale


def compute_score(model: Model, solution: Solution, coef: ColumnVector | None) -> ColumnVector:
    problem, eta, scale = _prepare_evaluation(model, solution, coef)
    return problem.compute_score(eta, solution.auxiliary_eta)[0] @ problem.design / scale


def compute_information(
    model: Model, solution: Solution, coef: ColumnVector | None, observed: bool
) -> ColumnMatrix:
    problem, eta, scale = _prepare_evaluation(model, solution, coef)
    rows = problem.compute_information(eta, solution.auxiliary_eta, observed)
    return compute_gram(problem.design, rows) / scale


def get_fitted_rows(model: Model, solution: Solution) -> tuple[RowVector, RowMask]:
    fitted = Fitted(model, solution)
    return fitted.eta, fitted.separated


def compute_rao_at_null(
    model: Model,
    rows: tuple[RowVector, RowMask],
    auxiliary_eta: AuxiliaryVector,
    auxiliary_status: jax.Array,
    observed: bool,
) -> Scalar:
    """U' I^-1 U at unit dispersion, at a null model's `get_fitted_rows` and `auxiliary_eta`."""
    separated = resize_rows(rows[1], len(model.y))
    eta = jax.vmap(lambda x: resize_rows(x, len(model.y)))(
        rows[0].reshape(-1, len(rows[1]))
    ).ravel()
    problem = Problem(model, only=~separated)
    curvature = problem.compute_information(eta, auxiliary_eta, observed)
    X, weight = lax.stop_gradient((problem.design, jnp.abs(curvature.weight)))
    basis = find_basis(DenseDesign(X.compute_gram_factor(weight)), X.estimate_precision())
    is_free = jnp.concatenate([basis.is_independent, auxiliary_status == FREE])
    design = problem.design @ basis.transform
    row_score, auxiliary_score = problem.compute_score(eta, auxiliary_eta)
    score = jnp.where(is_free, jnp.concatenate([design.rmatvec(row_score), auxiliary_score]), 0)
    information = mask_with_identity(sum_information(design, curvature), is_free)
    return ((score @ compute_cholesky_inverse_factor(information)) ** 2).sum()
