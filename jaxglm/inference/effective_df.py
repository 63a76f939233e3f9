"""The effective degrees of freedom of a ridge, lasso or elastic-net fit."""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import lax

from jaxglm.inference.diagnostics import compute_row_information
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.linalg import compute_cholesky_inverse_factor
from jaxglm.numerics.types import Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.problem import estimate_dispersion
from jaxglm.objective.quadratic import compute_gram
from jaxglm.objective.shrinkage import Shrinkage
from jaxglm.objective.solution import DIVERGING, FREE, Solution, Status

# An optax solver is for designs too wide for a Gram matrix, so none is formed beyond this width.
_MAX_OPTIMISER_COLUMNS = 2048


class EffectiveDf(NamedTuple):
    df_model: Scalar
    # Pearson's statistic over n_obs - df_model, or the family's fixed value.
    dispersion: Scalar


def compute_effective_df(model: Model, solution: Solution) -> EffectiveDf:
    """The trace of (X'WX + L2)^-1 X'WX over the columns whose coefficient the lasso leaves free."""
    fitted = Fitted(model, solution)
    problem, point = fitted.problem, (fitted.eta, fitted.auxiliary_eta)
    if not solution.covariance_factor.size and len(solution.coef) > _MAX_OPTIMISER_COLUMNS:
        df_model = jnp.full((), jnp.nan, problem.dtype)
    else:
        df_model = _compute_hat_trace(fitted)
    df_model = jnp.where(solution.status == Status.INVALID_INPUT, jnp.nan, df_model)
    pearson = problem.differentiate(*point).pearson
    dispersion = estimate_dispersion(problem.model.family, pearson, solution.n_obs - df_model)
    return EffectiveDf(df_model, dispersion)


def _compute_hat_trace(fitted: Fitted) -> Scalar:
    solution, problem = fitted.solution, fitted.problem
    p, X, rows = len(solution.coef), problem.design, compute_row_information(fitted)
    is_free = solution.parameter_status[:p] == FREE
    l2 = cast(Shrinkage, fitted.all_rows.shrinkage).l2

    # The trace is the same in any basis, and in the solver's the matrix is near the identity.
    diagonal = X.compute_column_squares(rows.weight, jnp.zeros(p, problem.dtype)) + l2
    basis = jnp.diag(lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)))
    if solution.covariance_factor.size:
        solver_basis = solution.covariance_factor[:p, :p]
        basis = jnp.where(jnp.isfinite(solver_basis).all(), solver_basis, basis)
    basis = lax.stop_gradient(jnp.where(is_free, basis, 0))
    gram = compute_gram(X @ basis, rows)
    # With the damping, a direction that neither the data nor the penalty constrain counts zero.
    damping = problem.eps**0.75 * jnp.eye(p, dtype=problem.dtype)
    factor = compute_cholesky_inverse_factor(gram + (basis.T * l2) @ basis + damping)
    trace = (gram @ factor * factor).sum()
    # Without a quadratic penalty it is the rank of the free columns.
    trace = jnp.where((is_free & (l2 > 0)).any(), trace, jnp.round(trace))
    return trace + (solution.parameter_status[:p] == DIVERGING).sum().astype(problem.dtype)
