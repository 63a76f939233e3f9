"""An auxiliary parameter of a distribution, with its linear predictor and link."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm import links
from jaxglm.numerics.precision import call_with_precision_rule, eager_context, get_namespace
from jaxglm.numerics.types import BatchArray
from jaxglm.runtime.compilation import jit_bounded


@dataclass(frozen=True, init=False)
class Parameter:
    """An entry of a family's `params`, estimated on the scale of its link.

    The arguments are its attributes.

    Args:
        start: The start value, on the parameter's own scale.
        link: A `Link` or its name: `"log"` for a positive parameter, `"logit"` for a probability
            and `"identity"` for any real number. A `Link` needs an exact `forward`.

    Raises:
        TypeError: If `link` is not a `Link` or a string.
        ValueError: If `link` is unknown or has no `forward`.
    """

    start: float
    link: links.Link

    def __init__(self, start: float, link: links.Link | str = "log") -> None:
        object.__setattr__(self, "start", float(start))
        object.__setattr__(self, "link", links.resolve(link))
        if self.link.forward is None:
            raise ValueError("a parameter's Link needs forward=, the exact inverse of inverse=")

    @property
    def is_positive(self) -> bool:
        """Internal: whether the link is the logarithm, which NumPy evaluates without compiling."""
        return self.link is links.log

    @property
    def has_valid_start(self) -> bool:
        """Internal: whether `start` has a finite eta."""
        return _has_valid_start(self)

    @property
    def rule(self) -> str:
        """Internal: the valid values, for error messages."""
        return "positive" if self.is_positive else f"inside the range of its {self.link.name} link"

    def compute_eta(self, value: Any) -> jax.Array:
        """Internal: the linear predictor of a value."""
        assert self.link.forward is not None
        return self.link.forward(value)

    def compute_derivative(self, value: jax.Array) -> jax.Array:
        """Internal: the derivative of the value in eta."""
        return 1 / jax.jvp(self.compute_eta, (value,), (jnp.ones_like(value),))[1]

    def compute_value(self, eta: jax.Array) -> jax.Array:
        """Internal: the value, or NaN outside the link's domain."""
        (low, high), value = self.link.domain, self.link.inverse(eta)
        if (low, high) == (-math.inf, math.inf):
            return value
        return jnp.where((eta >= low) & (eta <= high), value, jnp.nan)

    def compute_interior_value(self, eta: jax.Array) -> jax.Array:
        """Internal: `compute_value`, kept far enough from its limits to have finite derivatives."""
        value, limits = self.compute_value(eta), jnp.finfo(eta.dtype)
        if self.link is links.identity or self.link.domain != (-math.inf, math.inf):
            return value
        with eager_context():
            ends: Any = [float(self.link.inverse(jnp.asarray(x))) for x in (-1e30, 1e30)]
        smallest = float(limits.tiny) ** (1 / 3)
        ends = np.clip(np.sort(np.asarray(ends, float)), -1 / smallest, 1 / smallest)
        margins = np.maximum(np.abs(ends) * float(limits.eps), smallest)
        return jnp.clip(value, *map(float, ends + margins * [1, -1]))

    def convert_eta(self, eta: Any) -> tuple[BatchArray, BatchArray]:
        """Internal: the values and their derivatives in eta, under the precision rule."""
        if self.is_positive:
            return (get_namespace(eta).exp(eta),) * 2
        if self.link is links.identity:
            return eta, get_namespace(eta).ones_like(eta)
        return call_with_precision_rule(lambda eta: _convert_eta(self, eta), eta)

    def contains(self, value: Any) -> BatchArray:
        """Internal: whether each value is valid, which it may be at a limit."""
        if self.is_positive:
            return value > 0
        return call_with_precision_rule(lambda value: _contains(self, value), value)

    def is_at_limit(self, value: Any) -> BatchArray:
        """Internal: whether each value has an infinite eta."""
        if self.is_positive:
            return value == math.inf
        return abs(call_with_precision_rule(jnp.vectorize(self.compute_eta), value)) == math.inf

    def list_nearby_values(self, factors: Any) -> np.ndarray:
        """Internal: the start value, with its eta moved by up to the log of each factor."""
        if self.is_positive:
            return self.start * np.asarray(factors)
        eta = call_with_precision_rule(self.compute_eta, self.start)
        (low, high), derivative = self.link.domain, float(self.convert_eta(eta)[1])
        # A short move keeps the value's sign, and stays clear of a pole of the link.
        length = min(1, (eta - low) / 2, (high - eta) / 2, abs(self.start / derivative) or 1)
        shift = np.log(factors) * length
        return np.asarray(self.convert_eta(eta + shift)[0])


@functools.lru_cache(maxsize=256)
def _has_valid_start(parameter: Parameter) -> bool:
    if parameter.link is links.identity:
        return math.isfinite(parameter.start)
    return bool(parameter.contains(parameter.start) and not parameter.is_at_limit(parameter.start))


@jit_bounded(1)
def _convert_eta(parameter: Parameter, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(jnp.vectorize(parameter.compute_value), (eta,), (jnp.ones_like(eta),))


@jit_bounded(1)
def _contains(parameter: Parameter, value: jax.Array) -> jax.Array:
    eta = jnp.vectorize(parameter.compute_eta)(value)
    # This also rejects a `forward` that is not the inverse.
    return jnp.isclose(jnp.vectorize(parameter.compute_value)(eta), value, 1e-5, 1e-7)
