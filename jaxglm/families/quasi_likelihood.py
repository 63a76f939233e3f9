"""A quasi-likelihood from a variance function: the integral of (y - t) / V(t) from y to mu."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxglm.families.density import CompositeLoglik
from jaxglm.families.family import Family
from jaxglm.families.snapshot import Role, is_immutable, take_snapshot
from jaxglm.links import Link
from jaxglm.numerics.precision import call_with_precision_rule
from jaxglm.numerics.types import Scalar

Variance = Callable[[Scalar], Scalar]
_VARIANCE_ROLE = Role("the variance function")

# The tanh-sinh rule on (0, 1), which allows a variance that vanishes at y.
_T = np.arange(-48, 49) / 12
_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_T)))
_WEIGHTS = np.pi * np.cosh(_T) * _NODES * _NODES[::-1] / 12


def _integrate(numerator: Variance, variance: Variance, y: Scalar, mu: Scalar) -> Scalar:
    fraction, weights = jnp.asarray(_NODES, mu.dtype), jnp.asarray(_WEIGHTS, mu.dtype)
    variances = jax.vmap(variance)(y * fraction[::-1] + mu * fraction)
    terms = numerator(fraction) / jnp.where(variances > 0, variances, jnp.inf)
    return (mu - y) * (weights @ terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _quasi_loglik(variance: Variance, y: Scalar, mu: Scalar) -> Scalar:
    return _integrate(lambda fraction: (y - mu) * fraction, variance, y, mu)


@functools.partial(_quasi_loglik.defjvp, symbolic_zeros=True)
def _quasi_loglik_jvp(variance: Variance, primals: Any, tangents: Any) -> tuple[Scalar, Scalar]:
    (y, mu), (dy, dmu) = primals, tangents
    tangent = jnp.zeros_like(mu)
    if not isinstance(dmu, SymbolicZero):
        tangent += (y - mu) / variance(mu) * dmu
    if not isinstance(dy, SymbolicZero):
        tangent += _integrate(jnp.ones_like, variance, y, mu) * dy
    return _quasi_loglik(variance, y, mu), tangent


@dataclass(frozen=True)
class _QuasiLikelihood(CompositeLoglik):
    variance: Variance
    infers_support: bool = field(compare=False)

    @property
    def is_snapshot(self) -> bool:
        return is_immutable(self.variance)

    def take_snapshot(self) -> dict[str, Any]:
        variance = take_snapshot(self.variance, _VARIANCE_ROLE)
        support = {"support_name": _infer_support(variance)} if self.infers_support else {}
        return {"loglik": _QuasiLikelihood(variance, self.infers_support), **support}

    def __call__(self, y: Scalar, mu: Scalar, dispersion: Scalar) -> Scalar:
        return _quasi_loglik(self.variance, y, mu) / dispersion


@functools.lru_cache(maxsize=128)
def _infer_support(variance: Variance) -> str:
    probed = call_with_precision_rule(jax.jit(jax.vmap(variance)), np.array([-1.0, 0.0, 0.5, 1.0]))
    if not probed[2] > 0:
        raise ValueError(
            f"the variance function must be positive, but at mu = 0.5 it is {probed[2]}"
        )
    if np.all(probed > 0):
        return "real"
    return "nonnegative" if probed[3] > 0 else "binary"


def quasi(variance: Variance, link: Link | str = "identity", support: str | None = None) -> Family:
    """The quasi-likelihood with variance `dispersion * variance(mu)`.

    Args:
        variance: The variance function of mu, written with `jax.numpy`.
        link: A `Link` or its name.
        support: The name of the set of valid responses, as in `Family`. By default it is `"real"`,
            `"nonnegative"` or `"binary"`, according to where `variance` is positive.

    Returns:
        A family. A fit's log-likelihood, AIC and BIC are NaN.

    Raises:
        TypeError: If `variance` is not callable.
        ValueError: If `support` is not given and `variance(0.5)` is not positive.
    """
    if not callable(variance):
        raise TypeError(f"variance must be a function, such as lambda mu: mu**2, not {variance!r}")
    loglik = _QuasiLikelihood(variance, infers_support=not support)
    support = support or _infer_support(take_snapshot(variance, _VARIANCE_ROLE))
    return Family(loglik, link, support, {"dispersion": 1.0}, name="quasi", complete=False)
