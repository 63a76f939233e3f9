"""Fitting with an optax optimiser, which never forms a Gram matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxglm.numerics.types import ColumnVector, Count, ParameterVector, Scalar
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem, estimate_dispersion
from jaxglm.objective.solution import FREE, Solution, Status
from jaxglm.solvers.driver import run_iterations

_MAX_CG_ITERATIONS = 300


def solve_with_optax(model: Model, settings: Settings) -> Solution:
    import optax

    problem = Problem(model)
    X, p, shrinkage = problem.design, model.X.shape[1], problem.shrinkage
    is_valid = problem.is_valid() & X.is_finite()
    default_eta, auxiliary_start = (
        problem.compute_default_eta(),
        problem.get_initial_auxiliary_eta(),
    )

    # The optimiser sees centred columns, scaled so that the objective's curvature is near one.
    weight = problem.differentiate(default_eta, auxiliary_start).scoring_weight
    is_constant = problem.find_constant_columns()
    is_intercept = is_constant & (jnp.cumsum(is_constant) == 1)
    means = weight @ X / weight.sum()
    centre = means * is_intercept.any() * ~is_intercept
    per_intercept = jnp.where(is_intercept, 1 / means, 0)
    squares = X.compute_column_squares(weight, centre) + (shrinkage.l2 if shrinkage else 0)
    unit = (
        problem.traits.eta_domain.unit or jnp.sqrt(weight @ default_eta**2 / weight.sum()) + 1e-30
    )
    scale = unit * jnp.sqrt(weight.sum() / jnp.where(squares > 0, squares, 1))
    size = weight.sum() * unit**2

    def compute_coef(point: ParameterVector) -> ColumnVector:
        coef = point[:p] * scale
        return coef - per_intercept * (centre @ coef)

    def compute_objective(point: ParameterVector) -> Scalar:
        coef = compute_coef(point)
        eta = X @ coef + problem.offset
        cost = shrinkage.compute_cost(coef) if shrinkage else 0
        loss = cost - problem.compute_loglik(eta, point[p:])
        is_feasible = problem.mask_rows(problem.traits.eta_domain.contains(eta), True).all()
        return jnp.where(is_feasible, loss / size, jnp.inf)

    start = per_intercept * (weight @ (default_eta - problem.offset) / weight.sum())
    if model.start is not None:
        start = jnp.nan_to_num(model.start)
    point = jnp.concatenate([(start + per_intercept * (centre @ start)) / scale, auxiliary_start])
    optimiser = optax.with_extra_args_support(settings.solver)
    tolerance, value_and_grad = (
        settings.get_tolerance(X.dtype),
        jax.value_and_grad(compute_objective),
    )

    def iterate(_: Count, state: tuple[Any, ...]) -> tuple[Any, ...]:
        point, optimiser_state, (value, grad) = state
        update, optimiser_state = optimiser.update(
            grad, optimiser_state, point, value=value, grad=grad, value_fn=compute_objective
        )
        point = optax.apply_updates(point, update)
        return point, optimiser_state, value_and_grad(point)

    (point, _, (_, grad)), n_iter = run_iterations(
        "optax", iterate, lambda state: is_valid & (jnp.abs(state[2][1]).max() > tolerance),
        (point, optimiser.init(point), value_and_grad(point)), settings.max_iter,
    )  # fmt: skip

    # A small gradient proves little: the Newton step must be small too. And a direction that
    # the curvature maps to zero, and so cannot be recovered, shows dependent columns.
    hessian_vjp = jax.vjp(jax.grad(compute_objective), point)[1]

    def apply_hessian(direction: ParameterVector) -> ParameterVector:
        return hessian_vjp(direction)[0]

    trial = jnp.cos(jnp.arange(len(point), dtype=X.dtype) ** 2)
    cg_tolerance = problem.eps**0.6
    newton, recovered = jax.vmap(
        lambda rhs: cg(apply_hessian, rhs, tol=cg_tolerance, maxiter=_MAX_CG_ITERATIONS)[0]
    )(jnp.stack([grad, apply_hessian(trial)]))
    residual = trial - recovered
    is_flat = residual @ apply_hessian(residual) < cg_tolerance * (residual @ residual)
    is_dependent = (jnp.abs(residual).max() > 0.01) & is_flat
    is_converged = jnp.abs(newton).max() <= tolerance**0.5
    statuses = [Status.INVALID_INPUT, Status.NOT_CONVERGED, Status.RANK_DEFICIENT]
    status = jnp.select([~is_valid, ~is_converged, is_dependent], statuses, Status.CONVERGED)

    coef, auxiliary_eta, n_obs = compute_coef(point), point[p:], problem.frequency.sum()
    eta = X @ coef + problem.offset
    pearson = problem.differentiate(eta, auxiliary_eta).pearson
    return Solution(
        coef,
        auxiliary_eta,
        jnp.full(len(point), FREE, jnp.int8),
        jnp.zeros((len(point), 0), X.dtype),
        estimate_dispersion(problem.model.family, pearson, n_obs - p),
        n_obs,
        n_iter,
        status.astype(jnp.int32),
    )
