"""A line search on directional derivatives, which stay accurate where a log-likelihood cancels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.numerics.types import Flag, Scalar


def find_step_length(
    compute_derivative: Callable[[Scalar], Scalar],
    has_decreased: Callable[[Scalar], Flag],
    max_length: Scalar,
    *,
    is_trusted: Flag,
    may_extend: Flag,
) -> Scalar:
    """Halve from 1 until the objective increases; zero if it never does.

    If `is_trusted`, any valid step is accepted. If `may_extend`, double while it still increases.
    """

    def try_length(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        length, best = state
        middle, end = jax.vmap(compute_derivative)(jnp.stack([length / 2, length]))
        # For a concave objective, middle + end bounds the increase from below.
        increases = jnp.where(best > 0, end > 0, middle + end > 0) & ~has_decreased(length)
        is_accepted = jnp.isfinite(middle + end) & (increases | is_trusted)
        extends = may_extend & ~is_trusted & (length >= 1) & (end > 0) & (2 * length <= max_length)
        shorter = jnp.where((best == 0) & (length > 1e-18), length / 2, 0)
        next_length = jnp.where(
            is_accepted, jnp.where(extends & (length < 64), 2 * length, 0), shorter
        )
        return next_length, jnp.where(is_accepted, length, best)

    first = jnp.minimum(max_length, 1), jnp.zeros_like(max_length)
    return lax.while_loop(lambda state: state[0] > 0, try_length, first)[1]
