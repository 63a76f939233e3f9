"""Links: maps from the linear predictor eta to the mean mu.

The built-in links are `identity`, `log`, `logit`, `probit`, `cloglog`, `loglog`, `cauchit`,
`inverse`, `inverse_squared`, `sqrt`, `softplus` and `power(k)`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

Elementwise = Callable[[Array], Array]


@dataclass(frozen=True, repr=False)
class Link:
    """A link, defined by its inverse. Its functions are written with `jax.numpy`.

    The arguments are its attributes.

    Args:
        inverse: mu as a function of eta.
        forward: eta as a function of mu. It serves start values only, and is computed numerically
            by default.
        log_inverse: log(mu) as a function of eta, without rounding through mu.
        log1m_inverse: log(1 - mu) as a function of eta, without rounding through mu.
        domain: The lower and upper bound of eta.
        name: The name in summaries and messages.

    Raises:
        TypeError: If `inverse` is not callable.
    """

    inverse: Elementwise
    forward: Elementwise | None = None
    log_inverse: Elementwise | None = None
    log1m_inverse: Elementwise | None = None
    domain: tuple[float, float] = (-math.inf, math.inf)
    name: str = "custom"

    def __post_init__(self) -> None:
        if not callable(self.inverse):
            raise TypeError(f"a link's inverse must be a function of eta, not {self.inverse!r}")

    @property
    def maps(self) -> tuple[Elementwise | None, ...]:
        return self.inverse, self.forward, self.log_inverse, self.log1m_inverse

    def log_mu(self, eta: Array) -> Array:
        """Compute log(mu), by `log_inverse` if the link has one.

        Args:
            eta: The linear predictors.

        Returns:
            An array with the shape of `eta`.
        """
        return self.log_inverse(eta) if self.log_inverse else jnp.log(self.inverse(eta))

    def log1m_mu(self, eta: Array) -> Array:
        """Compute log(1 - mu), by `log1m_inverse` if the link has one.

        Args:
            eta: The linear predictors.

        Returns:
            An array with the shape of `eta`.
        """
        return self.log1m_inverse(eta) if self.log1m_inverse else jnp.log1p(-self.inverse(eta))

    def __repr__(self) -> str:
        return f"Link({self.name})"

    def __reduce_ex__(self, protocol):  # type: ignore[no-untyped-def]
        # Built-in links hold lambdas, so they pickle by name.
        if _BY_NAME.get(self.name) is self:
            return resolve, (self.name,)
        return super().__reduce_ex__(protocol)


# Here `sign` gives f(-x) without negating x, so that both tails share one exp.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sigmoid(x: Array, sign: int = 1) -> Array:
    small = jnp.exp(-jnp.abs(x))
    large = 1 / (1 + small)
    return jnp.where(sign * x > 0, large, small * large)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_sigmoid(x: Array, sign: int = 1) -> Array:
    """Compute the log of the logistic function, with accurate derivatives in both tails.

    Args:
        x: Real values.
        sign: The Python integer 1 or -1.

    Returns:
        `-log(1 + exp(-sign * x))`.
    """
    return jnp.minimum(sign * x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))


@_sigmoid.defjvp
def _sigmoid_jvp(sign: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = _sigmoid(primals[0], sign)
    return value, sign * value * _sigmoid(primals[0], -sign) * tangents[0]


@log_sigmoid.defjvp
def _log_sigmoid_jvp(
    sign: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return log_sigmoid(primals[0], sign), sign * _sigmoid(primals[0], -sign) * tangents[0]


@jax.custom_jvp
def _log_ndtr(x: Array) -> Array:
    # JAX's own log_ndtr has inaccurate second derivatives in the lower tail.
    threshold = _get_normal_tail_start(x)
    tail = special.erfc(jnp.minimum(jnp.abs(x), threshold) / math.sqrt(2)) / 2
    asymptotic = (
        -(x**2) / 2
        - math.log(2 * math.pi) / 2
        - jnp.log(_compute_tail_hazard(jnp.maximum(-x, threshold)))
    )
    return jnp.where(
        x > 0, jnp.log1p(-special.ndtr(-x)), jnp.where(x > -threshold, jnp.log(tail), asymptotic)
    )


def _get_normal_tail_start(x: Array) -> float:
    return 20.0 if x.dtype == jnp.float64 else 6.0


def _compute_tail_hazard(x: Array) -> Array:
    """Density over upper tail of the normal for large x, by Laplace's continued fraction."""
    return functools.reduce(lambda rest, k: x + k / rest, range(6, 0, -1), x)


@_log_ndtr.defjvp
def _log_ndtr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), threshold = primals, _get_normal_tail_start(primals[0])
    clipped = jnp.maximum(x, -threshold)
    ratio = jnp.exp(-(clipped**2) / 2) / (math.sqrt(2 * math.pi) * _ndtr(clipped))
    derivative = jnp.where(x > -threshold, ratio, _compute_tail_hazard(jnp.maximum(-x, threshold)))
    return _log_ndtr(x), tangents[0] * derivative


@jax.custom_jvp
def _ndtr(x: Array) -> Array:
    # Written on |x| so that both tails share one erfc.
    tail = special.erfc(jnp.abs(x) / math.sqrt(2)) / 2
    return jnp.where(x > 0, 1 - tail, tail)


_ndtr.defjvps(lambda dx, value, x: dx * jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi))


@jax.custom_jvp
def _expm1(x: Array) -> Array:
    # JAX differentiates expm1 as expm1 + 1, which is zero from x = -37.
    return jnp.expm1(x)


_expm1.defjvps(lambda dx, value, x: dx * jnp.exp(x))


def _capped_exp(x: Array) -> Array:
    """exp(x), continued along its tangent where products of it would overflow."""
    cap = math.log(jnp.finfo(x.dtype).max) / 4
    return jnp.exp(jnp.minimum(x, cap)) * (1 + jnp.maximum(x - cap, 0))


def _cloglog_mu(eta: Array) -> Array:
    return -_expm1(-_capped_exp(eta))


def _cloglog_log_mu(eta: Array) -> Array:
    low = jnp.minimum(eta, -20)
    return jnp.where(eta < -20, low - jnp.exp(low) / 2, jnp.log(_cloglog_mu(_clip_below(eta, -20))))


def _clip_below(x: Array, bound: float) -> Array:
    # Unlike `maximum`, this keeps the whole derivative at the bound.
    return jnp.where(x < bound, bound, x)


def _cauchit_mu(eta: Array) -> Array:
    return jnp.arctan2(jnp.ones_like(eta), -eta) / math.pi


@dataclass(frozen=True)
class _Power:
    exponent: float

    def __call__(self, x: Array) -> Array:
        return x**self.exponent


identity = Link(lambda eta: eta, lambda mu: mu, name="identity")
log = Link(jnp.exp, jnp.log, lambda eta: eta, lambda eta: jnp.log(-_expm1(eta)), name="log")
logit = Link(_sigmoid, special.logit, log_sigmoid, lambda eta: log_sigmoid(eta, -1), name="logit")
probit = Link(_ndtr, special.ndtri, _log_ndtr, lambda eta: _log_ndtr(-eta), name="probit")
cloglog = Link(
    _cloglog_mu,
    lambda mu: jnp.log(-jnp.log1p(-mu)),
    _cloglog_log_mu,
    lambda eta: -_capped_exp(eta),
    name="cloglog",
)
loglog = Link(
    lambda eta: jnp.exp(-_capped_exp(-eta)),
    lambda mu: -jnp.log(-jnp.log(mu)),
    lambda eta: -_capped_exp(-eta),
    lambda eta: _cloglog_log_mu(-eta),
    name="loglog",
)
cauchit = Link(
    _cauchit_mu,
    lambda mu: jnp.tan(math.pi * (mu - 0.5)),
    log1m_inverse=lambda eta: jnp.log(_cauchit_mu(-eta)),
    name="cauchit",
)
inverse = Link(lambda eta: 1 / eta, lambda mu: 1 / mu, name="inverse")
inverse_squared = Link(
    lambda eta: 1 / jnp.sqrt(eta), lambda mu: mu**-2, domain=(0, math.inf), name="inverse_squared"
)
sqrt = Link(jnp.square, jnp.sqrt, domain=(0, math.inf), name="sqrt")
softplus = Link(
    lambda eta: -log_sigmoid(-eta), lambda mu: mu + jnp.log(-jnp.expm1(-mu)), name="softplus"
)

_BY_NAME = {link.name: link for link in globals().values() if isinstance(link, Link)}


def is_built_in(link: Link) -> bool:
    is_power = all(isinstance(function, _Power | None) for function in link.maps)
    return is_power or _BY_NAME.get(link.name) is link


def power(k: float) -> Link:
    """Build the link `eta = mu ** k`.

    Args:
        k: The exponent. Zero gives the log link.

    Returns:
        The link, which is a built-in one for `k` of -2, -1, 0, 0.5 or 1.

    Raises:
        ValueError: If `k` is not finite.
    """
    k = float(k)
    if not math.isfinite(k):
        raise ValueError(f"the exponent of a power link must be finite, not {k}")
    built_in = {0: log, 1: identity, -1: inverse, -2: inverse_squared, 0.5: sqrt}
    return built_in.get(k) or Link(
        _Power(1 / k), _Power(k), domain=(0, math.inf), name=f"power {k:g}"
    )


def resolve(link: Link | str) -> Link:
    """Get the `Link` for a name.

    Args:
        link: The name of a built-in link, or a `Link`, which is returned unchanged.

    Returns:
        The link.

    Raises:
        TypeError: If `link` is neither a string nor a `Link`.
        ValueError: If the name is unknown.
    """
    if isinstance(link, Link):
        return link
    if not isinstance(link, str):
        raise TypeError(f"link must be a name or a Link, such as Link(inverse=f), not {link!r}")
    if link not in _BY_NAME:
        raise ValueError(f"unknown link {link!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[link]
