"""The mean and variance of one observation, where the score does not give them."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from jaxglm import links
from jaxglm.families import expectation
from jaxglm.families.density import Density, Values
from jaxglm.families.expectation import Rule, compute_moments
from jaxglm.families.probing.traits import Traits
from jaxglm.numerics.control import use_forward_jacobian
from jaxglm.numerics.types import Flag, Scalar, Vector


def compute_mean(traits: Traits, eta: Scalar, values: Values) -> Scalar:
    """E[y], or mu where that does not exist. NaN if the sum or the quadrature fails its check.

    `values` holds the parameters and the keys of `traits.mean_aux`.
    """
    density, mu = traits.density, traits.density.link.inverse(eta)
    if traits.mean_is_mu:
        return mu
    if density.mean is not None:
        mean = density.evaluate_mean(eta, values)
        return jnp.where(jnp.isfinite(mean), mean, mu).astype(eta.dtype)
    reference = {name: value for name, value in traits.reference_aux if name not in traits.mean_aux}
    values = {name: jnp.asarray(value, eta.dtype) for name, value in (values | reference).items()}
    rule = _refine_rule(traits.rule, eta.dtype)

    def integrate(point: Vector) -> Scalar:
        point_values = dict(zip(values, point[1:], strict=True))
        mass, (mean,), _ = compute_moments(density, rule, lambda y: [y], point[0], point_values)
        is_valid = jnp.abs(mass - 1) < 1e-2 if rule.is_normalised else mass < jnp.inf
        return jnp.where(is_valid, mean, jnp.nan)

    mean = use_forward_jacobian(integrate)(jnp.stack([eta, *values.values()]))
    has_no_mean = _has_heavy_tail(density, rule, *jax.lax.stop_gradient((eta, values)))
    return jnp.where(has_no_mean, mu, mean).astype(eta.dtype)


def compute_variance(traits: Traits, mu: Scalar, values: Values) -> Scalar:
    density = dataclasses.replace(traits.density, link=links.identity)
    rule = traits.rule if traits.mean_is_mu else _refine_rule(traits.rule, mu.dtype)
    return expectation.compute_variance(density, rule, mu, values)


def _refine_rule(rule: Rule, dtype: jnp.dtype) -> Rule:
    """A rule for moments of y, whose mass lies further in the tail than the density's."""
    log_density_range = 300 if dtype == jnp.float64 else rule.log_density_range
    return rule._replace(chunk_count=max(rule.chunk_count, 16), log_density_range=log_density_range)


def _has_heavy_tail(density: Density, rule: Rule, eta: Scalar, values: Values) -> Flag:
    """Whether a tail falls as |y| ** -(1 + index) with an index of at most 1."""
    is_float64 = eta.dtype == jnp.float64
    tolerance, doubling = 1e-6 if is_float64 else 1e-3, jnp.array([[1, 2]], eta.dtype)
    if rule.interval is None:
        if math.isfinite(rule.highest_count):
            return jnp.array(False)
        # At such counts, differences of gammaln suffer cancellation.
        y, tolerance = 1e12 * doubling, 0.02
    elif math.isfinite(rule.interval[1] - rule.interval[0]):
        return jnp.array(False)
    else:
        mode, width = expectation.find_mode(density, rule.interval, eta, values)
        if any(map(math.isfinite, rule.interval)):
            x = mode + jnp.maximum(40 if is_float64 else 15, 20 * width) + jnp.log(doubling)
        else:
            x = mode + 1e7 * width * doubling * jnp.array([[1], [-1]], eta.dtype)
        y = expectation.map_from_real_line(rule.interval, x)[0]
    loglik = jnp.vectorize(functools.partial(density.evaluate_at_eta, eta=eta, values=values))(y)
    index = (loglik[:, 0] - loglik[:, 1]) / math.log(2) - 1
    return ((index > 0) & (index <= 1 + tolerance)).any()
