"""The dispersion that maximises the likelihood at the fitted means."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.families.calculus import compute_derivative
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.types import Count, Scalar

_MAX_ITERATIONS = 100

# The iteration count, the point, a bracket of a maximum, and the length of the last step.
type _State = tuple[Count, Scalar, Scalar, Scalar, Scalar]


def maximize_dispersion(fitted: Fitted, initial: Scalar) -> Scalar:
    """Newton's method in log(dispersion) from `initial`, which is zero for a perfect fit."""
    problem, density = fitted.all_rows, fitted.model.family.density
    scale = lax.stop_gradient(jnp.where(initial > 0, initial, 1))

    def compute_total_loglik(log_ratio: Scalar) -> Scalar:
        point, phi = (fitted.eta, fitted.auxiliary_eta), scale * jnp.exp(log_ratio)
        rows = problem.map_rows(density.evaluate_at_eta, *point, dispersion=phi / problem.weights)
        return problem.frequency @ problem.mask_rows(rows)

    def solve(compute_score: Callable[[Scalar], Scalar], start: Scalar) -> Scalar:
        def iterate(state: _State) -> _State:
            count, point, low, high, _ = state
            score, curvature = jax.jvp(compute_score, (point,), (jnp.ones_like(point),))
            low, high = jnp.where(score > 0, point, low), jnp.where(score < 0, point, high)
            step = score / jnp.maximum(-curvature, jnp.abs(score))
            # Newton's steps can cycle where the likelihood has several maxima.
            step = jnp.where(jnp.abs(step) > 0.9 * (high - low), (low + high) / 2 - point, step)
            return count + 1, point + step, low, high, jnp.abs(step)

        count, point, *_ = lax.while_loop(
            lambda state: (state[0] < _MAX_ITERATIONS) & (state[4] > problem.eps**0.4),
            iterate,
            (
                jnp.int32(0),
                start,
                start - jnp.inf,
                start + jnp.inf,
                lax.stop_gradient(jnp.sign(initial)),
            ),
        )
        return jnp.where(count < _MAX_ITERATIONS, point, jnp.nan)

    log_ratio = lax.custom_root(
        lambda point: compute_derivative(compute_total_loglik, point),
        jnp.zeros_like(initial), solve, lambda linear, y: y / linear(jnp.ones_like(y)),
    )  # fmt: skip
    return jnp.where(initial > 0, scale * jnp.exp(log_ratio), initial)
