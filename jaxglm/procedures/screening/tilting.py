"""Exponential tilting of one observation, derived from its log-likelihood.

An exponential family has the log-likelihood y theta - b(theta) + h(y). Its natural parameter theta
is therefore the derivative in y, up to a constant, and tilting adds a shift to theta.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxglm import links
from jaxglm.families import calculus
from jaxglm.families.density import Values
from jaxglm.families.probing.traits import Traits, probe_density
from jaxglm.numerics.types import Count, Scalar

_MAX_INVERSION_ITERATIONS = 12


def compute_root_step(residual: Scalar, first: Scalar, second: Scalar) -> Scalar:
    """The step that raises a function with derivatives `first` and `second` by `residual`.

    It is exact for a + b exp(c x), converges cubically, and is never shorter than Newton's step
    where that model has no root.
    """
    newton_step = residual / first
    ratio = newton_step * second / first
    factor = jnp.log1p(jnp.maximum(ratio, -0.999)) / ratio
    factor = jnp.where(ratio < 0, jnp.maximum(factor, 1), factor)
    return newton_step * jnp.where(jnp.abs(ratio) < 1e-6, 1, factor)


def choose_working_traits(traits: Traits, aux_names: tuple[str, ...]) -> Traits:
    """The family under a link that reaches every mean, and is canonical if a standard link is."""
    if traits.is_canonical:
        return traits
    support = traits.density.support
    link = links.logit if support.high == 1 else links.log if support.low == 0 else links.identity
    if link == traits.density.link:
        return traits
    return probe_density(dataclasses.replace(traits.density, link=link), (), aux_names)


def convert_eta(source: links.Link, target: links.Link, eta: Scalar) -> Scalar:
    """The eta that gives the same mean under a link from `choose_working_traits`."""
    if target == source:
        return eta
    if target == links.identity:
        return source.inverse(eta)
    return source.log_mu(eta) - (source.log1m_mu(eta) if target == links.logit else 0)


def _compute_natural_slope(traits: Traits, values: Values, eta: Scalar) -> Scalar:
    """The derivative of theta in eta, which is constant under a canonical link."""
    y = jnp.asarray(traits.density.support.examples[0], eta.dtype)
    eta = jnp.asarray(traits.eta_domain.reference_eta, eta.dtype) if traits.is_canonical else eta
    return calculus.compute_score_per_residual(traits.density, y, eta, values).astype(eta.dtype)


def tilt_eta(traits: Traits, eta: Scalar, shift: Scalar, values: Values) -> Scalar:
    """The eta at which theta is larger by `shift`, or NaN outside the natural parameter space."""
    compute_slope = functools.partial(_compute_natural_slope, traits, values)
    if traits.is_canonical:
        tilted = eta + shift / compute_slope(eta)
        return jnp.where(traits.eta_domain.contains(tilted), tilted, jnp.nan)
    y = jnp.asarray(traits.density.support.examples[0], eta.dtype)
    tolerance = jnp.finfo(eta.dtype).eps ** (1 / 3)

    def compute_theta(eta: Scalar) -> Scalar:
        theta = calculus.compute_derivative(
            lambda y: traits.density.evaluate_at_eta(y, eta, values), y
        )
        return theta.astype(eta.dtype)

    def update(state: tuple[Count, Scalar, Scalar]) -> tuple[Count, Scalar, Scalar]:
        iteration, eta, _ = state
        residual = target - compute_theta(eta)
        slopes = compute_slope(eta), calculus.compute_derivative(compute_slope, eta)
        step = compute_root_step(residual, *slopes)
        return iteration + 1, eta + step, jnp.abs(step) / (1 + jnp.abs(eta))

    target = compute_theta(eta) + shift
    _, tilted, relative_step = lax.while_loop(
        lambda state: (state[0] < _MAX_INVERSION_ITERATIONS) & (state[2] > tolerance),
        update,
        (jnp.int32(0), eta, jnp.ones_like(eta)),
    )
    return jnp.where(relative_step <= tolerance, tilted, jnp.nan)


def compute_cumulants(traits: Traits, eta: Scalar, values: Values) -> tuple[Scalar, Scalar, Scalar]:
    """The first three cumulants of y at unit dispersion: the derivatives of b in theta."""

    def differentiate(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
        return lambda eta: (
            calculus.compute_derivative(function, eta) / _compute_natural_slope(traits, values, eta)
        )

    compute_mean = traits.density.link.inverse
    compute_variance = differentiate(compute_mean)
    return compute_mean(eta), compute_variance(eta), differentiate(compute_variance)(eta)


def compute_log_ratio(
    traits: Traits, y: Scalar, eta: Scalar, tilted_eta: Scalar, shift: Scalar, values: Values
) -> Scalar:
    """The log-likelihood of y after the tilt, minus that before it."""
    density = traits.density
    log_ratio = density.evaluate_at_eta(y, tilted_eta, values) - density.evaluate_at_eta(
        y, eta, values
    )
    # A formula in `mu` is not finite once the mean has rounded to a bound. Use the limit there.
    for bound in (density.support.low, density.support.high):
        if density.support.is_closed and abs(bound) < jnp.inf:
            mean = jnp.asarray(bound, eta.dtype)
            limit = density.evaluate_at_mu(mean, mean, values) - density.evaluate_at_eta(
                mean, eta, values
            )
            is_rounded = ~jnp.isfinite(log_ratio) & (density.link.inverse(tilted_eta) == mean)
            log_ratio = jnp.where(is_rounded, limit + (y - mean) * shift, log_ratio)
    return log_ratio.astype(eta.dtype)
