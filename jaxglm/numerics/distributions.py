"""Tail probabilities and quantiles, in NumPy for NumPy arrays and in JAX for JAX ones.

Where a denominator's degrees of freedom are None, t is the normal and F is a chi-squared.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxglm.numerics.precision import get_namespace, has_jax_arrays

# A Python number, or a NumPy or JAX array. The functions dispatch on which, at run time.
type Operand = Any
# Beyond underflow, continued fractions converge within a few terms.
_FRACTION_DEPTH = 8


def _get_special(*arrays: Any) -> Any:
    return importlib.import_module(
        "jax.scipy.special" if has_jax_arrays(arrays) else "scipy.special"
    )


def compute_two_sided_p(statistic: Operand, df: Operand | None) -> Operand:
    """P(|T| > |statistic|)."""
    if not has_jax_arrays((statistic, df)):
        if df is None:
            return _get_special().erfc(abs(statistic) / math.sqrt(2))
        return 2 * _get_special().stdtr(df, -abs(statistic))
    # A NaN inside the special functions would contaminate other models' derivatives.
    is_defined = ~jnp.isnan(statistic) & (True if df is None else df > 0)
    statistic = jnp.where(is_defined, statistic, 1)
    if df is None:
        p = _get_special(statistic).erfc(abs(statistic) / math.sqrt(2))
    else:
        p = _compute_t_tails(statistic, jnp.where(is_defined, df, 1).astype(statistic.dtype))
    return jnp.where(is_defined, p, jnp.nan)


def _compute_t_tails(statistic: jax.Array, df: jax.Array) -> jax.Array:
    # With many degrees of freedom df / (df + t ** 2) rounds, but t is then easy to normalise.
    is_large = df > (1e5 if statistic.dtype == jnp.float64 else 200)
    square = jnp.where(statistic == 0, 1, statistic) ** 2
    z2 = (df - 0.5) * jnp.log1p(square / df)
    z = jnp.sqrt(z2) * (1 + (z2 + 3) / (48 * (df - 0.5) ** 2))
    small_df = jnp.where(is_large, 1, df)
    normal_p = compute_two_sided_p(z, None)
    p = jnp.where(is_large, normal_p, compute_f_tail(square, jnp.ones_like(small_df), small_df))
    return jnp.where(statistic == 0, 1, p)


def compute_log_two_sided_p(statistic: Operand, df: Operand | None, p: Operand) -> Operand:
    """The logarithm of `p = compute_two_sided_p(statistic, df)`, also where that underflows."""
    return compute_log_f_tail(statistic**2, get_namespace(statistic).ones_like(statistic), df, p)


def compute_f_tail(ratio: Operand, df: Operand, df_resid: Operand | None) -> Operand:
    """P(F > ratio)."""
    xp, special = get_namespace(ratio, df, df_resid), _get_special(ratio, df, df_resid)
    if df_resid is None:
        return special.gammaincc(df / 2, df * ratio / 2)
    if xp is np:
        return special.fdtrc(df, df_resid, ratio)
    a, b, odds = df_resid / 2, df / 2, df * ratio / df_resid
    is_near_one = ratio < 1
    x = jnp.where(is_near_one, odds, 1) / (1 + odds)
    probability = _betainc(jnp.where(is_near_one, b, a), jnp.where(is_near_one, a, b), x)
    return jnp.where(is_near_one, 1 - probability, probability)


@jax.custom_jvp
def _betainc(a: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    return _get_special(x).betainc(a, b, x)


@functools.partial(_betainc.defjvp, symbolic_zeros=True)
def _betainc_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX has no derivative in a or b, which depend on `frequency`; use a central difference."""
    (a, b, x), (da, db, dx), probability = primals, tangents, _betainc(*primals)
    tangent, h = jnp.zeros_like(probability), float(jnp.finfo(x.dtype).eps) ** (1 / 3)
    if not isinstance(dx, SymbolicZero):
        log_density = (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - _get_special(x).betaln(a, b)
        tangent += jnp.where((x > 0) & (x < 1), jnp.exp(log_density), 0) * dx
    if not isinstance(da, SymbolicZero):
        tangent += (_betainc(a + h * a, b, x) - _betainc(a - h * a, b, x)) / (2 * h * a) * da
    if not isinstance(db, SymbolicZero):
        tangent += (_betainc(a, b + h * b, x) - _betainc(a, b - h * b, x)) / (2 * h * b) * db
    return probability, tangent


def compute_log_f_tail(
    ratio: Operand, df: Operand, df_resid: Operand | None, p: Operand
) -> Operand:
    """The logarithm of `p = compute_f_tail(ratio, df, df_resid)`, also where that underflows."""
    xp = get_namespace(ratio, p)
    underflows = p < xp.finfo(p.dtype).tiny ** 0.9
    if xp is np and not underflows.any():
        return np.log(p)
    x = xp.where(underflows & (ratio < np.inf), df * ratio, 1e3 * df) / 2
    tail = (
        _compute_log_gamma_tail(df / 2, x)
        if df_resid is None
        else _compute_log_beta_tail(df / 2, x, df_resid)
    )
    return xp.where(
        underflows, xp.where(ratio < np.inf, tail, -np.inf), xp.log(xp.where(underflows, 1, p))
    )


def _compute_log_gamma_tail(b: Operand, x: Operand) -> Operand:
    xp, fraction = get_namespace(x), 0
    for m in range(_FRACTION_DEPTH, 0, -1):
        fraction = m * (b - m) / (x + 2 * m + 1 - b + fraction)
    return b * xp.log(x) - x - _get_special(x).gammaln(b) - xp.log(x + 1 - b + fraction)


def _compute_log_beta_tail(b: Operand, half_square: Operand, df_resid: Operand) -> Operand:
    xp, a = get_namespace(half_square), df_resid / 2
    odds = half_square / a
    x, fraction = 1 / (1 + odds), 1
    for m in range(_FRACTION_DEPTH, -1, -1):
        fraction = 1 - (a + m) / (a + 2 * m) * (a + b + m) / (a + 2 * m + 1) * x / fraction
        if m:
            fraction = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * fraction)
    density = -a * xp.log1p(odds) - b * xp.log1p(1 / odds) - _get_special(x).betaln(a, b)
    return density - xp.log(a * fraction)


def compute_upper_quantile(tail: float, df: Operand | None) -> Operand:
    """The q with P(T > q) = tail."""
    z = -float(_get_special().ndtri(tail))
    if df is None:
        return z
    if not has_jax_arrays(df):
        return _map_distinct(lambda df: -_get_special().stdtrit(df, tail), df)
    return (
        math.copysign(1, z) * _compute_t_quantile(2 * min(tail, 1 - tail), abs(z), df)
        if z
        else 0 * df
    )


def _map_distinct(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    distinct = np.unique(values)
    return function(distinct)[np.searchsorted(distinct, values)]


@jax.jit
def _compute_t_quantile(p: float, z: float, df: jax.Array) -> jax.Array:
    """Newton's method on log p against log t, which is concave."""
    is_defined = df > 0
    df = jnp.where(is_defined, df, 1)

    def iterate(_: int, log_t: jax.Array) -> jax.Array:
        def compute_log_p(log_t: jax.Array) -> jax.Array:
            return jnp.log(compute_two_sided_p(jnp.exp(log_t), df))

        value, derivative = jax.jvp(compute_log_p, (log_t,), (jnp.ones_like(log_t),))
        return log_t - (value - jnp.log(p)) / derivative

    log_t = jax.lax.fori_loop(0, 8, iterate, jnp.full_like(df, jnp.log(z)))
    return jnp.where(is_defined, jnp.exp(log_t), jnp.nan)
