"""Special functions with fast derivatives that avoid cancellation. Any family may use them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxglm.links import log_sigmoid

__all__ = ["gammaln", "log_gamma_kernel", "log_rising_ratio", "log_sigmoid", "stirling_remainder"]

# Below this, an argument is shifted up by as much before Stirling's series is applied.
_SHIFT = 8
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
# x (x + 1) ... (x + 7), as a sum of the first four powers of x (x + 7).
_RISING = (720, 252, 28, 1)
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _sum_powers(x: jax.Array, coefficients: tuple[float, ...], first: int, step: int) -> jax.Array:
    """The sum of `coefficients[i] * x ** (first + i * step)`, whose derivative has this form too.

    Differentiating Horner's rule instead would triple the operations with each order.
    """
    base = 1 / x if first < 0 else x
    power = base ** abs(step)
    terms: list[Any] = list(reversed(coefficients))
    return functools.reduce(lambda total, c: total * power + c, terms) * base ** abs(first)


@_sum_powers.defjvp
def _sum_powers_jvp(
    coefficients: tuple[float, ...], first: int, step: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    scaled = tuple(c * (first + i * step) for i, c in enumerate(coefficients))
    if first == 0:
        # The constant term vanishes.
        scaled, lowest = scaled[1:] or (0,), step - 1
    else:
        lowest = first - 1
    derivative = _sum_powers(primals[0], scaled, lowest, step)
    return _sum_powers(primals[0], coefficients, first, step), derivative * tangents[0]


def _shift_argument(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shift s for Stirling's series, and that series at x + s less log(Γ(x + s) / Γ(x))."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    is_small = x < _SHIFT
    small, shift = jnp.where(is_small, x, 1), jnp.where(is_small, _SHIFT, 0).astype(x.dtype)
    log_rising = jnp.log(_sum_powers(small * (small + 7), _RISING, 1, 1))
    return shift, _sum_powers(x + shift, _STIRLING, -1, -2) - jnp.where(is_small, log_rising, 0)


def stirling_remainder(x: jax.Array) -> jax.Array:
    """Compute the error of Stirling's approximation to `gammaln`.

    Args:
        x: Positive values.

    Returns:
        `gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2`.
    """
    shift, rest = _shift_argument(x)
    return rest + (x - 0.5) * jnp.log1p(shift / x) + shift * (jnp.log(x + shift) - 1)


def gammaln(x: jax.Array) -> jax.Array:
    """Compute the log-gamma function, several times cheaper to differentiate than JAX's.

    Args:
        x: Positive values.

    Returns:
        log Γ(x).
    """
    shift, rest = _shift_argument(x)
    shifted = x + shift
    return rest + (shifted - 0.5) * jnp.log(shifted) - shifted + _LOG_ROOT_TWO_PI


def log_gamma_kernel(x: jax.Array, log_c: jax.Array) -> jax.Array:
    """Compute the log of `c ** x * exp(-c) / Γ(x)`, without cancellation where `x` is near `c`.

    Args:
        x: Positive values.
        log_c: The logarithms of positive values.

    Returns:
        `x * log_c - exp(log_c) - gammaln(x)`.
    """
    shift, rest = _shift_argument(x)
    c = jnp.exp(log_c)
    excess = x + shift - c
    log_ratio = jnp.log1p(excess * (1 / c))
    return excess - (x + shift - 0.5) * log_ratio + (0.5 - shift) * log_c - rest - _LOG_ROOT_TWO_PI


def log_rising_ratio(x: jax.Array, k: jax.Array | float) -> jax.Array:
    """Compute the log of a rising factorial over a power, without cancellation for large `x`.

    Args:
        x: Positive values.
        k: Increments, with `x + k` positive.

    Returns:
        `gammaln(x + k) - gammaln(x) - k log(x)`.
    """

    def add_remainder(k: jax.Array | float) -> jax.Array:
        """The result plus `stirling_remainder(x)`."""
        shift, rest = _shift_argument(x + k)
        k = k + shift
        return (x + k - 0.5) * jnp.log1p(k / x) - k + shift * jnp.log(x) + rest

    # One formula for both terms, so that their rounding errors cancel where k is zero.
    return add_remainder(k) - add_remainder(0)
