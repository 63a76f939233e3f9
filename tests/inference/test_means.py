"""Predictions, intervals and residuals of families in which mu is not the mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import simulate
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxglm
from jaxglm import Family, families
from jaxglm.families.special import gammaln


def compute_inflated_loglik(y, mu, log_mu, odds):
    count = y * log_mu - mu - gammaln(y + 1)
    return jnp.where(y == 0, jnp.logaddexp(jnp.log(odds), -mu), count) - jnp.log1p(odds)


def compute_lognormal_loglik(y, log_mu, sigma, event=1.0):
    z = (jnp.log(y) - log_mu) / sigma
    return jnp.where(event > 0, norm.logpdf(z) - jnp.log(sigma * y), norm.logcdf(-z))


def compute_binomial_loglik(y, log_mu, log1m_mu, trials):
    log_binomial_coefficient = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
    return jnp.where(
        y <= trials, log_binomial_coefficient + y * log_mu + (trials - y) * log1m_mu, -jnp.inf
    )


INFLATED = Family(compute_inflated_loglik, "log", "count", {"odds": 0.5})
LOGNORMAL = Family(compute_lognormal_loglik, "log", "positive", {"sigma": 1.0})
BINOMIAL = Family(compute_binomial_loglik, "logit", "count")


def test_the_mean_and_variance_of_zero_inflated_counts():
    mu = np.array([0.01, 3, 400, 1e5, 1e8])
    assert_allclose(INFLATED.mean(np.log(mu), odds=0.25), 0.8 * mu, rtol=1e-5)
    assert_allclose(INFLATED.variance(mu, odds=0.25), 0.8 * mu * (1 + 0.2 * mu), rtol=1e-5)


def test_the_derived_mean_has_reverse_mode_derivatives(x64):
    def compute_mean(odds):
        return INFLATED.mean(np.log(3), odds=odds)

    assert_allclose(jax.grad(compute_mean)(0.25), -3 / 1.25**2, rtol=1e-8)


def test_mu_is_used_where_no_mean_exists():
    def compute_loglik(y, log_mu, shape):
        log_odds = shape * (jnp.log(y) - log_mu)
        return jnp.log(shape / y) + log_odds - 2 * jnp.logaddexp(0, log_odds)

    family, shape = Family(compute_loglik, "log", "positive", {"shape": 3.0}), [0.5, 1, 1.1, 2, 40]
    expected = [5, 5, *stats.fisk.mean(shape[2:], scale=5)]
    assert_allclose(family.mean(np.log(5), shape=shape), expected, rtol=1e-5)
    assert_array_equal(families.student_t().mean(2.5, df=[0.5, 1, 4]), 2.5)


@pytest.mark.parametrize("name", ["weibull", "beta", "student_t", "negative_binomial"])
def test_no_built_in_family_integrates_to_predict(name):
    assert families.resolve(name).get_traits().mean_is_mu


def test_a_declared_mean_follows_its_closure():
    factors = [2.0]
    family = Family(lambda y, mu: -((y - mu) ** 2) / 2, mean=lambda mu: factors[0] * mu)
    X, y = simulate("gaussian")
    fit = jaxglm.fit(X, y, family)
    factors[0] = 3.0
    assert family.mean(1.0) == 3
    assert_allclose(fit.predict(), 2 * X @ np.linalg.lstsq(X, y)[0])
    with pytest.raises(ValueError, match="mean takes an unknown argument 'rate'"):
        Family(compute_inflated_loglik, mean=lambda rate: rate)


@pytest.mark.slow
def test_a_lognormal_fit_equals_its_closed_forms():
    X, log_y = simulate("gaussian")
    y = np.exp(log_y)
    fit = jaxglm.fit(X, y, LOGNORMAL, small_sample=False)
    coef, (residual_sum,) = np.linalg.lstsq(X, log_y)[:2]
    variance = residual_sum / 40
    mean = np.exp(X @ coef + variance / 2)
    assert_allclose(fit.predict(), mean, rtol=1e-6)
    assert_allclose(fit.predict(scale="mu"), np.exp(X @ coef), rtol=1e-6)
    expected = (y - mean) / (mean * np.sqrt(np.expm1(variance)))
    assert_allclose(fit.residuals("pearson"), expected, atol=1e-6)

    log_se = np.sqrt(variance * np.diag(X @ np.linalg.pinv(X)) + variance**2 / 80)
    interval = fit.predict_interval()
    assert_allclose(interval.se, mean * log_se, rtol=1e-6)
    assert_allclose(np.log(interval.upper / interval.lower), 2 * 1.96 * log_se, rtol=0.03)
    assert (interval.lower < mean).all() and (mean < interval.upper).all()


def test_the_mean_of_censored_data_is_the_mean_before_censoring():
    assert_allclose(LOGNORMAL.mean(1.0, sigma=[0.01, 3], event=0), np.exp([1.00005, 5.5]), 1e-6)
    assert LOGNORMAL.get_traits(["event"]).mean_aux == ()


def test_new_rows_need_the_aux_on_which_the_mean_depends():
    data = pd.DataFrame({"n": [4, 6, 10, 30], "y": [1, 2, 9, 21], "arm": list("aabb")})
    fit = jaxglm.glm("y ~ arm", data, BINOMIAL, aux={"trials": "n"})
    assert_allclose(fit.predict(), [1.2, 1.8, 7.5, 22.5], rtol=1e-7)
    assert_allclose(fit.predict(aux={"trials": np.ones(4)}), fit.predict(scale="mu"), rtol=1e-7)
    rows = np.array([[1, 0], [1, 1], [1, 1]])
    assert_allclose(fit.predict(rows, aux={"trials": [10, 400, np.nan]}), [3, 300, np.nan], 1e-7)
    assert_allclose(fit.predict({"arm": ["b", "a"], "n": [8, 0]}), [6, 0], rtol=1e-7)
    with pytest.raises(ValueError, match=r"depends on trials.*column 'n'"):
        fit.predict({"arm": ["a"]})
    with pytest.raises(ValueError, match=r'depends on trials.*aux=.*scale="mu"'):
        fit.predict(rows)
    with pytest.raises(ValueError, match=r"\['trails'\].*\['trials'\]"):
        fit.predict(rows, aux={"trails": [1, 2, 3]})


def test_the_mean_of_a_zero_truncated_count_with_an_exposure():
    def compute_loglik(y, mu, exposure):
        rate = mu * exposure
        return y * jnp.log(rate) - jnp.log(jnp.expm1(rate)) - gammaln(y + 1)

    exposure = np.array([0.1, 1, 7])
    mean = Family(compute_loglik, "log", "count").mean(np.log(2), exposure=exposure)
    assert_allclose(mean, 2 * exposure / -np.expm1(-2 * exposure), rtol=1e-9)
