"""Expected information for many rows from a few integrals.

Without aux data a row's information is a smooth function of its eta alone, so a Chebyshev
polynomial through a few exact values gives it for every row.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.families import calculus, expectation
from jaxglm.numerics.types import AuxiliaryVector, RowVector, Scalar, Vector
from jaxglm.objective.problem import Problem, RowInformation

_NODE_COUNT = 20
_NODES = np.polynomial.chebyshev.chebpts1(_NODE_COUNT)
_TO_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, _NODE_COUNT - 1))


def should_interpolate(problem: Problem) -> bool:
    return (
        not problem.traits.is_exponential and not problem.aux and len(problem.y) > 2 * _NODE_COUNT
    )


def interpolate_information(
    problem: Problem, eta: RowVector, auxiliary_eta: AuxiliaryVector
) -> RowInformation:
    """The expected information, or NaN if the polynomial's last terms are not negligible."""
    low, high = problem.mask_rows(eta, jnp.inf).min(), problem.mask_rows(eta, -jnp.inf).max()
    centre, radius = (high + low) / 2, (high - low) / 2
    values, size = problem.get_parameter_values(auxiliary_eta), len(problem.auxiliary_names) + 1

    def integrate(eta: Scalar) -> calculus.Matrix:
        unknown: Any = [[jnp.nan] * size] * size
        density, rule, names = problem.density, problem.traits.rule, problem.auxiliary_names
        return expectation.compute_information(density, rule, names, eta, values, unknown)

    exact = jnp.array(jax.vmap(integrate)(centre + radius * _NODES.astype(problem.dtype)))
    series = exact.astype(problem.dtype) @ _TO_COEFFICIENTS.T.astype(problem.dtype)
    min_deviation = jnp.sqrt(jnp.diagonal(exact).min(0))
    tolerance = max(2e-7, 100 * problem.eps) * min_deviation[:, None] * min_deviation
    series = jnp.where((jnp.abs(series[..., -2:]).sum(-1) <= tolerance).all(), series, jnp.nan)

    x = problem.mask_rows((eta - centre) / jnp.where(radius > 0, radius, 1))

    def evaluate_series(terms: Vector) -> RowVector:
        current = previous = jnp.zeros_like(x)
        for degree in range(_NODE_COUNT - 1, 0, -1):
            current, previous = terms[degree] + 2 * x * current - previous, current
        return terms[0] + x * current - previous

    return problem.weight_information([[evaluate_series(terms) for terms in row] for row in series])
