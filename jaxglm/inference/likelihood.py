"""Deviance and log-likelihood of one fitted model, by R's conventions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.families import calculus
from jaxglm.families.density import DISPERSION, Density, Values
from jaxglm.families.saturation import find_best_eta
from jaxglm.families.special import gammaln
from jaxglm.inference.dispersion_ml import maximize_dispersion
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.linalg import fused_matvec
from jaxglm.numerics.types import AuxiliaryVector, ColumnVector, RowVector, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import NO_PENALTY
from jaxglm.objective.problem import Problem, compute_auxiliary_values
from jaxglm.objective.solution import Solution

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)


def _compute_half_deviance(density: Density, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    """The saturated log-likelihood, which is at mu = y, less the one at eta."""
    difference = density.evaluate_at_mu(y, y, values) - density.evaluate_at_eta(y, eta, values)
    # That cancels when mu is near y, which is where the score is easy to integrate instead.
    residual = y - density.link.inverse(eta)
    nodes = jnp.asarray((_NODES + 1) / 2, eta.dtype)
    compute_score = functools.partial(calculus.compute_mean_score, density, y)
    scores = jax.vmap(lambda node: compute_score(y - node * residual, values))(nodes)
    integral = residual * fused_matvec(scores, jnp.asarray(_WEIGHTS / 2, eta.dtype))
    precisions = jnp.unstack(jnp.abs(scores / nodes))
    highest, lowest = (functools.reduce(f, precisions) for f in (jnp.maximum, jnp.minimum))
    is_smooth = (highest < 1.25 * lowest) | (jnp.abs(residual) < 1e-6 * jnp.abs(y))
    return jnp.where(is_smooth & jnp.isfinite(integral), integral, difference)


def _compute_saturated_loglik(
    problem: Problem, eta: RowVector, auxiliary_eta: AuxiliaryVector, **overrides: jax.Array
) -> RowVector:
    """Each row's maximum over mu, with any other predictors as in `eta`."""
    density, domain = problem.density, problem.traits.eta_domain

    def compute_row_maximum(y: Scalar, eta: Scalar, values: Values) -> Scalar:
        if density.class_count:
            return jnp.zeros_like(y)
        if problem.traits.is_exponential:
            return density.evaluate_at_mu(y, y, values)
        best_eta = find_best_eta(density, domain, *lax.stop_gradient((y, eta, values)))
        return density.evaluate_at_eta(y, best_eta, values)

    row_count = len(problem.y)
    start = jnp.concatenate([problem.compute_default_eta()[:row_count], eta[row_count:]])
    return problem.map_rows(compute_row_maximum, start, auxiliary_eta, **overrides)


def compute_row_deviances(
    problem: Problem, eta: RowVector, auxiliary_eta: AuxiliaryVector, dispersion: Scalar
) -> RowVector:
    """Each row's deviance, with its weight but not its frequency."""
    point = eta, auxiliary_eta
    half_deviance = functools.partial(_compute_half_deviance, problem.density)
    if not problem.traits.is_exponential:
        saturated = _compute_saturated_loglik(problem, *point)
        halves = saturated - problem.map_rows(problem.density.evaluate_at_eta, *point)
    elif problem.model.family.has_unit_dispersion:
        # At the data's own scale, so that the terms free of mu do not cause cancellation.
        phi = lax.stop_gradient(dispersion)
        phi = jnp.where((phi > 0) & (phi < jnp.inf), phi / lax.stop_gradient(problem.weights), 1)
        halves = phi * problem.map_rows(half_deviance, *point, dispersion=phi)
    else:
        phi = problem.get_parameter_values(auxiliary_eta).get(DISPERSION, 1)
        halves = phi * problem.map_rows(half_deviance, *point)
    return problem.mask_rows(2 * problem.weights * jnp.maximum(halves, 0))


def compute_fitted_deviances(fitted: Fitted) -> RowVector:
    point = fitted.eta, fitted.auxiliary_eta, fitted.solution.dispersion
    return compute_row_deviances(fitted.problem, *point)


def compute_deviance(model: Model, solution: Solution) -> Scalar:
    fitted = Fitted(model, solution)
    return fitted.problem.frequency @ compute_fitted_deviances(fitted)


def compute_loglik(model: Model, solution: Solution, is_maximised: bool = False) -> Scalar:
    """An estimated dispersion is the mean deviance, as in R, unless it `is_maximised`."""
    fitted = Fitted(model, solution)
    problem, family = fitted.all_rows, fitted.model.family
    if not problem.density.complete:
        return jnp.full((), jnp.nan, problem.dtype)
    effective_weight, overrides, phi = problem.effective_weight, {}, jnp.ones((), problem.dtype)
    if family.has_unit_dispersion:
        phi = family.fixed.get(DISPERSION, compute_deviance(model, solution) / solution.n_obs)
        # With a point mass at zero, deviance / n is far from the maximum.
        if family.estimates_dispersion and (is_maximised or family.support == "nonnegative"):
            phi = maximize_dispersion(fitted, phi)
        effective_weight, overrides = problem.frequency, {DISPERSION: phi / problem.weights}
    rows = problem.map_rows(
        family.density.evaluate_at_eta, fitted.eta, fitted.auxiliary_eta, **overrides
    )
    saturated = _compute_saturated_loglik(problem, fitted.eta, fitted.auxiliary_eta, **overrides)
    rows = jnp.where(fitted.separated, saturated, rows)
    total = effective_weight @ problem.mask_rows(rows)
    if family.support == "binary" and model.weights is not None:
        # A proportion stands for any ordering of its trials.
        trials, successes = problem.weights, problem.weights * problem.y
        orderings = gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)
        total += problem.frequency @ orderings
    return jnp.where(phi == 0, jnp.inf, total)


def compute_dispersion_ml(model: Model, solution: Solution) -> Scalar:
    """From deviance / n, which is already exact for a Gaussian."""
    if not model.family.density.complete:
        return jnp.full((), jnp.nan, model.y.dtype)
    initial = compute_deviance(model, solution) / solution.n_obs
    return maximize_dispersion(Fitted(model, solution), initial)


def fix_auxiliary_parameters(model: Model, auxiliary_eta: AuxiliaryVector) -> Model:
    auxiliary_values = compute_auxiliary_values(model.family, auxiliary_eta)
    return model.replace(family=model.family.replace_fixed(model.family.fixed | auxiliary_values))


def build_null_model(model: Model, coef: ColumnVector, auxiliary_eta: AuxiliaryVector) -> Model:
    """An intercept if the design of mu has a constant column, else only the offset.

    Other parameters keep their estimates, apart from the thresholds of classes.
    """
    problem = Problem(model)
    is_constant, model = (
        problem.find_constant_columns(),
        model.replace(start=None, penalty=NO_PENALTY),
    )
    if problem.density.class_count:
        return model.replace(X=model.design * is_constant)
    if predictors := problem.density.predictors:
        is_mu = jnp.arange(len(coef)) < predictors[0][2]
        offset = problem.offset + problem.design @ jnp.where(is_mu, 0, coef)
        model = model.replace(X=model.design * (is_constant & is_mu), offset=offset)
    else:
        # A row that is missing from the full model stays out.
        X = jnp.where(problem.active, is_constant.any().astype(model.y.dtype), jnp.nan)
        model = model.replace(X=X[:, None])
    return fix_auxiliary_parameters(model, auxiliary_eta)


def compute_null_deviance(
    model: Model, coef: ColumnVector, auxiliary_eta: AuxiliaryVector, null_solution: Solution
) -> Scalar:
    return compute_deviance(build_null_model(model, coef, auxiliary_eta), null_solution)
