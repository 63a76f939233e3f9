"""Residuals and influence for each row of one model; for one copy of a repeated row."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.basis import find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.stacked import StackedDesign, list_pairs
from jaxglm.families import calculus
from jaxglm.families.density import Values
from jaxglm.families.mean import compute_variance
from jaxglm.inference import likelihood
from jaxglm.inference.combinations import get_directions
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.prediction import MeanFunction, map_mean, predict_etas
from jaxglm.numerics.linalg import compute_cholesky_inverse_factor, mask_with_identity
from jaxglm.numerics.types import Matrix, RowMask, RowVector, Scalar, Vector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import RowInformation
from jaxglm.objective.quadratic import compute_gram
from jaxglm.objective.solution import ALIASED, FREE, Solution, Status

RESIDUALS = ("deviance", "pearson", "response", "working")


def divide_by_frequency(fitted: Fitted, totals: RowVector) -> RowVector:
    frequency = fitted.problem.frequency
    return totals / jnp.where(frequency > 0, frequency, 1)


def compute_row_information(fitted: Fitted) -> RowInformation:
    """Each row's expected information or, where there is none, its observed."""
    problem = fitted.problem
    is_observed = not problem.traits.has_expectation
    rows = problem.compute_information(fitted.eta, fitted.auxiliary_eta, is_observed)
    return rows._replace(weight=jnp.abs(rows.weight))


def compute_fisher_weight(fitted: Fitted) -> RowVector:
    return compute_row_information(fitted).weight


def whiten_design(fitted: Fitted, weight: RowVector) -> AbstractMatrixDesign:
    """Z, with the span of X, such that Z' W Z is the identity."""
    p = len(fitted.solution.coef)
    Z = fitted.all_rows.design @ get_directions(fitted.solution, FREE)[:, :p]
    if fitted.problem.is_concave:
        return Z
    is_free = fitted.solution.parameter_status[:p] == FREE
    return Z @ compute_cholesky_inverse_factor(mask_with_identity(Z.gram(weight), is_free))


def compute_hat_values(fitted: Fitted, Z: AbstractMatrixDesign, weight: RowVector) -> RowVector:
    return jnp.minimum(divide_by_frequency(fitted, weight) * Z.compute_row_squares(), 1)


class Influence(NamedTuple):
    leverage: RowVector
    # Each row's score for the coefficients of mu, squared in their inverse information.
    squared_score: RowVector
    rank: Scalar


def compute_influence(fitted: Fitted) -> Influence:
    """For the coefficients of mu. With a predictor per class, the leverage is their mean."""
    problem, statuses = fitted.problem, fitted.solution.parameter_status
    rows, p = compute_row_information(fitted), len(fitted.solution.coef)
    if len(predictors := problem.density.predictors) < 2:
        leverage = compute_hat_values(fitted, whiten_design(fitted, rows.weight), rows.weight)
        squared_score = _standardise_scores(fitted, rows.weight) ** 2 * leverage
        return Influence(leverage, squared_score, (statuses[:p] != ALIASED).sum())
    mu_count = sum(start == 0 for _, start, _ in predictors)
    is_mu = jnp.arange(p) < mu_count * predictors[0][2]
    is_free = is_mu & (statuses[:p] == FREE)
    Z = cast(StackedDesign, fitted.all_rows.design).orthonormalize() * is_free
    Z = Z @ find_basis(DenseDesign(lax.stop_gradient(cast(Matrix, Z.transform)))).transform
    factor = compute_cholesky_inverse_factor(mask_with_identity(compute_gram(Z, rows), is_free))
    Z, count = Z @ factor, len(predictors)
    blocks = Z.to_dense().reshape(count, len(problem.y), p)
    trace = (rows.weight * Z.compute_row_squares()).reshape(count, -1).sum(0)
    for (j, k), coupling in zip(list_pairs(count), rows.coupling, strict=True):
        trace += 2 * coupling * (blocks[j] * blocks[k]).sum(-1)
    score = problem.compute_score(fitted.eta, fitted.auxiliary_eta)[0]
    squared_score = divide_by_frequency(fitted, Z.sum_predictors(score).compute_row_squares())
    return Influence(
        jnp.minimum(divide_by_frequency(fitted, trace) / mu_count, 1),
        divide_by_frequency(fitted, squared_score),
        (is_mu & (statuses[:p] != ALIASED)).sum(),
    )


def has_unit_leverage(leverage: jax.Array) -> jax.Array:
    """Whether the fit must pass through a row, whose residual is then uninformative."""
    return leverage > 1 - jnp.finfo(leverage.dtype).eps ** 0.5 * 10


def _standardise_scores(fitted: Fitted, weight: RowVector) -> RowVector:
    """Score over the square root of its information: Pearson's residual up to its sign."""
    score = fitted.problem.compute_score(fitted.eta, fitted.auxiliary_eta)[0]
    score, weight = (x[: len(fitted.problem.y)] for x in (score, weight))
    variance = jnp.where(weight > 0, weight * fitted.problem.frequency, 1)
    return jnp.where(weight > 0, score / jnp.sqrt(variance), 0)


def _compute_pearson(fitted: Fitted, response: RowVector, mu_derivative: RowVector) -> RowVector:
    """Without a variance, as for censored data, the standardised score."""
    problem, point = fitted.problem, (fitted.eta, fitted.auxiliary_eta)
    traits = problem.traits

    def compute_signed_scores() -> RowVector:
        return jnp.sign(mu_derivative) * _standardise_scores(fitted, compute_fisher_weight(fitted))

    def compute_row_variance(y: RowVector, eta: RowVector, values: Values) -> RowVector:
        return compute_variance(traits, traits.density.link.inverse(eta), values)

    if traits.is_exponential:
        # As the deviance is, they are at unit dispersion even if the solver was not.
        phi = problem.get_parameter_values(fitted.auxiliary_eta).get("dispersion", 1.0)
        return compute_signed_scores() * phi**0.5
    if not traits.has_expectation:
        return compute_signed_scores()
    result = response * jnp.sqrt(problem.weights / problem.map_rows(compute_row_variance, *point))
    if problem.aux:
        return jnp.where(
            problem.compute_score_variances(*point)[1], result, compute_signed_scores()
        )
    return result


def _differentiate_in_eta(compute_mean: MeanFunction) -> Callable[[Vector], tuple[Scalar, Scalar]]:
    return lambda point: jax.jvp(compute_mean, (point,), (jnp.zeros_like(point).at[0].set(1),))


def _compute_deviance_residuals(fitted: Fitted, sign: RowVector | int) -> RowVector:
    deviances = likelihood.compute_fitted_deviances(fitted)
    return jnp.where(deviances > 0, sign * jnp.sqrt(jnp.where(deviances > 0, deviances, 1)), 0)


def _compute_class_residuals(fitted: Fitted, etas: Matrix, kind: str) -> jax.Array:
    """Apart from the deviance residuals, these are (K, n): from the indicator of each class."""
    problem, model = fitted.problem, fitted.model
    if kind == "working":
        raise ValueError('classes have no working residuals; use "response" or "pearson"')
    if kind == "deviance":
        score = problem.compute_score(fitted.eta, fitted.auxiliary_eta)[0]
        return _compute_deviance_residuals(fitted, jnp.sign(score) if len(etas) == 1 else 1)
    probabilities = map_mean(lambda mean: mean, model, fitted.solution, problem.traits, etas)
    response = (model.y == jnp.arange(len(probabilities))[:, None]) - probabilities
    if kind == "response":
        return response
    is_possible = probabilities > 0
    scale = jnp.sqrt(problem.weights / jnp.where(is_possible, probabilities, 1))
    return problem.mask_rows(response * scale)


def compute_residuals(model: Model, solution: Solution, kind: str) -> RowVector:
    fitted, link = Fitted(model, solution), model.family.link
    problem, point = fitted.problem, (fitted.eta, fitted.auxiliary_eta)
    # Unlike `fitted.eta`, this covers rows of weight zero.
    etas = predict_etas(model, solution)
    if problem.density.class_count:
        result = _compute_class_residuals(fitted, etas, kind)
        return _mask_unknown_rows(fitted, result, solution.status != Status.INVALID_INPUT)
    eta = etas[0]
    mu_derivative = jax.vmap(functools.partial(calculus.compute_derivative, link.inverse))(eta)
    mean, mean_derivative = jax.vmap(link.inverse)(eta), mu_derivative
    if kind != "deviance" and not problem.traits.mean_is_mu:
        mean, mean_derivative = map_mean(
            _differentiate_in_eta, model, solution, problem.traits, etas
        )
    response = jnp.where(fitted.separated, 0, model.y - mean)
    if kind == "response":
        result = response
    elif kind == "working":
        result = (model.y - mean) / mean_derivative
    elif kind == "deviance":
        # The sign is that of the step to the saturated mean, which is not always y.
        sign = jnp.sign(problem.compute_score(*point)[0][: len(eta)] * mu_derivative)
        result = _compute_deviance_residuals(fitted, sign)
    else:
        result = problem.mask_rows(_compute_pearson(fitted, response, mu_derivative))
    return _mask_unknown_rows(fitted, result, solution.status != Status.INVALID_INPUT)


def compute_leverage(model: Model, solution: Solution) -> RowVector:
    fitted = Fitted(model, solution)
    result = compute_influence(fitted).leverage
    return _mask_unknown_rows(fitted, result, solution.status <= Status.SEPARATED)


def compute_cooks_distance(model: Model, solution: Solution) -> RowVector:
    fitted = Fitted(model, solution)
    leverage, squared_score, rank = compute_influence(fitted)
    is_exact = has_unit_leverage(leverage)
    result = squared_score / (
        jnp.where(is_exact, 1, 1 - leverage) ** 2 * solution.dispersion * rank
    )
    return _mask_unknown_rows(fitted, result, (solution.status <= Status.SEPARATED) & ~is_exact)


def _mask_unknown_rows(fitted: Fitted, values: RowVector, is_known: RowMask) -> RowVector:
    """NaN also for a row with a missing input."""
    for rows in fitted.model.get_row_arrays().values():
        is_known &= ~jnp.isnan(rows)
    return jnp.where(is_known & ~fitted.model.design.find_missing_rows(), values, jnp.nan)
