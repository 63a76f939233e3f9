"""`Family`: a log-likelihood, a link, and the values of any fixed parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm import links
from jaxglm.families import calculus, expectation
from jaxglm.families.density import DISPERSION, Density, Values
from jaxglm.families.mean import compute_mean, compute_variance
from jaxglm.families.parameter import Parameter
from jaxglm.families.probing.predictors import probe_predictors
from jaxglm.families.probing.traits import Traits, probe_density
from jaxglm.families.split_loglik import SplitLoglik, drop_normaliser
from jaxglm.numerics.precision import call_with_precision_rule, is_traced
from jaxglm.numerics.types import BatchArray, Scalar
from jaxglm.runtime.compilation import jit_bounded


@jax.tree_util.register_pytree_node_class
class Family:
    """A model for one observation, from which everything else is derived.

    Args:
        loglik: `loglik(y, mu, ...)`, written with `jax.numpy`. After `y` it may name `mu`,
            `log_mu`, `log1m_mu`, the keys of `params` and the keys of a fit's `aux`.
        link: A `Link` or its name.
        support: The set of valid responses: `"real"`, `"positive"`, `"nonnegative"`, `"count"`,
            `"binary"` (from 0 to 1), `"unit"` (strictly between 0 and 1), or the labels of K
            classes: `"categorical"` or `"ordered"`. For classes, `y` is an index from 0, `loglik`
            may also name `eta` and `link`, and `eta` and each form of mu hold K - 1 values.
        params: A `Parameter` for each name, or the start value of a positive one. One named
            `"dispersion"` is an exponential family's φ. A fit estimates the others by maximum
            likelihood.
        mean: `mean(mu, ...)`, which gives E[y] from any of the names that `loglik` takes after
            `y`. By default E[y] is derived from the density.
        normaliser: `normaliser(y, ...)`, the terms of the log-likelihood that are free of mu, if
            `loglik` omits them for speed. It may name the parameters and `aux` that `loglik` does.
            The solver evaluates it only to estimate a parameter by maximum likelihood.
        name: The name in summaries and messages.
        complete: False if `loglik` omits terms that are free of mu. A fit then reports NaN for
            its log-likelihood.

    Attributes:
        fixed: The values of the fixed parameters, by name.

    Raises:
        TypeError: If `loglik` or `mean` is not callable, or `link` is not a `Link` or a string.
        ValueError: If `link` or `support` is unknown, a key of `params` is not an argument of
            `loglik`, a start value is outside its link's range, or `mean` takes an unknown
            argument.

    Examples:
        >>> poisson = Family(lambda y, mu: y * jnp.log(mu) - mu, link="log", support="count")
        >>> float(poisson.variance(3.0).round(12))
        3.0
    """

    __slots__ = ("density", "fixed")
    density: Density
    fixed: Values

    def __init__(
        self,
        loglik: Callable[..., Scalar],
        link: links.Link | str = "identity",
        support: str = "real",
        params: Mapping[str, Parameter | float] | None = None,
        *,
        mean: Callable[..., Scalar] | None = None,
        normaliser: Callable[..., Scalar] | None = None,
        name: str = "custom",
        complete: bool = True,
    ) -> None:
        named = tuple(
            (key, x if isinstance(x, Parameter) else Parameter(x))
            for key, x in (params or {}).items()
        )
        if normaliser is not None:
            loglik = SplitLoglik(loglik, normaliser, tuple(params or ()))
        self.density = Density(loglik, links.resolve(link), support, named, name, complete, mean)
        self.fixed = {}

    @property
    def name(self) -> str:
        """The name in summaries and messages."""
        return self.density.name

    @property
    def link(self) -> links.Link:
        """The `Link`."""
        return self.density.link

    @property
    def support(self) -> str:
        """The name of the set of valid responses."""
        return self.density.support_name

    @property
    def params(self) -> dict[str, float]:
        """The start value of each parameter, by name."""
        return {key: parameter.start for key, parameter in self.density.named_parameters}

    @property
    def shapes(self) -> tuple[str, ...]:
        """The names of the constant parameters that a fit estimates by maximum likelihood."""
        names, varying = self.estimated_names, self.density.varying_names
        return tuple([key for key in names if key not in varying]) if varying else names

    @property
    def estimated_names(self) -> tuple[str, ...]:
        """Internal: `shapes`, and the parameters that have a design."""
        names = tuple(self.density.parameters)
        names = tuple([key for key in names if key not in self.fixed]) if self.fixed else names
        is_factored_out = names == (DISPERSION,) and not self.density.predictors
        return () if is_factored_out else names

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        """Internal: `estimated_names` without the thresholds and predictors of classes."""
        return self.estimated_names[self.density.class_parameter_count :]

    @property
    def has_unit_dispersion(self) -> bool:
        """Internal: whether there is a dispersion, which the solver can take as one."""
        return DISPERSION in self.density.parameters and not self.estimated_names

    @property
    def estimates_dispersion(self) -> bool:
        """Whether a fit estimates the dispersion φ by Pearson's statistic."""
        return self.has_unit_dispersion and DISPERSION not in self.fixed

    def fix(self, **values: Any) -> "Family":
        """Hold parameters at given values.

        Args:
            **values: For each parameter, a number or a per-model array. A fit aligns a
                pandas Series to the models by its index. `None` frees the parameter.

        Returns:
            A new family.

        Raises:
            ValueError: If a name is not in `params`, or a number is outside its link's range. An
                invalid entry of an array gives its model the status `INVALID_INPUT` instead.
        """
        fixed = dict(self.fixed)
        for key, value in values.items():
            if key not in self.params:
                raise ValueError(f"{self!r} has no parameter {key!r}; it has {list(self.params)}")
            if value is None:
                fixed.pop(key, None)
                continue
            if hasattr(value, "iloc"):
                # A Series keeps its labels, by which the fit aligns it to the models.
                fixed[key] = value.astype(float)
                continue
            fixed[key] = value if isinstance(value, jax.Array) else np.array(value, dtype=float)
            # A bad entry of a per-model array is that model's INVALID_INPUT.
            parameter = self.density.parameters[key]
            if not (np.ndim(value) or is_traced(value) or parameter.contains(float(value))):
                raise ValueError(f"{key} must be {parameter.rule}, not {value}")
        return self.replace_fixed(fixed)

    def replace_fixed(self, fixed: Mapping[str, Any]) -> "Family":
        return self.tree_unflatten((self.density, tuple(fixed)), fixed.values())

    def replace_density(self, density: Density) -> "Family":
        return self.tree_unflatten((density, tuple(self.fixed)), self.fixed.values())

    def take_snapshot(self) -> "Family":
        """This family, unaffected by later changes to the values that its functions read."""
        return (
            self if self.density.is_snapshot else self.replace_density(self.density.take_snapshot())
        )

    def get_traits(self, aux: Any = ()) -> Traits:
        """The result of probing the log-likelihood, when the fit supplies these keys of `aux`."""
        density, aux = self.density.take_snapshot(), tuple(sorted(aux))
        if density.predictors or density.has_classes:
            return probe_predictors(density, self.estimated_names, aux)
        names = self.shapes
        return probe_density(density if names else drop_normaliser(density), names, aux)

    def log_prob(self, y: Any, eta: Any, **params: Any) -> BatchArray:
        """Compute the log-likelihood of each observation.

        Args:
            y: The responses.
            eta: The linear predictors.
            **params: Parameters and `aux` values. A parameter defaults to its fixed or start value.

        Returns:
            An array with the broadcast shape of the arguments.
        """
        return self._map_elementwise(_compute_log_prob, y, eta, params)

    def score(self, y: Any, eta: Any, **params: Any) -> BatchArray:
        """Compute the derivative of `log_prob` with respect to eta.

        Args:
            y: The responses.
            eta: The linear predictors.
            **params: Parameters and `aux` values, as in `log_prob`.

        Returns:
            An array with the broadcast shape of the arguments.
        """
        return self._map_elementwise(_compute_score, y, eta, params)

    def information(self, y: Any, eta: Any, **params: Any) -> BatchArray:
        """Compute the expected information about eta.

        Where that is undefined, as when y may be censored, compute the observed information.

        Args:
            y: The responses.
            eta: The linear predictors.
            **params: Parameters and `aux` values, as in `log_prob`.

        Returns:
            An array with the broadcast shape of the arguments.
        """
        return self._map_elementwise(_compute_information, y, eta, params)

    def mean(self, eta: Any, **params: Any) -> BatchArray:
        """Compute E[y], or mu where the distribution has no mean.

        Args:
            eta: The linear predictors.
            **params: Parameters and `aux` values, as in `log_prob`.

        Returns:
            An array with the broadcast shape of the arguments.
        """
        return self._map_elementwise(_compute_mean, eta, eta, params)

    def variance(self, mu: Any, **params: Any) -> BatchArray:
        """Compute the variance of y: the variance function, times any `dispersion`.

        Args:
            mu: The values of mu.
            **params: Parameters and `aux` values, as in `log_prob`.

        Returns:
            An array with the broadcast shape of the arguments.
        """
        return self._map_elementwise(_compute_variance, mu, mu, params)

    def _map_elementwise(
        self, function: Callable[..., Scalar], y: Any, x: Any, params: Any
    ) -> BatchArray:
        traits = self.get_traits(params.keys() - self.params.keys())
        if function is _compute_log_prob:
            traits = traits._replace(density=self.density.take_snapshot())
        values = {key: _as_array(v) for key, v in {**self.params, **self.fixed, **params}.items()}
        broadcast = functools.partial(_broadcast, function, traits)
        return call_with_precision_rule(broadcast, _as_array(y), _as_array(x), values)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        # A small fit flattens its family many times, so the common case makes no further call.
        density = self.density if self.density.is_snapshot else self.density.take_snapshot()
        keys = tuple(sorted(self.fixed)) if self.fixed else ()
        return [self.fixed[key] for key in keys], (density, keys)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Family":
        family = object.__new__(cls)
        family.density, family.fixed = static[0], dict(zip(static[1], leaves, strict=True))
        return family

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Family)
            and self.density.take_snapshot() == other.density.take_snapshot()
            and self.fixed.keys() == other.fixed.keys()
            and all(np.array_equal(value, other.fixed[key]) for key, value in self.fixed.items())
        )

    def __hash__(self) -> int:
        return hash((self.density.take_snapshot(), frozenset(self.fixed)))

    def __repr__(self) -> str:
        fixed = "".join(
            f", {key}={value if np.ndim(value) == 0 else '[...]'}"
            for key, value in self.fixed.items()
        )
        return f"{self.name}(link={self.link.name}{fixed})"


def _as_array(value: Any) -> BatchArray:
    return value if isinstance(value, jax.Array) else np.asarray(value, dtype=float)


@jit_bounded(2)
def _broadcast(
    function: Any, traits: Traits, y: jax.Array, x: jax.Array, values: Values
) -> jax.Array:
    def evaluate(y: Scalar, x: Scalar, *rest: Scalar) -> Scalar:
        return function(traits, y, x, dict(zip(values, rest, strict=True)))

    return jnp.vectorize(evaluate)(y, x, *values.values())


def _compute_log_prob(traits: Traits, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    return traits.density.evaluate_at_eta(y, eta, values)


def _compute_score(traits: Traits, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    return calculus.compute_score(traits.density, y, eta, values)


def _compute_information(traits: Traits, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    if traits.is_exponential:
        return calculus.compute_exponential_information(traits.density, y, eta, values)
    observed = calculus.compute_observed_information(traits.density, (), y, eta, values)
    if not traits.has_expectation:
        return observed[0][0]
    density, rule = traits.density, traits.rule
    return expectation.compute_information(density, rule, (), eta, values, observed)[0][0]


def _compute_mean(traits: Traits, y: Scalar, eta: Scalar, values: Values) -> Scalar:
    return compute_mean(traits, eta, values)


def _compute_variance(traits: Traits, y: Scalar, mu: Scalar, values: Values) -> Scalar:
    if not traits.is_exponential:
        return compute_variance(traits, mu, values)
    return calculus.compute_exponential_variance(traits.density, mu, values)
