"""Expectations over y for one observation: sums over counts, quadrature otherwise."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.families import calculus
from jaxglm.families.calculus import Matrix, ParameterNames
from jaxglm.families.density import Density, Values
from jaxglm.families.moving_support import Ends
from jaxglm.numerics.types import Count, Flag, Scalar, Vector

_CHUNK_SIZE = 16
# Counts up to this far from mu are summed one by one, and further ones with a growing stride.
_EXACT_DISTANCE = 2**14

Integrand = Callable[[Scalar], list[Scalar]]
Interval = tuple[float, float]


class Rule(NamedTuple):
    """The measure with respect to which a log-likelihood is a density, and its discretisation."""

    lowest_count: int = 0
    # Whether the density's total mass is one, which then checks the rule.
    is_normalised: bool = True
    highest_count: float = math.inf
    # The range of the continuous part, or None for a sum over counts.
    interval: Interval | None = None
    # The point masses beside the continuous part.
    atoms: tuple[float, ...] = ()
    chunk_count: int = 4
    max_sum_chunk_count: int = 4096
    # Nodes whose log density is this far below the mode's are ignored.
    log_density_range: float = 70
    # Whether the set of y with a density depends on mu or on a parameter.
    has_moving_ends: bool = False


class Moments(NamedTuple):
    # Infinite if the integral diverges, and NaN if a sum reached its iteration limit.
    mass: Scalar
    mean: list[Scalar]
    product: Matrix


# The chunk count, the next count in each direction, the total, and the last chunk's mass.
type _SumState = tuple[Count, Vector, Moments, Scalar]


def compute_moments(
    density: Density, rule: Rule, integrand: Integrand, eta: Scalar, values: Values
) -> Moments:
    """The total mass, E f(y) and E f(y) f(y)'."""
    mass, mean, lower = (_integrate if rule.interval else _sum_counts)(
        density, rule, integrand, eta, values
    )
    indices = range(len(mean))
    product = [[lower[max(i, j)][min(i, j)] / mass for j in indices] for i in indices]
    return Moments(mass, [total / mass for total in mean], product)


def compute_score_variance(
    density: Density, rule: Rule, names: ParameterNames, eta: Scalar, values: Values
) -> tuple[Matrix, Flag]:
    """The variance of the score, and whether the function is a density under the rule here."""
    score = functools.partial(calculus.compute_gradient, density, names, eta=eta, values=values)
    result = compute_moments(density, rule, score, eta, values)
    tolerance = 1e-4 if eta.dtype == jnp.float64 else 1e-2
    # A count with one possible value has a score that is rounding error alone.
    rounding = 0 if rule.interval else 1000 * jnp.finfo(eta.dtype).eps
    is_valid = jnp.abs(result.mean[0]) <= tolerance * jnp.sqrt(result.product[0][0]) + rounding
    is_valid &= (
        jnp.abs(result.mass - 1) <= tolerance if rule.is_normalised else result.mass < jnp.inf
    )
    if rule.has_moving_ends:
        is_valid &= result.product[0][0] < jnp.inf
    return result.product, is_valid


def compute_information(
    density: Density,
    rule: Rule,
    names: ParameterNames,
    eta: Scalar,
    values: Values,
    observed: Matrix,
) -> Matrix:
    """The variance of the score, or `observed` where the rule fails its own checks."""
    expected, is_valid = compute_score_variance(density, rule, names, eta, values)
    return jax.tree.map(lambda a, b: jnp.where(is_valid, a, b), expected, observed)


def compute_variance(density: Density, rule: Rule, mu: Scalar, values: Values) -> Scalar:
    moments = compute_moments(density, rule, lambda y: [y - mu], mu, values)
    return moments.product[0][0] - moments.mean[0] ** 2


def _sum_moments(weight: Vector, terms: list[Vector]) -> Moments:
    """Weighted sums over a chunk of nodes, leaving out those that overflowed."""
    is_usable = (weight > 0) & jnp.isfinite(weight + sum(term**2 for term in terms))
    weight, *terms = (jnp.where(is_usable, x, 0) for x in (weight, *terms))
    return Moments(
        weight.sum(),
        [(weight * term).sum() for term in terms],
        [[(weight * a * b).sum() for b in terms[: i + 1]] for i, a in enumerate(terms)],
    )


def _add_moments(a: Moments, b: Moments) -> Moments:
    return jax.tree.map(jnp.add, a, b)


def _build_zeros(sum_chunk: Callable[..., Any], *args: Scalar) -> Any:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_chunk, *args))


def _sum_points(
    density: Density,
    integrand: Integrand,
    eta: Scalar,
    values: Values,
    y: Vector,
    multiplicity: Vector | int,
) -> Moments:
    weight = jnp.exp(jax.vmap(lambda y: density.evaluate_at_eta(y, eta, values))(y))
    return _sum_moments(multiplicity * weight, jax.vmap(integrand)(y))


def _sum_counts(
    density: Density, rule: Rule, integrand: Integrand, eta: Scalar, values: Values
) -> Moments:
    """The lowest counts first, where any excess of zeros is, and then outward from mu."""
    sum_points = functools.partial(_sum_points, density, integrand, eta, values)
    if rule.highest_count == 1:
        return sum_points(jnp.arange(2, dtype=eta.dtype), 1)
    centre = lax.stop_gradient(jnp.floor(density.link.inverse(eta)))
    centre = jnp.maximum(jnp.minimum(centre, rule.highest_count), _CHUNK_SIZE)
    lowest = jnp.arange(_CHUNK_SIZE, dtype=eta.dtype)
    steps, signs = lowest[: _CHUNK_SIZE // 2], jnp.array([[1], [-1]], eta.dtype)

    def add_chunk(state: _SumState) -> _SumState:
        i, cursors, total, _ = state
        distance = jnp.abs(cursors - centre)
        half_stride = jnp.floor(jnp.clip(cursors, 0, distance) / 1024)
        half_stride *= distance > _EXACT_DISTANCE
        strides = 1 + 2 * half_stride
        y = (cursors + signs * (half_stride + strides * steps)).ravel()
        multiplicity = jnp.where(i == 0, 1, jnp.repeat(strides, len(steps)) * (y >= _CHUNK_SIZE))
        y = jnp.where(i == 0, lowest, y)
        part = sum_points(y, multiplicity * ((y >= rule.lowest_count) & (y <= rule.highest_count)))
        cursors += jnp.where(i == 0, 0, signs * strides * len(steps))
        return i + 1, cursors, _add_moments(total, part), part.mass

    def is_unfinished(state: _SumState) -> Flag:
        i, _, total, last = state
        has_more = last >= total.mass * jnp.finfo(eta.dtype).eps
        if rule.is_normalised:
            has_more |= total.mass < 1 - (1e-5 if eta.dtype == jnp.float64 else 5e-3)
        return (i < rule.max_sum_chunk_count) & (has_more | (i < 2))

    cursors = centre + (signs - 1) / 2
    start = jnp.int32(0), cursors, _build_zeros(sum_points, lowest, lowest), jnp.zeros_like(eta)
    count, _, total, _ = lax.while_loop(is_unfinished, add_chunk, start)
    unfinished_mass = jnp.where(total.mass > 10, jnp.inf, jnp.nan)
    mass = jnp.where(count < rule.max_sum_chunk_count, total.mass, unfinished_mass)
    return total._replace(mass=mass)


def _build_trapezoid_rule(chunk_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, in widths from the mode, and weights: sinh-spaced, and stretched for Cauchy tails."""
    # With 64 nodes these constants give Gumbel, logistic and Student t information to 1e-7.
    spacing = 5.6 / (chunk_count * _CHUNK_SIZE)
    t = np.arange(-2.8 + spacing / 2, 2.8, spacing).reshape(chunk_count, _CHUNK_SIZE)
    stretched, derivative = t + (t / 2.15) ** 11, 1 + 11 * t**10 / 2.15**11
    return 2.5 * np.sinh(stretched), 2.5 * spacing * np.cosh(stretched) * derivative


def map_to_real_line(interval: Interval, y: Scalar) -> Scalar:
    low, high = interval
    if math.isfinite(low):
        return jnp.log(y - low) - (jnp.log(high - y) if math.isfinite(high) else 0)
    return jnp.log(high - y) if math.isfinite(high) else y


def map_from_real_line(interval: Interval, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The response, and the log of its absolute derivative."""
    low, high = interval
    if math.isfinite(high - low):
        log_jacobian = jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x) + math.log(high - low)
        return low + (high - low) * jax.nn.sigmoid(x), log_jacobian
    if math.isfinite(low) or math.isfinite(high):
        return (low + jnp.exp(x) if math.isfinite(low) else high - jnp.exp(x)), x
    return x, jnp.zeros_like(x)


def compute_log_density(
    density: Density, interval: Interval, eta: Scalar, values: Values, x: Scalar
) -> Scalar:
    """The log density of x, the response mapped to the real line."""
    y, log_jacobian = map_from_real_line(interval, x)
    return density.evaluate_at_eta(y, eta, values) + log_jacobian


def find_mode(
    density: Density, interval: Interval, eta: Scalar, values: Values
) -> tuple[Scalar, Scalar]:
    """The mode of x and the width of its peak, by Newton steps within a trust radius."""
    eta, values = lax.stop_gradient((eta, values))
    log_density = functools.partial(compute_log_density, density, interval, eta, values)

    def iterate(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        count, x, value, width, radius, step = state
        trial = x + step
        (trial_value, first), (_, second) = jax.jvp(
            lambda x: jax.jvp(log_density, (x,), (jnp.ones_like(x),)), (trial,), (jnp.ones_like(x),)
        )
        is_better = (trial_value >= value) & jnp.isfinite(trial_value + first + second)
        radius = jnp.where(is_better, jnp.maximum(radius, 2 * jnp.abs(step)), jnp.abs(step) / 2)
        newton = jnp.nan_to_num(first / jnp.maximum(-second, jnp.abs(first) / radius))
        return (
            count + 1,
            jnp.where(is_better, trial, x),
            jnp.where(is_better, trial_value, value).astype(x.dtype),
            jnp.where(is_better & (second < 0), lax.rsqrt(-second), width).astype(x.dtype),
            radius,
            jnp.where(is_better, newton, step / 2).astype(x.dtype),
        )

    def is_unfinished(state: tuple[jax.Array, ...]) -> Flag:
        count, _, _, width, _, step = state
        is_moving = jnp.abs(step) > width * jnp.finfo(eta.dtype).eps ** 0.4
        return (count == 0) | (count < 64) & is_moving

    x = map_to_real_line(interval, density.link.inverse(eta)).astype(eta.dtype)
    x, one = jnp.where(jnp.isfinite(x), x, 0), jnp.ones_like(x)
    start: tuple[jax.Array, ...] = jnp.int32(0), x, -jnp.inf * one, one, one, 0 * one
    _, mode, _, width, _, _ = lax.while_loop(is_unfinished, iterate, start)
    return mode, width


def _integrate(
    density: Density, rule: Rule, integrand: Integrand, eta: Scalar, values: Values
) -> Moments:
    interval = cast(Interval, rule.interval)
    is_bounded = math.isfinite(interval[1] - interval[0])
    log_density = functools.partial(compute_log_density, density, interval)

    def compute_terms(x: Scalar) -> list[Scalar]:
        return [log_density(eta, values, x), *integrand(map_from_real_line(interval, x)[0])]

    def extrapolate_terms(x: Scalar) -> list[Scalar]:
        # Near 1 a proportion rounds off while mass remains; there the terms are linear in x.
        limit = -math.log(jnp.finfo(x.dtype).eps) / 2
        clipped = jnp.clip(x, -4 * limit, limit)
        return jax.tree.map(jnp.add, *jax.jvp(compute_terms, (clipped,), (x - clipped,)))

    constant_log_density = functools.partial(log_density, *lax.stop_gradient((eta, values)))
    mode, width = find_mode(density, interval, eta, values)

    ends = Ends.find(constant_log_density, mode, width) if rule.has_moving_ends else None

    def sum_chunk(nodes: Vector, weights: Vector) -> tuple[Moments, list[Scalar]]:
        x, derivative = ends.map_nodes(mode + width * nodes) if ends else (mode + width * nodes, 1)
        # Nodes without mass move to the mode, where derivatives of the result stay finite.
        threshold = constant_log_density(mode) - rule.log_density_range
        has_mass = (jax.vmap(constant_log_density)(x) > threshold) | is_bounded
        log_mass, *rest = jax.vmap(extrapolate_terms if is_bounded else compute_terms)(
            jnp.where(has_mass, x, mode)
        )
        masses = jnp.where(has_mass, width * weights * derivative * jnp.exp(log_mass), 0)
        checks = [jnp.nan_to_num(masses, posinf=0).max()]
        if ends:
            is_at_end = derivative < jnp.finfo(x.dtype).eps ** 0.45
            checks.append(_sum_moments(masses * is_at_end, rest[:1]).product[0][0])
        return _sum_moments(masses, rest), lax.stop_gradient(checks)

    def add_chunk(total: Moments, part: list[Vector]) -> tuple[Moments, list[Scalar]]:
        sums, checks = sum_chunk(*part)
        return _add_moments(total, sums), checks

    grid = [jnp.asarray(part, eta.dtype) for part in _build_trapezoid_rule(rule.chunk_count)]
    zeros = _build_zeros(sum_chunk, grid[0][0], grid[1][0])[0]
    total, checks = lax.scan(add_chunk, zeros, grid)
    largest, *at_ends = checks
    if ends:
        # A score has a pole at an end, where its variance may diverge.
        square = total.product[0][0]
        total.product[0][0] = jnp.where(at_ends[0].sum() > 1e-2 * square, jnp.inf, square)
    if rule.atoms:
        atoms = jnp.array(rule.atoms, eta.dtype)
        total = _add_moments(total, _sum_points(density, integrand, eta, values, atoms, 1))
    # The nodes spread so fast that the outermost one dominates a divergent integral.
    return total._replace(mass=jnp.where(largest.max() > 0.4 * total.mass, jnp.inf, total.mass))
