"""Intervals for predictions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.engine.batch import Batch
from jaxglm.execution.task import Task
from jaxglm.families.calculus import compute_derivative
from jaxglm.families.link_range import find_eta_domain
from jaxglm.families.probing.traits import Traits
from jaxglm.families.support import SUPPORTS
from jaxglm.inference import wald
from jaxglm.inference.combinations import compute_row_standard_errors, compute_safe_sqrt
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.prediction import MeanFunction, map_mean, predict_etas
from jaxglm.inference.reports import Interval
from jaxglm.links import Link, identity
from jaxglm.numerics.distributions import compute_upper_quantile
from jaxglm.numerics.types import (
    BatchArray,
    ColumnMask,
    Matrix,
    RowVector,
    Scalar,
    Vector,
)
from jaxglm.objective.model import Model
from jaxglm.objective.solution import Solution
from jaxglm.validation import arrays


def compute_mean_intervals(
    fit: Estimates, batch: Batch, solution: Solution, target: Task, tail: float
) -> Interval:
    """Confidence intervals for the rows of `batch`, where `target` is one of the tasks below."""
    xp = fit.xp
    quantile = compute_upper_quantile(tail, fit.wald_df)
    quantile = xp.broadcast_to(xp.asarray(quantile, solution.coef.dtype), fit.shape)
    new_axes = (None,) * (solution.status.ndim - len(fit.shape))
    extras = [
        xp.asarray(x)[(*new_axes, ...)]
        for x in (fit.covariance_factor, fit.has_standard_error, quantile)
    ]
    return batch.map_rows(target, solution, *extras)


def compute_observation_intervals(
    fit: Estimates, means: Interval, noise_variance: BatchArray, X: Any, weights: Any, tail: float
) -> Interval:
    """Prediction intervals for a new y in each row of X, or in each fitted row without X."""
    if weights is not None:
        weights = arrays.read_numbers("weights", fit.align_rows("weights", weights, X))
        arrays.broadcast_batch_shapes({"the predictions": means.se.shape, "weights": weights.shape})
    else:
        weights = fit.batch.map_rows(_get_prior_weights) if X is None else 1
    se = (means.se**2 + noise_variance[..., None] / weights) ** 0.5
    lower, upper = wald.compute_confidence_limits(fit, means.estimate, se, tail)
    return Interval(means.estimate, se, lower, upper)


def _get_prior_weights(model: Model) -> RowVector:
    return jnp.ones_like(model.y) if model.weights is None else model.weights


def compute_noise_variance(fit: Estimates, scale: str) -> BatchArray:
    """The variance of a new y. The Gaussian is the exponential family with a constant variance."""
    family = fit.family.replace_fixed({})
    needs_aux = bool(fit.settings.aux_names)
    if (
        needs_aux
        or fit.layout
        or family.support != "real"
        or not family.get_traits().is_exponential
        or not np.isclose(*family.variance(np.array([0.7, 3.1])))
    ):
        raise ValueError(
            f'kind="observation" is for Gaussian responses with one variance, not this '
            f"{family.name} model; "
            'use kind="mean"'
        )
    if scale == "link" and family.link != identity:
        raise ValueError('a new observation has no link scale; use scale="response"')
    unit = {"dispersion": 1.0} if "dispersion" in family.params else {}
    return fit.xp.asarray(family.variance(1.0, **fit.params, **unit) * fit.variance_factor)


def _compute_eta_errors(
    model: Model, solution: Solution, factor: Matrix, has_se: ColumnMask
) -> tuple[Matrix, Matrix, AbstractMatrixDesign]:
    """Each predictor's eta and its standard error, and the design without incomplete rows."""
    etas = predict_etas(model, solution)
    X = model.design.mask_rows(model.design.find_nonfinite_rows() == 0)
    se = compute_row_standard_errors(X, solution, factor, has_se).reshape(etas.shape)
    return etas, jnp.where(jnp.isnan(etas), jnp.nan, se), X


def compute_link_interval(
    model: Model,
    solution: Solution,
    factor: Matrix,
    has_se: ColumnMask,
    quantile: Scalar,
    link: Link | None,
    index: int | None,
) -> Interval:
    """The interval of `predict_rows`."""
    eta, se, _ = _compute_eta_errors(model, solution, factor, has_se)
    eta, se = (eta, se) if index is None else (eta[index], se[index])
    if link is None:
        return Interval(eta, se, eta - quantile * se, eta + quantile * se)
    support = SUPPORTS["real"] if index else model.family.density.support
    domain, inverse = find_eta_domain(link, support.low, support.high), jax.vmap(link.inverse)
    mean = inverse(eta)
    derivative = jax.vmap(functools.partial(compute_derivative, link.inverse))(eta)
    margin = jnp.where(derivative < 0, -quantile, quantile) * se
    max_float = float(jnp.finfo(eta.dtype).max)
    low, high = max(domain.low, -max_float), min(domain.high, max_float)
    # A mean outside the valid range, which extrapolation can give, is not clipped.
    lower, upper = (
        inverse(jnp.where(domain.contains(eta), jnp.clip(limit, low, high), limit))
        for limit in (eta - margin, eta + margin)
    )
    # An interval that crosses a pole of the link is unbounded on that side.
    lower, upper = jnp.where(lower > mean, -jnp.inf, lower), jnp.where(upper < mean, jnp.inf, upper)
    return Interval(mean, jnp.where(jnp.isinf(se), se, jnp.abs(derivative) * se), lower, upper)


def compute_mean_interval(
    model: Model,
    solution: Solution,
    factor: Matrix,
    has_se: ColumnMask,
    quantile: Scalar,
    traits: Traits,
) -> Interval:
    """The delta method in the predictors and the auxiliary parameters.

    The limits are the means at the two points of the confidence ellipsoid that are extreme to
    first order, so they respect the range of the mean, as mapped limits for eta do.
    """
    etas, eta_se, X = _compute_eta_errors(model, solution, factor, has_se)
    p, count = len(solution.coef), len(etas)
    # Each row's covariance has the variances of its etas, and then their other covariances.
    others = jax.vmap(lambda row: X @ (factor[:p] @ row))(factor[p:]).reshape(-1, *etas.shape)
    between = jnp.where(jnp.isfinite(eta_se), eta_se, 0).T[..., None] ** 2
    if count > 1:
        factors = (X @ factor[:p]).to_dense().reshape(*etas.shape, -1)
        between = jnp.einsum("jnd,knd->njk", factors, factors)
    auxiliary_covariance = factor[p:] @ factor[p:].T
    support = traits.density.support
    low, high = (0, 1) if traits.density.class_count else (support.low, support.high)

    def build_interval(compute_mean: MeanFunction) -> Callable[..., Interval]:
        def compute_interval(point: Vector, eta_se: Scalar, own: Matrix, cross: Matrix) -> Interval:
            covariance = jnp.block([[own, cross.T], [cross, auxiliary_covariance]])
            mean, gradient = jax.value_and_grad(compute_mean)(point)
            # A parameter at its limit has no variance, and may have no finite derivative.
            gradient = jnp.where(jnp.diag(covariance) > 0, gradient, 0)
            se = compute_safe_sqrt(gradient @ covariance @ gradient)
            step = quantile * covariance @ gradient / jnp.where(se > 0, se, 1)
            lower, upper = jax.vmap(compute_mean)(jnp.stack([point - step, point + step]))
            # Otherwise the step has left the parameters for which the mean is finite or monotone.
            is_unbounded = jnp.isinf(eta_se)
            lower = jnp.where((lower <= mean) & ~is_unbounded, lower, low)
            upper = jnp.where((upper >= mean) & ~is_unbounded, upper, high)
            se = jnp.where(jnp.isfinite(eta_se), se, eta_se)
            lower, upper = (jnp.where(jnp.isnan(se), se, limit) for limit in (lower, upper))
            return Interval(mean, se, lower, upper)

        return compute_interval

    # A parameter near its limit has an infinite eta, but leaves the mean determined.
    eta_se = eta_se[: count if traits.density.class_count else 1].max(0)
    per_row = eta_se, between, jnp.moveaxis(others, -1, 0)
    return map_mean(build_interval, model, solution, traits, etas, *per_row)
