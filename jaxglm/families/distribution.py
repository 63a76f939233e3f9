"""Random draws and tail probabilities, from nothing but a log density and its measure."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp, ndtri

from jaxglm.families.expectation import Rule, map_from_real_line, map_to_real_line
from jaxglm.families.outward_sums import Integrand, Panel, find_quantile, integrate_outward

# The lowest counts are point masses, so an excess of them is found however far away the rest is.
_ATOM_COUNT = 8
# With no more possible counts than this, as for classes, all are point masses.
_MAX_LISTED_COUNT = 32


class LogProbabilities(NamedTuple):
    """Of a response below, equal to and above each y."""

    below: jax.Array
    at: jax.Array
    above: jax.Array

    def censor(self, loglik: jax.Array) -> "LogProbabilities":
        """Those of the tail whose log probability is `loglik`; NaN if neither tail's is."""
        left, right = (
            jnp.fmin(jnp.abs(tail - loglik), jnp.abs(jnp.logaddexp(tail, self.at) - loglik))
            for tail in (self.below, self.above)
        )
        rest = jnp.log(-jnp.expm1(loglik))
        below, above = (
            jnp.where(left < right, -jnp.inf, rest),
            jnp.where(left < right, rest, -jnp.inf),
        )
        is_tail = jnp.fmin(left, right) < 1e-2 * (1 - loglik)
        return LogProbabilities(below, jnp.where(is_tail, loglik, jnp.nan), above)

    def compute_normal_score(self, uniforms: jax.Array) -> jax.Array:
        """The normal quantile of P(below) + `uniforms` P(at), which is accurate in both tails."""
        lower = jnp.logaddexp(self.below, self.at + jnp.log(uniforms))
        upper = jnp.logaddexp(self.above, self.at + jnp.log1p(-uniforms))
        log_tail = jnp.minimum(lower, upper)
        # Where the tail underflows, iterate its asymptotic form.
        squared = -2 * log_tail
        for _ in range(3):
            squared = -2 * log_tail - jnp.log(2 * math.pi * squared) - 2 / squared
        is_far = (log_tail < 0.9 * math.log(jnp.finfo(lower.dtype).tiny)) & (log_tail > -jnp.inf)
        distance = jnp.where(is_far, jnp.sqrt(squared), -ndtri(jnp.exp(log_tail)))
        return jnp.where(lower < upper, -distance, distance)


class Distribution:
    """The distributions of some observations, which lie along the last axis of every array.

    Results are NaN where the total mass is infinite, or is not one although `rule` says that it is.
    """

    def __init__(
        self,
        compute_log_density: Callable[[jax.Array], jax.Array],
        rule: Rule,
        centre: jax.Array,
        highest_count: jax.Array | float,
    ) -> None:
        """`compute_log_density` accepts leading axes. `centre` is a y near the bulk of the mass."""
        self._function, self._rule, self._highest_count = compute_log_density, rule, highest_count
        self._is_listed = rule.highest_count < _MAX_LISTED_COUNT
        atom_count = int(rule.highest_count) + 1 if self._is_listed else _ATOM_COUNT
        atoms = rule.atoms if rule.interval else range(atom_count)
        self._atoms = jnp.array(list(atoms), centre.dtype)[:, None] + jnp.zeros_like(centre)
        self._log_atoms = self._evaluate(self._atoms)
        if rule.interval:
            centre = map_to_real_line(rule.interval, centre)
            self._centre = jnp.where(jnp.isfinite(centre), centre, 0)
            self._step = jnp.full_like(centre, 1 / 16)
            self._integrand = Integrand(self._build_log_density(rule.interval), None)
        else:
            centre = jnp.floor(
                jnp.clip(centre, _ATOM_COUNT, jnp.maximum(highest_count, _ATOM_COUNT))
            )
            self._centre = jnp.where(self._evaluate(centre) > -jnp.inf, centre, _ATOM_COUNT)
            self._step = jnp.sqrt(self._centre) / 8
            count_range = _ATOM_COUNT, jnp.asarray(highest_count, centre.dtype)
            self._integrand = Integrand(lambda y: self._evaluate(y, _ATOM_COUNT), count_range)

    def _evaluate(self, y: jax.Array, lowest_count: int = 0) -> jax.Array:
        result = self._function(y)
        is_possible = result < jnp.inf
        if not self._rule.interval:
            lowest_count = max(lowest_count, self._rule.lowest_count)
            is_possible &= (y >= lowest_count) & (y <= self._highest_count)
        return jnp.where(is_possible, result, -jnp.inf)

    def _build_log_density(self, interval: tuple[float, float]) -> Callable[..., jax.Array]:
        """The log density of x, which is y mapped to the real line."""

        def compute_exactly(x: jax.Array) -> jax.Array:
            y, log_jacobian = map_from_real_line(interval, x)
            return self._evaluate(y) + log_jacobian

        if not any(map(math.isfinite, interval)):
            return self._evaluate
        # Beyond these limits y rounds to an end of its range. The log density is linear there.
        limits = jnp.finfo(self._centre.dtype)
        low, high = 0.8 * math.log(limits.tiny), -0.8 * math.log(limits.tiny)
        if math.isfinite(interval[1] - interval[0]):
            high = -math.log(limits.eps) / 2
        ends = jnp.array([[low, high], [low + 1, high - 1]], limits.dtype)[..., None]
        outer, inner = compute_exactly(ends + jnp.zeros_like(self._centre))
        slopes = jnp.where(outer > -jnp.inf, outer - inner, 0)

        def compute_log_density(x: jax.Array) -> jax.Array:
            clipped = jnp.clip(x, low, high)
            change = jnp.abs(x - clipped) * jnp.where(x < low, slopes[0], slopes[1])
            return jnp.where(jnp.isfinite(x), compute_exactly(clipped) + change, -jnp.inf)

        return compute_log_density

    def _integrate(
        self, starts: list[jax.Array], signs: list[jax.Array | int], uniforms: jax.Array
    ) -> tuple[jax.Array, Panel]:
        """The log mass below the centre, that from the centre up, and that beyond each start."""
        x = jnp.stack([self._centre, self._centre, *starts])
        step = jnp.stack([sign * self._step for sign in (-1, 1, *signs)])
        if self._is_listed:
            return jnp.full_like(x, -jnp.inf), Panel(x + 0 * uniforms, step + 0 * uniforms)
        if not self._rule.interval:
            x += jnp.sign(step).at[1].set(0)
        elif self._rule.atoms:
            # A point mass within the range must not be a node.
            x += jnp.sign(step) * 8 * jnp.finfo(x.dtype).eps * (1 + jnp.abs(x))
        return integrate_outward(self._integrand, Panel(x, step), uniforms)

    def _compute_log_total(self, log_masses: jax.Array) -> jax.Array:
        log_total = logsumexp(jnp.concatenate([log_masses[:2], self._log_atoms]), 0)
        tolerance = 1e-3 if log_total.dtype == jnp.float64 else 3e-2
        is_valid = jnp.abs(log_total) < (tolerance if self._rule.is_normalised else jnp.inf)
        return jnp.where(is_valid, log_total, jnp.nan)

    def draw(self, uniforms: jax.Array) -> jax.Array:
        """(draws, observations) responses from (3, draws, observations) uniforms."""
        per_side = jnp.stack([uniforms[0], uniforms[0]], 1)
        log_masses, panels = self._integrate([], [], per_side)
        log_total = self._compute_log_total(log_masses)
        shares = jnp.exp(jnp.concatenate([self._log_atoms, log_masses]) - log_total)
        cumulative = jnp.cumsum(shares, 0)
        part = (cumulative[:-1, None] <= uniforms[1] * cumulative[-1]).sum(0)
        atom_count = len(self._atoms)
        panel = Panel(*(jnp.where(part > atom_count, x[:, 1], x[:, 0]) for x in panels))
        y = panel.start
        if not self._is_listed:
            y = find_quantile(self._integrand, panel, uniforms[2])
        if interval := self._rule.interval:
            # A draw that rounds to an end of an open range would be invalid data.
            limits = jnp.finfo(y.dtype)
            low, high = (
                max(abs(end) * limits.eps, limits.tiny) if math.isfinite(end) else 0
                for end in interval
            )
            y = jnp.clip(map_from_real_line(interval, y)[0], interval[0] + low, interval[1] - high)
        for index, atom in enumerate(self._atoms):
            y = jnp.where(part == index, atom, y)
        return jnp.where(jnp.isnan(log_total), jnp.nan, y)

    def compute_log_probabilities(self, y: jax.Array) -> LogProbabilities:
        x, log_at = y, self._evaluate(y, len(self._atoms))
        if interval := self._rule.interval:
            x = map_to_real_line(interval, jnp.clip(y, *interval))
            log_at = jnp.full_like(y, -jnp.inf)
        is_upper = x >= self._centre
        no_draws = jnp.zeros((0, 3, len(y)), y.dtype)
        log_masses, _ = self._integrate([x], [jnp.where(is_upper, 1, -1)], no_draws)
        log_total = self._compute_log_total(log_masses)
        # The tail beyond y is integrated directly, and the rest is found by subtraction.
        shares = jnp.exp(log_masses - log_total)
        rest = shares[0] + shares[1] - shares[2] - jnp.exp(log_at - log_total)
        log_rest, log_tail = jnp.log(jnp.maximum(rest, 0)), log_masses[2] - log_total

        def add_atoms(log_share: jax.Array, is_included: jax.Array) -> jax.Array:
            log_atoms = jnp.where(is_included, self._log_atoms - log_total, -jnp.inf)
            return logsumexp(jnp.concatenate([log_share[None], log_atoms]), 0)

        return LogProbabilities(
            add_atoms(jnp.where(is_upper, log_rest, log_tail), self._atoms < y),
            add_atoms(log_at - log_total, self._atoms == y),
            add_atoms(jnp.where(is_upper, log_tail, log_rest), self._atoms > y),
        )
