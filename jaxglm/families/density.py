"""A log-likelihood function, and how to call it."""

import abc
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxglm.families.parameter import Parameter
from jaxglm.families.snapshot import Role, is_immutable, take_snapshot
from jaxglm.families.support import CLASS_SUPPORTS, SUPPORTS, Support
from jaxglm.links import Link, is_built_in
from jaxglm.numerics.types import Scalar

DISPERSION = "dispersion"
MEANS = ("mu", "log_mu", "log1m_mu")

# One observation's parameters and aux data, by name.
Values = dict[str, Any]


def get_arguments(loglik: Callable[..., Scalar], first: int = 1) -> dict[str, bool]:
    """The names that `loglik` takes from index `first` on, and whether each is required."""
    arguments = list(inspect.signature(loglik).parameters.values())[first:]
    return {
        argument.name: argument.default is argument.empty
        for argument in arguments
        if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
    }


def _take_link_snapshot(link: Link) -> Link:
    if is_built_in(link):
        return link
    maps = (take_snapshot(function, Role("the link")) for function in link.maps)
    return Link(*maps, tuple(link.domain), link.name)  # type: ignore[call-arg,arg-type]


class CompositeLoglik(abc.ABC):
    """A log-likelihood of jaxglm's that calls a user's function."""

    @abc.abstractmethod
    def take_snapshot(self) -> dict[str, Any]:
        """The fields of `Density` to replace, with a snapshot of that function."""

    @property
    @abc.abstractmethod
    def is_snapshot(self) -> bool: ...


@dataclass(frozen=True)
class Density:
    """The hashable part of a family, on which compiled code is keyed."""

    loglik: Callable[..., Scalar]
    link: Link
    support_name: str
    named_parameters: tuple[tuple[str, Parameter], ...]
    name: str
    complete: bool
    mean: Callable[..., Scalar] | None = None
    # Rows of a fit's aux that show the probe something that generic values do not.
    aux_hints: tuple[tuple[tuple[str, float], ...], ...] = ()
    # In a fit with several predictors: for mu and each other, its name and its range of columns.
    predictors: tuple[tuple[str, int, int], ...] = ()
    # In a fit to classes, their number. `loglik` then has a parameter for each further predictor.
    class_count: int = 0
    # The labels of the classes, if the family was given them.
    classes: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if not callable(self.loglik):
            raise TypeError(f"loglik must be a function of y and mu, not {self.loglik!r}")
        if self.support_name not in SUPPORTS:
            names = ", ".join(list(SUPPORTS)[:-1])
            raise ValueError(f"unknown support {self.support_name!r}; choose from {names}")
        for key, parameter in self.named_parameters:
            if key in MEANS or key not in self.argument_names:
                raise ValueError(
                    f"params names {key!r}, which is not a parameter of loglik; "
                    f"after y it takes {list(get_arguments(self.loglik))}"
                )
            if key == DISPERSION and not parameter.is_positive:
                raise ValueError(f"{key!r} must have the log link, not {parameter.link!r}")
            if not parameter.has_valid_start:
                raise ValueError(
                    f"the start value of {key!r} must be {parameter.rule}, not {parameter.start}"
                    + "; for another range use Parameter(start, link)" * parameter.is_positive
                )
        if self.mean is not None:
            self._check_mean()

    def _check_mean(self) -> None:
        if not callable(self.mean):
            raise TypeError(f"mean must be a function of mu and the parameters, not {self.mean!r}")
        known_names = {*MEANS, *get_arguments(self.loglik)}
        for name, is_required in get_arguments(self.mean, 0).items():
            if is_required and name not in known_names:
                raise ValueError(
                    f"mean takes an unknown argument {name!r}: each must be mu, log_mu, log1m_mu "
                    "or an argument of loglik after y"
                )

    @functools.cached_property
    def is_snapshot(self) -> bool:
        """Whether no change to Python state can alter what the functions compute."""
        if self.has_classes and not self.class_count:
            # Its log-likelihood cannot be traced until a fit gives the number of classes.
            return True
        links = [self.link, *(parameter.link for _, parameter in self.named_parameters)]
        maps = [function for link in links if not is_built_in(link) for function in link.maps]
        functions = (self.loglik, self.mean, *maps)
        return all(
            f.is_snapshot if isinstance(f, CompositeLoglik) else is_immutable(f) for f in functions
        )

    def take_snapshot(self) -> "Density":
        """The density with the user's functions as they are now."""
        if self.is_snapshot:
            return self
        params = tuple(self.parameters)
        named = tuple(
            (name, Parameter(parameter.start, _take_link_snapshot(parameter.link)))
            for name, parameter in self.named_parameters
        )
        role = Role("the log-likelihood", has_keywords=True, always_passed=(*MEANS, *params))
        mean_role = Role("the mean function", False, True, role.always_passed, params)
        changes: dict[str, Any] = {
            "link": _take_link_snapshot(self.link),
            "named_parameters": named,
        }
        changes["mean"] = take_snapshot(self.mean, mean_role)
        if isinstance(self.loglik, CompositeLoglik):
            changes |= self.loglik.take_snapshot()
        else:
            changes["loglik"] = take_snapshot(self.loglik, role)
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def has_classes(self) -> bool:
        return self.support_name in CLASS_SUPPORTS

    @functools.cached_property
    def class_parameter_count(self) -> int:
        """How many of the first parameters are thresholds, or predictors of classes."""
        return max(self.class_count - 1 - (self.support_name == "categorical"), 0)

    @functools.cached_property
    def threshold_count(self) -> int:
        return self.class_parameter_count * (self.support_name == "ordered")

    @functools.cached_property
    def varying_names(self) -> tuple[str, ...]:
        """The parameters that have a design."""
        return tuple([name for name, _, _ in self.predictors[1:]])

    @functools.cached_property
    def coefficient_count(self) -> int:
        """Of all `predictors`."""
        return sum(stop - start for _, start, stop in self.predictors)

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.named_parameters)

    @functools.cached_property
    def argument_names(self) -> dict[str, bool]:
        return get_arguments(self.loglik)

    @property
    def support(self) -> Support:
        return SUPPORTS[self.support_name]

    def evaluate_at_eta(self, y: Scalar, eta: Scalar, values: Values) -> Scalar:
        return self.loglik(y, **self._apply_link(eta, self.argument_names), **values)

    def evaluate_mean(self, eta: Scalar, values: Values) -> Scalar:
        """The user's `mean` function, given those of `values` that it takes."""
        assert self.mean is not None
        names, signature = {*get_arguments(self.mean, 0)}, inspect.signature(self.mean)
        if any(entry.kind is entry.VAR_KEYWORD for entry in signature.parameters.values()):
            names.update(self.parameters)
        arguments = {name: value for name, value in values.items() if name in names}
        return self.mean(**self._apply_link(eta, names), **arguments)

    def _apply_link(self, eta: Scalar, names: Container[str]) -> Values:
        if self.class_count:
            return {"eta": eta}
        maps = self.link.inverse, self.link.log_mu, self.link.log1m_mu
        return {name: f(eta) for name, f in zip(MEANS, maps, strict=True) if name in names}

    def evaluate_at_mu(self, y: Scalar, mu: Scalar, values: Values) -> Scalar:
        """The log-likelihood at `mu`, or its limit where `mu` is on the support's boundary."""
        limits = jnp.finfo(mu.dtype)
        interior_mu = mu
        if self.support.low == 0:
            interior_mu = jnp.where(mu == 0, math.sqrt(limits.tiny), interior_mu)
        if self.support.high == 1:
            interior_mu = jnp.where(mu == 1, 1 - limits.epsneg, interior_mu)
        log_mu = jnp.where(mu == 0, -1e30, jnp.log(interior_mu))
        means = zip(MEANS, (interior_mu, log_mu, jnp.log1p(-interior_mu)), strict=True)
        return self.loglik(y, **{k: v for k, v in means if k in self.argument_names}, **values)
