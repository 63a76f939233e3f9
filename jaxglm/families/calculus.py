"""All derivatives of a log-likelihood. Every function takes one observation.

Derivatives are in the eta of mu and then in the eta of each named parameter.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.families.density import Density, Values
from jaxglm.numerics.simplify import trace_once
from jaxglm.numerics.types import Scalar

type ParameterNames = tuple[str, ...]
type Matrix = list[list[Scalar]]
type _Function = Callable[[Scalar, Values], Scalar]


class Derivatives(NamedTuple):
    loglik: Scalar
    gradient: list[Scalar]
    observed: Matrix
    # The expected information about the eta of mu, in an exponential family; else None.
    fisher_weight: Scalar | None


def compute_derivative(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def _differentiate(density: Density, function: _Function, name: str | None) -> _Function:
    def evaluate(eta: Scalar, values: Values) -> Scalar:
        if name is None:
            return compute_derivative(lambda eta: function(eta, values), eta)
        value, derivative = values[name], density.parameters[name].compute_derivative(values[name])
        return jax.jvp(
            lambda value: function(eta, {**values, name: value}), (value,), (derivative,)
        )[1]

    return evaluate


def _list_scores(density: Density, names: ParameterNames, y: Scalar) -> list[_Function]:
    return [
        _differentiate(density, lambda eta, values: density.evaluate_at_eta(y, eta, values), name)
        for name in (None, *names)
    ]


def compute_gradient(
    density: Density, names: ParameterNames, y: Scalar, eta: Scalar, values: Values
) -> list[Scalar]:
    return [score(eta, values) for score in _list_scores(density, names, y)]


def compute_score(density: Density, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    return compute_gradient(density, (), y, eta, values)[0]


def compute_observed_information(
    density: Density, names: ParameterNames, y: Scalar, eta: Scalar, values: Values
) -> Matrix:
    """Minus the matrix of second derivatives."""
    lower = [
        [-_differentiate(density, score, name)(eta, values) for name in (None, *names)[: i + 1]]
        for i, score in enumerate(_list_scores(density, names, y))
    ]
    return [[lower[max(i, j)][min(i, j)] for j in range(len(lower))] for i in range(len(lower))]


compute_cached_gradient = trace_once(2)(compute_gradient)


@trace_once(5)
def compute_derivatives(
    density: Density,
    names: ParameterNames,
    is_exponential: bool,
    is_canonical: bool,
    reference_eta: float | None,
    y: Scalar,
    eta: Scalar,
    values: Values,
) -> Derivatives:
    """All that an iteration needs. A process traces this once per family and precision."""
    weight = None
    if is_exponential:
        weight = compute_exponential_information(density, y, eta, values, reference_eta)
    if weight is not None and is_canonical and not names:
        observed = [[weight]]
    elif density.predictors:
        # Differentiating the whole gradient at once keeps tracing quadratic in its length.
        columns = [
            _differentiate(
                density, functools.partial(compute_cached_gradient, density, names, y), x
            )(eta, values)
            for x in (None, *names)
        ]
        indices = range(len(columns))
        observed = [[-columns[min(i, j)][max(i, j)] for j in indices] for i in indices]
    else:
        observed = compute_observed_information(density, names, y, eta, values)
    gradient = compute_cached_gradient(density, names, y, eta, values)
    return Derivatives(density.evaluate_at_eta(y, eta, values), gradient, observed, weight)


def compute_score_per_residual(density: Density, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    """The c of an exponential family's score, c (y - mu)."""
    return compute_derivative(lambda y: compute_score(density, y, eta, values), y)


def compute_exponential_information(
    density: Density, y: Scalar, eta: Scalar, values: Values, reference_eta: float | None = None
) -> Scalar:
    """With score c (y - mu), the expected information is c dmu/deta: no integral is needed.

    Under a canonical link c is free of eta too, so all rows can share its value at `reference_eta`.
    """
    derivative = compute_derivative(density.link.inverse, eta)
    if reference_eta is not None:
        y, eta = jnp.array([density.support.examples[0], reference_eta], eta.dtype)
    return compute_score_per_residual(density, y, eta, values) * derivative


def compute_mean_score(density: Density, y: Scalar, mu: Scalar, values: Values) -> Scalar:
    return compute_derivative(lambda mu: density.evaluate_at_mu(y, mu, values), mu)


def compute_exponential_variance(density: Density, mu: Scalar, values: Values) -> Scalar:
    """The score in mu is (y - mu) / variance."""
    y = jnp.asarray(density.support.examples[0], mu.dtype)
    variance = 1 / compute_derivative(lambda y: compute_mean_score(density, y, mu, values), y)
    is_inside = (mu > density.support.low) & (mu < density.support.high)
    is_on_boundary = (mu == density.support.low) | (mu == density.support.high)
    return jnp.where(is_inside, variance, jnp.where(is_on_boundary, 0, jnp.nan))
