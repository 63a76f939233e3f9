"""Responses that are one of K classes, whose log-likelihood takes K - 1 linear predictors."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.families.density import MEANS, CompositeLoglik, Density, get_arguments
from jaxglm.families.family import Family
from jaxglm.families.parameter import Parameter
from jaxglm.families.snapshot import FunctionSnapshot, Role, is_immutable
from jaxglm.links import Link, is_built_in, logit
from jaxglm.numerics.control import share_partials
from jaxglm.numerics.types import Scalar

# The Hessian has a traced entry for each pair of classes, so compilation grows as their square.
MAX_CLASS_COUNT = 32
_PROVIDED = ("eta", "link", *MEANS)


@dataclass(frozen=True)
class _ScalarLoglik(CompositeLoglik):
    """`function`, with a scalar argument for each of its linear predictors."""

    function: Callable[..., Scalar]
    link: Link
    is_ordered: bool
    # The thresholds, or the predictors after the first.
    names: tuple[str, ...]
    parameter_names: tuple[str, ...]

    @property
    def is_snapshot(self) -> bool:
        return is_immutable(self.function) and is_built_in(self.link)

    def take_snapshot(self) -> dict[str, Any]:
        role = Role("the log-likelihood", has_keywords=True, always_passed=self.parameter_names)
        return {"loglik": self if self.is_snapshot else FunctionSnapshot(self, role)}

    @property
    def __signature__(self) -> inspect.Signature:
        response, *others = inspect.signature(self.function).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        known = get_arguments(self.function).keys() - set(_PROVIDED)
        others = [x.replace(kind=kind) for x in others if x.name in known]
        added = [inspect.Parameter(name, kind) for name in ("eta", *self.names)]
        return inspect.Signature([response, *added, *others])

    def __call__(self, y: Scalar, *, eta: Scalar, **values: Scalar) -> Scalar:
        others = [values.pop(name) for name in self.names]
        etas = tuple(x - eta for x in others) if self.is_ordered else (eta, *others)
        arguments, link = get_arguments(self.function), self.link
        provided: dict[str, Any] = {"eta": etas, "link": link}
        for name, function in zip(MEANS, (link.inverse, link.log_mu, link.log1m_mu), strict=True):
            provided[name] = tuple(map(function, etas)) if name in arguments else None
        values |= {name: x for name, x in provided.items() if name in arguments}
        return self.function(y, **values)


def unbind_classes(density: Density) -> Density:
    """The density as it was defined, for any number of classes."""
    if not density.class_count:
        return density
    scalar: Any = getattr(density.loglik, "source", density.loglik)
    named = tuple(entry for entry in density.named_parameters if entry[0] not in scalar.names)
    return dataclasses.replace(
        density, loglik=scalar.function, named_parameters=named, class_count=0, predictors=()
    )


def bind_classes(density: Density, class_count: int, column_count: int) -> Density:
    """The density for `class_count` classes, with mu's design of `column_count` columns."""
    density, is_ordered = unbind_classes(density), density.support_name == "ordered"
    if is_ordered:
        starts = {f"threshold_{i}": math.log(i / (class_count - i)) for i in range(1, class_count)}
    else:
        last = class_count - (density.support_name == "categorical")
        starts = {f"eta_{index}": 0.0 for index in range(2, last + 1)}
    names = tuple(starts)
    added = tuple((name, Parameter(start, "identity")) for name, start in starts.items())
    return dataclasses.replace(
        density,
        loglik=_ScalarLoglik(
            density.loglik, density.link, is_ordered, names, tuple(density.parameters)
        ),
        named_parameters=(*added, *density.named_parameters),
        class_count=class_count,
        predictors=tuple((x, 0, column_count) for x in ("mu", *(() if is_ordered else names))),
    ).take_snapshot()


def _select(index: Scalar, values: tuple[Scalar, ...] | list[Scalar]) -> Scalar:
    """`values[index]`, with an index outside the range taken as the last."""
    result = values[-1]
    for position, value in enumerate(values[:-1]):
        result = jnp.where(index == position, value, result)
    return result


def _softmax(y: Scalar, eta: tuple[Scalar, ...]) -> Scalar:
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, eta))
    total = functools.reduce(jnp.add, [jnp.exp(x - largest) for x in eta])
    return jnp.where(y < len(eta), _select(y, eta) - largest - jnp.log(total), -jnp.inf)


def _multinomial(y: Scalar, eta: tuple[Scalar, ...]) -> Scalar:
    return _softmax(y, (jnp.zeros_like(eta[0]), *eta))


def _ordinal(y: Scalar, eta: tuple[Scalar, ...], link: Link) -> Scalar:
    def compute_interval(y: Scalar, lower: Scalar, upper: Scalar) -> Scalar:
        log_upper = link.log_mu(upper)
        between = log_upper + jnp.log(-jnp.expm1(link.log_mu(lower) - log_upper))
        return jnp.where(y == 0, log_upper, jnp.where(y < len(eta), between, link.log1m_mu(lower)))

    # The first and last classes get a finite stand-in for the limit that they lack.
    lower, upper = _select(y, (eta[0] - 1, *eta)), _select(y, (*eta, eta[-1] + 1))
    loglik = share_partials(compute_interval)(lax.stop_gradient(y), lower, upper)
    return jnp.where(y <= len(eta), loglik, -jnp.inf)


def _build_family(
    loglik: Callable[..., Scalar], link: Link | str, support: str, name: str, classes: Any
) -> Family:
    family = Family(loglik, link, support, name=name)
    if classes is None:
        return family
    labels = () if isinstance(classes, str | set) or not np.iterable(classes) else tuple(classes)
    labels = tuple(x.item() if hasattr(x, "item") else x for x in labels)
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise ValueError(f"classes must list at least two distinct labels, not {classes!r}")
    return family.replace_density(dataclasses.replace(family.density, classes=labels))


def multinomial(classes: Sequence[Any] | None = None) -> Family:
    """The multinomial logit model, in which each class has log odds against the first.

    Args:
        classes: The labels, with the reference first. By default those in y, in the order of its
            categories or else sorted. Required if y is traced.

    Returns:
        A family for class labels. A fit's `coef` is `(..., K - 1, p)` for K classes, its `classes`
        lists the labels, and `predict` gives their probabilities, `(..., n, K)`.

    Raises:
        ValueError: If `classes` does not list at least two distinct labels.
    """
    return _build_family(_multinomial, logit, "categorical", "multinomial", classes)


def build_softmax_family() -> Family:
    """`multinomial` with a predictor for every class, so that a penalty treats them alike."""
    return Family(_softmax, logit, "exchangeable", name="multinomial")


def ordinal(link: Link | str = "logit", classes: Sequence[Any] | None = None) -> Family:
    """The cumulative link model: P(y <= k) is the inverse link of `threshold_k - eta`.

    Args:
        link: A `Link` or its name, whose inverse is an increasing distribution function.
        classes: The labels, from lowest to highest. By default those in y, in the order of its
            categories or of their values. Required if y is traced, or is text without an order.

    Returns:
        A family for integers or ordered labels. The thresholds replace an intercept. A fit's
        `params["thresholds"]` is `(..., K - 1)` for K classes, its `classes` lists the labels, and
        `predict` gives their probabilities, `(..., n, K)`.

    Raises:
        ValueError: If `classes` does not list at least two distinct labels.
    """
    return _build_family(_ordinal, link, "ordered", "ordinal", classes)
