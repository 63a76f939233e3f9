"""Adaptive sums and integrals of a density, outward from a point, in panels of equal steps.

A panel's mass is that of the polynomial through its nodes. For counts, the Euler-Maclaurin formula
turns that integral into the sum over every integer, so wide distributions take no more panels
than narrow ones. Arrays are elementwise, with the observations on their last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import polynomial

from jaxglm.numerics.control import select_tree

_STEP_COUNT = 8
_MAX_PANEL_COUNT = 4096
# The sum of f over [a, b) is that of factor * (the derivative of this order at b, less that at a).
_EULER_MACLAURIN = {-1: 1, 0: -1 / 2, 1: 1 / 12, 3: -1 / 720, 5: 1 / 30240, 7: -1 / 1209600}


def _build_antiderivatives(order: int) -> np.ndarray:
    """(power, node): one Euler-Maclaurin term at unit step, as a polynomial in t from -1 to 1."""
    basis = np.linalg.inv(polynomial.polyvander(np.linspace(-1, 1, _STEP_COUNT + 1), _STEP_COUNT))
    terms = polynomial.polyint(basis) if order < 0 else polynomial.polyder(basis, order)
    terms = np.pad(terms, ((0, _STEP_COUNT + 2 - len(terms)), (0, 0)))
    terms[0] -= polynomial.polyval(-1, terms)
    return _EULER_MACLAURIN[order] * (2 / _STEP_COUNT) ** order * terms


_ANTIDERIVATIVES = {order: _build_antiderivatives(order) for order in _EULER_MACLAURIN}
_DIFFERENCES = np.diff(np.eye(_STEP_COUNT + 1), _STEP_COUNT - 1, axis=0)


class Integrand(NamedTuple):
    # It accepts any leading axes, and is minus infinity where there is no mass.
    compute_log_density: Callable[[jax.Array], jax.Array]
    # The lowest and highest count, or None for an integral.
    count_range: tuple[float, jax.Array] | None


class Panel(NamedTuple):
    start: jax.Array
    # Negative for a panel that extends downwards.
    step: jax.Array


class _State(NamedTuple):
    panel: Panel
    # The mass so far is total * exp(log_scale).
    total: jax.Array
    log_scale: jax.Array
    is_running: jax.Array
    selected: Panel
    uniforms: jax.Array


def _combine(weights: np.ndarray, values: jax.Array) -> jax.Array:
    """`weights @ values` along the first axis, as elementwise work that XLA fuses."""
    return (
        sum(float(w) * value for w, value in zip(weights, values, strict=True) if w) + 0 * values[0]
    )


def _evaluate_nodes(integrand: Integrand, panel: Panel) -> jax.Array:
    offsets = jnp.arange(_STEP_COUNT + 1, dtype=panel.start.dtype)
    nodes = panel.start + jnp.expand_dims(offsets, range(1, panel.start.ndim + 1)) * panel.step
    return integrand.compute_log_density(nodes)


def _list_terms(integrand: Integrand, panel: Panel) -> list[tuple[jax.Array, np.ndarray]]:
    orders = _ANTIDERIVATIVES if integrand.count_range else (-1,)
    return [(jnp.abs(panel.step) ** -order, _ANTIDERIVATIVES[order]) for order in orders]


def _round_step(integrand: Integrand, panel: Panel) -> Panel:
    """For counts, a whole step that leaves their range only if it is one."""
    if not integrand.count_range:
        return panel
    (low, high), (start, step) = integrand.count_range, panel
    distance = jnp.where(step > 0, high - start, start - low)
    length = jnp.maximum(jnp.floor(jnp.minimum(jnp.abs(step), distance / _STEP_COUNT)), 1)
    return Panel(start, jnp.sign(step) * length)


def integrate_outward(
    integrand: Integrand, first: Panel, uniforms: jax.Array
) -> tuple[jax.Array, Panel]:
    """The log of the mass from `first.start` on; NaN if it does not converge.

    Each of `uniforms`, which has one more leading axis, selects a panel in proportion to its mass.
    """
    dtype = first.start.dtype
    tolerance, negligible = (1e-5, 1e-11) if dtype == jnp.float64 else (1e-3, 1e-6)

    def add_panel(carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        count, state = carry
        panel = _round_step(integrand, state.panel)
        log_values, length = _evaluate_nodes(integrand, panel), jnp.abs(panel.step)
        log_scale = jnp.maximum(state.log_scale, log_values.max(0))
        values = jnp.exp(log_values - log_scale)
        terms = _list_terms(integrand, panel)
        mass = jnp.maximum(sum(x * _combine(matrix.sum(0), values) for x, matrix in terms), 0)
        total = state.total * jnp.exp(state.log_scale - log_scale) + mass
        error = length * sum(jnp.abs(_combine(row, values)) for row in _DIFFERENCES)
        excess = jnp.where(error > 0, error / (tolerance * total), 0)
        is_accepted = (excess <= 1) | (bool(integrand.count_range) & (length == 1))
        growth = jnp.clip(0.8 * lax.rsqrt(jnp.sqrt(jnp.sqrt(excess))), 1 / 8, 8)

        # Reservoir sampling, in which a uniform is rescaled for the next decision.
        share = jnp.where(total > 0, mass / total, 1)
        is_selected = state.uniforms < share
        rescaled = jnp.where(
            is_selected, state.uniforms / share, (state.uniforms - share) / (1 - share)
        )
        accepted = _State(
            Panel(panel.start + _STEP_COUNT * panel.step, growth * panel.step), total, log_scale,
            _STEP_COUNT * length * values[-1] > negligible * total,
            select_tree(is_selected, panel, state.selected), rescaled,
        )  # fmt: skip
        rejected = state._replace(panel=Panel(panel.start, growth * panel.step))
        return count + 1, select_tree(is_accepted & state.is_running, accepted, rejected)

    def is_unfinished(carry: tuple[jax.Array, _State]) -> jax.Array:
        count, state = carry
        return (state.is_running & jnp.isfinite(state.panel.step)).any() & (
            count < _MAX_PANEL_COUNT
        )

    zeros = jnp.zeros_like(first.start)
    selected = Panel(*(jnp.broadcast_to(x, uniforms.shape) for x in first))
    start = _State(first, zeros, zeros + jnp.finfo(dtype).min, zeros == 0, selected, uniforms)
    _, state = lax.while_loop(is_unfinished, add_panel, (jnp.int32(0), start))
    log_mass = jnp.log(state.total) + state.log_scale
    return jnp.where(state.is_running, jnp.nan, log_mass), state.selected


def find_quantile(integrand: Integrand, panel: Panel, fraction: jax.Array) -> jax.Array:
    """The point by which `fraction` of a panel's mass has accumulated, by bisection."""
    log_values = _evaluate_nodes(integrand, panel)
    values, terms = jnp.exp(log_values - log_values.max(0)), _list_terms(integrand, panel)
    coefficients = [
        sum(factor * _combine(matrix[power], values) for factor, matrix in terms)
        for power in range(_STEP_COUNT + 2)
    ]
    width, target = _STEP_COUNT * jnp.abs(panel.step), fraction * sum(coefficients)

    def bisect(index: jax.Array, low: jax.Array) -> jax.Array:
        increment = largest * 0.5 ** index.astype(low.dtype)
        t, mass = 2 * (low + increment) / width - 1, coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            mass = mass * t + coefficient
        return jnp.where((t < 1) & (mass <= target), low + increment, low)

    bit_count: jax.Array | int = min(jnp.finfo(width.dtype).nmant, 40)
    largest = width / 2
    if integrand.count_range:
        bit_count = jnp.frexp(jnp.nan_to_num(width, posinf=0).max() - 1)[1]
        largest = jnp.ldexp(jnp.ones((), width.dtype), bit_count - 1)
    offset = lax.fori_loop(0, bit_count, bisect, jnp.zeros_like(width))
    return panel.start + jnp.sign(panel.step) * offset
