"""The built-in families. Each is a log-likelihood and nothing else."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.families import tweedie_series
from jaxglm.families.family import Family
from jaxglm.families.parameter import Parameter
from jaxglm.families.special import gammaln, log_rising_ratio, log_sigmoid
from jaxglm.links import Link, logit, probit
from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import Scalar

_DISPERSION_START = {"dispersion": 1.0}


def _gaussian(y: Scalar, mu: Scalar, dispersion: Scalar) -> Scalar:
    return -((y - mu) ** 2 / dispersion + jnp.log(2 * math.pi * dispersion)) / 2


def _binomial(y: Scalar, log_mu: Scalar, log1m_mu: Scalar) -> Scalar:
    return y * log_mu + (1 - y) * log1m_mu


def _poisson(y: Scalar, mu: Scalar, log_mu: Scalar) -> Scalar:
    return y * log_mu - mu - gammaln(y + 1)


def _gamma(y: Scalar, log_mu: Scalar, dispersion: Scalar) -> Scalar:
    shape, log_ratio = 1 / dispersion, jnp.log(y) - log_mu
    return shape * (jnp.log(shape) + log_ratio - jnp.exp(log_ratio)) - gammaln(shape) - jnp.log(y)


def _inverse_gaussian(y: Scalar, mu: Scalar, dispersion: Scalar) -> Scalar:
    distance = (y / mu - 1) ** 2 / y
    return -(distance / dispersion + jnp.log(2 * math.pi * dispersion) + 3 * jnp.log(y)) / 2


def _negative_binomial(y: Scalar, log_mu: Scalar, theta: Scalar) -> Scalar:
    theta = jnp.minimum(theta, 1e30)  # so that an infinite theta gives the Poisson
    log_odds = log_mu - jnp.log(theta)
    kernel = y * (log_sigmoid(log_odds) + jnp.log(theta)) + theta * log_sigmoid(log_odds, -1)
    return kernel + log_rising_ratio(theta, y) - gammaln(y + 1)


def _tweedie(y: Scalar, log_mu: Scalar, power: Scalar, dispersion: Scalar) -> Scalar:
    def integrate_power(exponent: Scalar, log_x: Scalar) -> Scalar:
        """x ** exponent / exponent, or log(x) in the limit."""
        nonzero_exponent = jnp.where(exponent == 0, 1, exponent)
        return jnp.where(exponent == 0, log_x, jnp.exp(nonzero_exponent * log_x) / nonzero_exponent)

    # At y = mu = 0 the first term vanishes.
    canonical = integrate_power(1 - power, jnp.where((y == 0) & (log_mu < -1e20), 0, log_mu))
    return (y * canonical - integrate_power(2 - power, log_mu)) / dispersion


def _compute_power(eta: Scalar) -> Scalar:
    return 1 + logit.inverse(eta)


def _compute_power_eta(power: Scalar) -> Scalar:
    return jnp.log((power - 1) / (2 - power))


_POWER_LINK = Link(_compute_power, _compute_power_eta, name="logit(power - 1)")


def _quasi_poisson(y: Scalar, mu: Scalar, log_mu: Scalar, dispersion: Scalar) -> Scalar:
    return _poisson(y, mu, log_mu) / dispersion


def _quasi_binomial(y: Scalar, log_mu: Scalar, log1m_mu: Scalar, dispersion: Scalar) -> Scalar:
    return _binomial(y, log_mu, log1m_mu) / dispersion


def _weibull(y: Scalar, log_mu: Scalar, shape: Scalar, event: Scalar | float = 1.0) -> Scalar:
    log_cumulative_hazard = shape * (jnp.log(y) - log_mu + gammaln(1 + 1 / shape))
    log_hazard = jnp.log(shape) - jnp.log(y) + log_cumulative_hazard
    loglik = event * log_hazard - jnp.exp(log_cumulative_hazard)
    return jnp.where((event == 0) | (event == 1), loglik, jnp.nan)


def _lognormal(y: Scalar, log_mu: Scalar, sigma: Scalar, event: Scalar | float = 1.0) -> Scalar:
    z = (jnp.log(y) - log_mu) / sigma + sigma / 2
    log_density = -(z**2) / 2 - jnp.log(sigma * y * math.sqrt(2 * math.pi))
    log_survival = jnp.where(event == 0, probit.log1m_mu(z), jnp.nan)
    return jnp.where(event == 1, log_density, log_survival)


def _beta_binomial(
    y: Scalar, log_mu: Scalar, log1m_mu: Scalar, precision: Scalar, trials: Scalar
) -> Scalar:
    def compute_term(count: Scalar, log_share: Scalar) -> Scalar:
        ratio = log_rising_ratio(jnp.exp(log_share) * precision, count)
        return jnp.where(count == 0, 0, ratio) + count * log_share - gammaln(count + 1)

    precision = jnp.minimum(precision, 1e30)  # so that an infinite precision gives the binomial
    loglik = compute_term(y, log_mu) + compute_term(jnp.maximum(trials - y, 0), log1m_mu)
    is_possible = (y <= trials) & (y == jnp.round(y)) & (trials == jnp.round(trials))
    return jnp.where(is_possible, loglik - compute_term(trials, 0 * precision), -jnp.inf)


def _compute_binomial_mean(mu: Scalar, trials: Scalar) -> Scalar:
    return mu * trials


def _beta(y: Scalar, mu: Scalar, log1m_mu: Scalar, precision: Scalar) -> Scalar:
    a, b = mu * precision, jnp.exp(log1m_mu) * precision
    normaliser = gammaln(precision) - gammaln(a) - gammaln(b)
    return normaliser + (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y)


def _student_t(y: Scalar, mu: Scalar, df: Scalar, scale: Scalar) -> Scalar:
    normaliser = log_rising_ratio(df / 2, 0.5) - math.log(2 * math.pi) / 2 - jnp.log(scale)
    return normaliser - (df + 1) / 2 * jnp.log1p(((y - mu) / scale) ** 2 / df)


def gaussian(link: Link | str = "identity") -> Family:
    """The normal distribution, whose dispersion is the variance.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for real responses.
    """
    return Family(_gaussian, link, "real", _DISPERSION_START, name="gaussian")


def binomial(link: Link | str = "logit") -> Family:
    """The binomial distribution.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for outcomes of 0 or 1, or for proportions with the trial counts as `weights`.
    """
    return Family(_binomial, link, "binary", name="binomial")


def poisson(link: Link | str = "log") -> Family:
    """The Poisson distribution.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for counts, or for rates with the exposures as `weights`.
    """
    return Family(_poisson, link, "count", name="poisson")


def gamma(link: Link | str = "inverse") -> Family:
    """The gamma distribution, with variance `dispersion * mu ** 2`.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for positive responses.
    """
    return Family(_gamma, link, "positive", _DISPERSION_START, name="gamma")


def inverse_gaussian(link: Link | str = "inverse_squared") -> Family:
    """The inverse Gaussian distribution, with variance `dispersion * mu ** 3`.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for positive responses.
    """
    return Family(_inverse_gaussian, link, "positive", _DISPERSION_START, name="inverse_gaussian")


def negative_binomial(theta: Any = None, link: Link | str = "log") -> Family:
    """The negative binomial distribution, with variance `mu + mu ** 2 / theta`.

    Args:
        theta: A positive number or a per-model array. `None` estimates it.
        link: A `Link` or its name.

    Returns:
        A family for counts.

    Raises:
        ValueError: If `theta` is a number that is not positive.
    """
    family = Family(_negative_binomial, link, "count", {"theta": 1.0}, name="negative_binomial")
    return family.fix(theta=theta)


def tweedie(power: Any = 1.5, link: Link | str = "log") -> Family:
    """The Tweedie distribution, with variance `dispersion * mu ** power`.

    Args:
        power: A number or a per-model array, at least 1. `None` estimates it, between 1 and 2,
            together with the dispersion by maximum likelihood.
        link: A `Link` or its name.

    Returns:
        A family for positive responses, and for zeros if `power < 2`. Unless `1 < power < 2` it is
        a quasi-likelihood, so a fit's log-likelihood, AIC and BIC are NaN.

    Raises:
        ValueError: If `power` is less than 1.
    """
    is_unknown = power is None or is_traced(power)
    powers = np.asarray(1.5 if is_unknown else power)
    if not np.all(powers >= 1):
        raise ValueError(f"the Tweedie power must be at least 1, not {power}")
    params: dict[str, Any] = {
        "power": Parameter(1.5, _POWER_LINK if power is None else "log"),
        **_DISPERSION_START,
    }
    has_density = bool(np.any((powers > 1) & (powers < 2)))
    family = Family(
        _tweedie, link, "nonnegative" if np.any(powers < 2) else "positive", params,
        normaliser=tweedie_series.compute_normaliser if has_density else None,
        name="tweedie", complete=has_density,
    )  # fmt: skip
    return family.fix(power=power)


def quasi_poisson(link: Link | str = "log") -> Family:
    """The quasi-likelihood with variance `dispersion * mu`.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for counts. A fit's log-likelihood, AIC and BIC are NaN.
    """
    return Family(
        _quasi_poisson, link, "count", _DISPERSION_START, name="quasi_poisson", complete=False
    )


def quasi_binomial(link: Link | str = "logit") -> Family:
    """The quasi-likelihood with variance `dispersion * mu * (1 - mu)`.

    Args:
        link: A `Link` or its name.

    Returns:
        A family for proportions. A fit's log-likelihood, AIC and BIC are NaN.
    """
    return Family(
        _quasi_binomial, link, "binary", _DISPERSION_START, name="quasi_binomial", complete=False
    )


def weibull(shape: Any = None, link: Link | str = "log") -> Family:
    """The Weibull distribution with mean mu.

    Args:
        shape: A positive number or a per-model array. `None` estimates it.
        link: A `Link` or its name.

    Returns:
        A family for positive times. In a fit's optional `aux={"event": event}`, `event` is 0 where
        a time is right-censored and 1 elsewhere.

    Raises:
        ValueError: If `shape` is a number that is not positive.
    """
    return Family(_weibull, link, "positive", {"shape": 1.0}, name="weibull").fix(shape=shape)


def lognormal(sigma: Any = None, link: Link | str = "log") -> Family:
    """The lognormal distribution with mean mu.

    Args:
        sigma: The standard deviation of log(y): a positive number or a per-model array. `None`
            estimates it.
        link: A `Link` or its name.

    Returns:
        A family for positive responses. In a fit's optional `aux={"event": event}`, `event` is 0
        where a response is right-censored and 1 elsewhere.

    Raises:
        ValueError: If `sigma` is a number that is not positive.
    """
    return Family(_lognormal, link, "positive", {"sigma": 1.0}, name="lognormal").fix(sigma=sigma)


def beta_binomial(precision: Any = None, link: Link | str = "logit") -> Family:
    """The binomial distribution whose probability is beta-distributed, with mean mu.

    Args:
        precision: That of the beta distribution: a positive number or a per-model array. `None`
            estimates it.
        link: A `Link` or its name.

    Returns:
        A family for counts of successes. A fit needs `aux={"trials": trials}`.

    Raises:
        ValueError: If `precision` is a number that is not positive.
    """
    family = Family(
        _beta_binomial, link, "count", {"precision": 5.0}, mean=_compute_binomial_mean,
        name="beta_binomial",
    )  # fmt: skip
    return family.fix(precision=precision)


def beta(precision: Any = None, link: Link | str = "logit") -> Family:
    """The beta distribution, with variance `mu * (1 - mu) / (1 + precision)`.

    Args:
        precision: A positive number or a per-model array. `None` estimates it.
        link: A `Link` or its name.

    Returns:
        A family for proportions strictly between 0 and 1.

    Raises:
        ValueError: If `precision` is a number that is not positive.
    """
    return Family(_beta, link, "unit", {"precision": 5.0}, name="beta").fix(precision=precision)


def student_t(df: Any = 4, scale: Any = None, link: Link | str = "identity") -> Family:
    """Student's t distribution with location mu.

    Args:
        df: The degrees of freedom: a positive number or a per-model array. `None` estimates them.
        scale: A positive number or a per-model array. `None` estimates it.
        link: A `Link` or its name.

    Returns:
        A family for real responses with heavy tails.

    Raises:
        ValueError: If `df` or `scale` is a number that is not positive.
    """
    family = Family(_student_t, link, "real", {"df": 4.0, "scale": 1.0}, name="student_t")
    return family.fix(df=df, scale=scale)
