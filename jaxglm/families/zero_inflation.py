"""Count families with a probability of their own for zeros: zero-inflated and hurdle models."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxglm.families.density import DISPERSION, CompositeLoglik, Density
from jaxglm.families.family import Family
from jaxglm.families.names import resolve
from jaxglm.families.parameter import Parameter
from jaxglm.numerics.types import Scalar

_NAME = "zero_probability"


@dataclass(frozen=True)
class _ZeroModifiedLoglik(CompositeLoglik):
    base: Density
    # Takes y, the probability, and the base's log-likelihood as a function of y.
    combine: Callable[..., Scalar]

    @property
    def is_snapshot(self) -> bool:
        return self.base.is_snapshot

    @property
    def constants(self) -> tuple[float, ...]:
        return getattr(self.base.loglik, "constants", ())

    @property
    def __signature__(self) -> inspect.Signature:
        response, *others = inspect.signature(self.base.loglik).parameters.values()
        others = [
            x.replace(kind=x.KEYWORD_ONLY)
            for x in others
            if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        added = inspect.Parameter(_NAME, inspect.Parameter.KEYWORD_ONLY)
        return inspect.Signature([response, *others, added])

    def take_snapshot(self) -> dict[str, Any]:
        return {"loglik": _ZeroModifiedLoglik(self.base.take_snapshot(), self.combine)}

    def __call__(self, y: Scalar, *, zero_probability: Scalar, **values: Scalar) -> Scalar:
        return self.combine(y, zero_probability, lambda y: self.base.loglik(y, **values))


def _inflate_zeros(y: Scalar, probability: Scalar, loglik: Callable[[Scalar], Scalar]) -> Scalar:
    count = jnp.log1p(-probability) + loglik(y)
    # Other rows get a finite stand-in, so that the branch not taken has finite derivatives.
    mixture = jnp.logaddexp(jnp.log(probability), jnp.where(y == 0, count, 0))
    return jnp.where(y == 0, mixture, count)


def _replace_zeros(y: Scalar, probability: Scalar, loglik: Callable[[Scalar], Scalar]) -> Scalar:
    zero, one, two = (loglik(jnp.full_like(y, count)) for count in range(3))
    # Where almost all the mass is at zero, one minus that would cancel or underflow.
    is_tiny = (two - one < math.log(jnp.finfo(zero.dtype).eps) / 3) & (zero > -0.1)
    log_positive = jnp.log(-jnp.expm1(jnp.where(is_tiny, -1, zero)))
    truncated = loglik(y) - jnp.where(
        is_tiny, one + jnp.exp(jnp.minimum(two - one, 0)), log_positive
    )
    return jnp.where(y == 0, jnp.log(probability), jnp.log1p(-probability) + truncated)


def zero_inflated(family: Family | str = "poisson", zero_probability: Any = None) -> Family:
    """A count that is zero with probability `zero_probability`, and otherwise from `family`.

    `mu` is that of `family`. `predict` gives the mean of the mixture.

    Args:
        family: A count family with a full density, or its name. Its fixed parameters stay fixed.
        zero_probability: A number between 0 and 1, or a per-model array. `None` estimates it.

    Returns:
        A family for counts with an excess of zeros.

    Raises:
        ValueError: If `family` is not a density on counts, or has a `zero_probability` already.
    """
    return _modify_zeros("zero_inflated", _inflate_zeros, family, zero_probability)


def hurdle(family: Family | str = "poisson", zero_probability: Any = None) -> Family:
    """A count that is zero with probability `zero_probability`, and otherwise positive.

    Positive counts are from `family` without its zeros, and `mu` is that of `family` with them.
    `predict` gives the mean of the whole model.

    Args:
        family: A count family with a full density, or its name. Its fixed parameters stay fixed.
        zero_probability: A number between 0 and 1, or a per-model array. `None` estimates it.

    Returns:
        A family for counts with an excess or a deficit of zeros.

    Raises:
        ValueError: If `family` is not a density on counts, or has a `zero_probability` already.
    """
    return _modify_zeros("hurdle", _replace_zeros, family, zero_probability)


def _modify_zeros(
    name: str, combine: Callable[..., Scalar], family: Family | str, zero_probability: Any
) -> Family:
    # A user's family is not resolved, since each fit takes its own snapshot.
    family = family if isinstance(family, Family) else resolve(family)
    base = dataclasses.replace(family.density, predictors=())
    if family.support != "count" or not base.complete or DISPERSION in family.params:
        raise ValueError(
            f"{name} needs a family with a full density on counts, such as poisson or "
            f"negative_binomial, not {family!r}"
        )
    if _NAME in base.argument_names:
        raise ValueError(f"{family!r} has a {_NAME} already")
    density = dataclasses.replace(
        base,
        loglik=_ZeroModifiedLoglik(base, combine),
        named_parameters=(*base.named_parameters, (_NAME, Parameter(0.3, "logit"))),
        name=f"{name}_{base.name}",
        mean=None,
    )
    return family.replace_density(density).fix(zero_probability=zero_probability)
