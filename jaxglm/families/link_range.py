"""A link evaluated on a grid: the domain of eta, and a numerical forward link."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.links import Link
from jaxglm.numerics.precision import eager_context

_POSITIVE = 10.0 ** (np.arange(-750, 751) / 25)
_GRID = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])


class EtaDomain(NamedTuple):
    low: float
    high: float
    # An eta well inside the range.
    reference_eta: float
    # The scale of eta, or zero if the link is scale-free (power links).
    unit: float
    # An |eta| from which the mean is at any finite limit it has.
    saturation_eta: float

    def contains(self, eta: jax.Array | np.ndarray | float) -> Any:
        return (eta > self.low) & (eta < self.high)

    @property
    def bounds(self) -> list[tuple[float, int]]:
        """Each finite end, with the sign that points inward."""
        return [(end, sign) for end, sign in ((self.low, 1), (self.high, -1)) if math.isfinite(end)]


@functools.lru_cache(maxsize=128)
def _compile_inverse(link: Link) -> jax.stages.Wrapped:
    return jax.jit(jax.vmap(lambda eta: link.inverse(eta)))


def _compute_means(link: Link, eta: np.ndarray) -> np.ndarray:
    with eager_context():
        return np.asarray(_compile_inverse(link)(eta))


def _find_run(mask: np.ndarray, index: int) -> tuple[int, int]:
    """The first and last index of the run of true values that holds `index`."""
    breaks = np.flatnonzero(~mask)
    before, after = breaks[breaks < index], breaks[breaks > index]
    return int(before.max(initial=-1)) + 1, int(after.min(initial=len(mask))) - 1


@functools.lru_cache(maxsize=128)
@np.errstate(all="ignore")
def find_eta_domain(link: Link, low_mu: float, high_mu: float) -> EtaDomain:
    """The interval of eta on which the link gives a mean within these limits."""

    def is_valid(eta: np.ndarray) -> np.ndarray:
        mu = _compute_means(link, eta)
        in_domain = (eta >= link.domain[0]) & (eta <= link.domain[1])
        return in_domain & (mu >= low_mu) & (mu <= high_mu)

    def find_bound(index: int, sign: int) -> float:
        if not 0 <= index + sign < len(_GRID):
            return sign * math.inf
        is_saturated = mu[index] == mu[index - sign] or abs(mu[index]) > 1e100
        if abs(_GRID[index]) > 30 and is_saturated:
            return sign * math.inf
        inner, outer = _GRID[index], _GRID[index + sign]
        for _ in range(4):
            finer = np.linspace(inner, outer, len(_GRID))
            first_invalid = max(int(np.argmin(is_valid(finer))), 1)
            inner, outer = finer[first_invalid - 1], finer[first_invalid]
        return float(inner) if abs(inner) > 1e-14 else 0.0

    mu, is_usable = _compute_means(link, _GRID), is_valid(_GRID)
    interior = np.flatnonzero(is_usable & (mu > low_mu + 1e-12) & (mu < high_mu - 1e-12))
    if len(interior) < 2:
        raise ValueError(f"{link!r} gives no mean between {low_mu} and {high_mu} for any eta")
    nearest = int(interior[np.argmin(np.abs(_GRID[interior] - 0.5))])
    first, last = _find_run(is_usable, nearest)
    low, high = find_bound(first, -1), find_bound(last, 1)
    margin = min(0.5, (high - low) / 2)
    reference_eta = float(np.clip(_GRID[nearest], low + margin, high - margin))

    growth = np.diff(np.log(np.abs(mu[np.searchsorted(_GRID, [1e-3, 1.0, 1e3])])))
    is_power = np.isfinite(growth).all() and abs(growth[0] - growth[1]) < 0.05 * abs(growth[0])
    is_varying = np.abs(np.diff(mu)) > 1e-12
    is_bounded = np.abs(mu[1:]) <= 2 * np.abs(mu[nearest]) + 1
    saturation_eta = np.abs(_GRID[1:][is_varying & is_bounded & is_usable[1:]]).max(initial=1)
    return EtaDomain(
        low, high, reference_eta, 0.0 if is_power else 1.0, float(min(saturation_eta, 1e7))
    )


@functools.lru_cache(maxsize=128)
@np.errstate(all="ignore")
def _build_monotone_table(link: Link, eta_domain: EtaDomain) -> tuple[np.ndarray, np.ndarray]:
    mu = _compute_means(link, _GRID)
    start = int(np.searchsorted(_GRID, eta_domain.reference_eta))
    direction = np.sign(mu[start + 1] - mu[start]) or 1
    is_monotone = (
        (direction * np.diff(mu) >= 0) & eta_domain.contains(_GRID[1:]) & (np.abs(mu[1:]) < 1e30)
    )
    first, last = _find_run(is_monotone, start)
    means, indices = np.unique(mu[first + 1 : last + 2], return_index=True)
    return means[1:-1], _GRID[first + 1 : last + 2][indices[1:-1]]


def compute_forward_link(link: Link, eta_domain: EtaDomain, mu: jax.Array) -> jax.Array:
    """Eta for a start value: approximate if the link has no forward map, NaN if out of range."""
    if link.forward:
        return link.forward(mu)
    means, etas = (
        jnp.asarray(column, mu.dtype) for column in _build_monotone_table(link, eta_domain)
    )
    return jnp.interp(mu, means, etas, left=jnp.nan, right=jnp.nan)
