"""A support whose ends depend on mu or on a parameter, as a generalized Pareto's does."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.families.density import Density
from jaxglm.numerics.types import Scalar, Vector

# An end is sought within sinh(this) widths of the mode.
_SEARCH_LIMIT = 7.0


@dataclass(frozen=True)
class _GuardedLoglik:
    loglik: Callable[..., Scalar]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.loglik)

    def __call__(self, y: Scalar, **values: Scalar) -> Scalar:
        result = self.loglik(y, **values)
        return result * jnp.where(result > -jnp.inf, 1, jnp.nan)


def guard_support(density: Density) -> Density:
    """The density with NaN derivatives outside its support, where `jnp.where` would give zero.

    A solver would otherwise ignore such a row, and converge to a point of zero likelihood.
    """
    return dataclasses.replace(density, loglik=_GuardedLoglik(density.loglik))


class Ends(NamedTuple):
    """A map from the real line to a range. It is the identity many widths inside the range."""

    low: Scalar
    high: Scalar
    width: Scalar

    @classmethod
    def find(cls, log_density: Callable[[Scalar], Scalar], mode: Scalar, width: Scalar) -> "Ends":
        """The last points with a density on each side of `mode`, by bisection."""
        signs = jnp.array([-1, 1], mode.dtype)

        def bisect(index: jax.Array, inside: Vector) -> Vector:
            trial = inside + _SEARCH_LIMIT * 0.5 ** (index + 1).astype(mode.dtype)
            is_inside = jax.vmap(log_density)(mode + signs * width * jnp.sinh(trial)) > -jnp.inf
            return jnp.where(is_inside, trial, inside)

        inside = lax.fori_loop(0, jnp.finfo(mode.dtype).nmant, bisect, 0 * signs)
        low, high = mode + signs * width * jnp.sinh(inside)
        return cls(low, high, width)

    def map_nodes(self, t: Vector) -> tuple[Vector, Vector]:
        """The points, which approach each end exponentially, and their derivatives in `t`."""
        below, above = (self.low - t) / self.width, (t - self.high) / self.width
        margins = jax.nn.softplus(-jnp.abs(below)) - jax.nn.softplus(-jnp.abs(above))
        x = jnp.clip(t, self.low, self.high) + self.width * margins
        derivative = jax.nn.sigmoid(-below) * jax.nn.sigmoid(-above) * -jnp.expm1(below + above)
        return x, derivative
