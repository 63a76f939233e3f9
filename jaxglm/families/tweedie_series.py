"""The normaliser of the Tweedie density for a power between 1 and 2 (Dunn and Smyth, 2005).

y is a Poisson sum of gamma variables, so its density is a series over their number j.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.families.special import log_gamma_kernel
from jaxglm.numerics.control import use_forward_jacobian
from jaxglm.numerics.types import Count, Flag, Scalar, Vector

# The series needs about 70 terms at most, unless rounding has destroyed them.
_MAX_TERM_COUNT = 128

# The number of terms, the largest log term, the sum over that term, and whether to continue.
type _State = tuple[Count, Scalar, Scalar, Flag]


@use_forward_jacobian
@jax.jit
def _sum_series(point: Vector) -> Scalar:
    """The log of the sum, given the log of the j at which the terms peak and the gamma shape."""
    log_peak, shape = point
    log_total_shape = log_peak + jnp.log(shape)
    peak, variance_ratio = lax.stop_gradient((jnp.exp(log_peak), 1 + shape))
    width = jnp.sqrt(peak / variance_ratio)
    # A wide peak away from j = 0 sums to its integral, which the trapezoid rule gives to 1e-13.
    stride = jnp.where(peak > 5.5 * width, jnp.maximum(0.8 * width, 1), 1)
    first = jnp.maximum(jnp.floor(peak - 8 * width), 1)

    def add_term(state: _State) -> _State:
        count, largest, total, _ = state
        j = first + stride * count.astype(point.dtype)
        log_term = log_gamma_kernel(j + 1, log_peak) + log_gamma_kernel(j * shape, log_total_shape)
        updated = lax.stop_gradient(jnp.maximum(largest, log_term))
        term = jnp.exp(log_term - updated)
        is_unfinished = (term > jnp.finfo(point.dtype).eps ** 0.8) & (count < _MAX_TERM_COUNT)
        return count + 1, updated, total * jnp.exp(largest - updated) + term, is_unfinished

    zero = jnp.zeros_like(peak)
    start = jnp.int32(0), zero - jnp.inf, zero, jnp.array(True)
    _, largest, total, _ = lax.while_loop(lambda state: state[3], add_term, start)
    return largest + jnp.log(stride * total) - log_peak + (1 + shape) * jnp.exp(log_peak)


def compute_normaliser(y: Scalar, power: Scalar, dispersion: Scalar) -> Scalar:
    """The terms of the log density that are free of mu; NaN unless 1 < `power` < 2."""
    log_y = jnp.log(jnp.where(y > 0, y, 1))
    log_peak = jnp.where(y > 0, (2 - power) * log_y - jnp.log(dispersion * (2 - power)), 0)
    log_sum = _sum_series(jnp.stack([log_peak, (2 - power) / (power - 1)]))
    return jnp.where((power > 1) & (power < 2), jnp.where(y > 0, log_sum - log_y, 0), jnp.nan)
