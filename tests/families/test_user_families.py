"""Families written as a user would, from the textbook density."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    ESTIMATES,
    assert_agrees_with_r,
    assert_same_fit,
    fit_silently,
    load_case_data,
    load_reference,
    simulate,
)
from jax.scipy import stats as jstats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxglm
from jaxglm import Family, Link, Status, families

CASES = load_reference("shapes")
ALL_MEMBERS = (*ESTIMATES, "p_value", "null_deviance", "loglik", "aic")


def compute_truncated_poisson_loglik(y, mu):
    return jstats.poisson.logpmf(y, mu) - jnp.log1p(-jnp.exp(-mu))


def compute_beta_binomial_loglik(y, mu, precision, trials):
    a, b = mu * precision, (1 - mu) * precision
    log_binomial_coefficient = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
    rising = gammaln(y + a) - gammaln(a) + gammaln(trials - y + b) - gammaln(b)
    return log_binomial_coefficient + rising + gammaln(precision) - gammaln(trials + precision)


def compute_weibull_loglik(y, mu, shape):
    scale = mu / jnp.exp(gammaln(1 + 1 / shape))
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(y / scale) - (y / scale) ** shape


def compute_gamma_loglik(y, mu, dispersion):
    return jstats.gamma.logpdf(y, 1 / dispersion, scale=mu * dispersion)


def compute_negative_binomial_loglik(y, mu, theta):
    return jstats.nbinom.logpmf(y, theta, theta / (theta + mu))


def compute_logistic_loglik(y, mu, scale):
    return jstats.logistic.logpdf(y, mu, scale)


TRUNCATED_POISSON = Family(compute_truncated_poisson_loglik, link="log", support="count")
BETA_BINOMIAL = Family(
    compute_beta_binomial_loglik, link="logit", support="count", params={"precision": 5.0}
)
LOGISTIC_ERRORS = Family(compute_logistic_loglik, params={"scale": 1.0})
PLAIN_BERNOULLI = Family(lambda y, mu: jstats.bernoulli.logpmf(y, mu), "probit", "binary")
REWRITTEN = {
    "poisson": (Family(lambda y, mu: jstats.poisson.logpmf(y, mu), "log", "count"), "log"),
    "binomial": (PLAIN_BERNOULLI, "probit"),
    "gamma": (Family(compute_gamma_loglik, "log", "positive", {"dispersion": 1.0}), "log"),
    "weibull": (Family(compute_weibull_loglik, "log", "positive", {"shape": 1.0}), "log"),
    "negative_binomial": (
        Family(compute_negative_binomial_loglik, "log", "count", {"theta": 1.0}),
        "log",
    ),
}


@pytest.mark.parametrize("name", REWRITTEN)
@pytest.mark.slow
def test_a_rewritten_family_equals_the_built_in(name):
    (family, link), (X, y) = REWRITTEN[name], simulate(name, models=(8,))
    built_in = jaxglm.fit(X, y, getattr(families, name)(link=link))
    assert_same_fit(jaxglm.fit(X, y, family), built_in, ALL_MEMBERS)


@pytest.mark.slow
def test_a_rewritten_negative_binomial_finds_the_poisson_limit():
    X, y = simulate(models=(8,))
    y[:] = np.round(np.exp(np.linspace(1, 3, 8)[:, None] + 0.3 * X[:, 1]))
    fits = fit_silently(X, y, REWRITTEN["negative_binomial"][0])
    assert (fits.status == Status.BOUNDARY).all()
    # This formula suffers cancellation from a theta of about a million.
    assert_allclose(fits.coef, jaxglm.fit(X, y, "poisson").coef, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "family"),
    [
        ("truncated_poisson", TRUNCATED_POISSON),
        ("beta_binomial", BETA_BINOMIAL),
        ("logistic_errors", LOGISTIC_ERRORS),
    ],
)
@pytest.mark.slow("beta_binomial")
def test_agreement_with_r(case, family):
    data = load_case_data(CASES[case])
    fit = jaxglm.fit(family=family, information="observed", small_sample=False, **data)
    assert_agrees_with_r(fit, CASES[case])
    for name, se in CASES[case]["params_se"].items():
        assert_allclose(fit.params_se[name], se, rtol=1e-6)


def test_information_of_logistic_errors():
    scale = np.array([1e-3, 1, 2.5, 400])
    actual = LOGISTIC_ERRORS.information(0.3, 1.0, scale=scale)
    assert_allclose(actual, 1 / (3 * scale**2), rtol=1e-6)


def test_information_of_a_zero_truncated_poisson():
    rate = np.array([0.05, 1, 6, 900])
    mean = rate / -np.expm1(-rate)
    actual = TRUNCATED_POISSON.information(1, np.log(rate))
    assert_allclose(actual, mean * (1 + rate - mean), rtol=1e-8)


@pytest.mark.slow
def test_expected_information_of_a_beta_binomial_fit():
    data = load_case_data(CASES["beta_binomial"])
    fit = jaxglm.fit(family=BETA_BINOMIAL, small_sample=False, **data)
    X, phi, y = data["X"], fit.params["precision"], np.arange(21)[:, None]
    mu = special.expit(X @ fit.coef)
    a, b, psi = mu * phi, (1 - mu) * phi, special.digamma
    in_a, in_b = psi(y + a) - psi(a), psi(20 - y + b) - psi(b)
    in_eta = (in_a - in_b) * a * (1 - mu)
    in_phi = mu * in_a + (1 - mu) * in_b + psi(phi) - psi(20 + phi)
    scores = np.concatenate([in_eta[..., None] * X, in_phi[..., None]], axis=-1)
    information = np.einsum("yn,yni,ynj->ij", stats.betabinom.pmf(y, 20, a, b), scores, scores)
    se = np.sqrt(np.diag(np.linalg.inv(information)))
    assert_allclose([*fit.se, fit.params_se["precision"]], se, rtol=1e-6)


@pytest.mark.parametrize(
    "loglik",
    [
        lambda y, mu: jnp.where(y > 0, jnp.log(mu), jnp.log1p(-mu)),
        lambda y, mu: jnp.log(mu**y * (1 - mu) ** (1 - y)),
        lambda y, mu: jnp.log(y * mu + (1 - y) * (1 - mu)),
        lambda y, log_mu, log1m_mu: jnp.where(y == 1, log_mu, log1m_mu),
    ],
    ids=["where", "powers", "mixture", "logarithms"],
)
def test_information_of_a_bernoulli_however_written(loglik):
    eta = np.array([-2, -0.3, 0.8, 3])
    expected = stats.norm.pdf(eta) ** 2 / (stats.norm.cdf(eta) * stats.norm.sf(eta))
    actual = Family(loglik, "probit", "binary").information([0, 1, 0, 1], eta)
    assert_allclose(actual, expected, rtol=1e-9)


def test_small_sample_is_exact_for_a_gaussian():
    X, y = simulate("gaussian")
    family = Family(lambda y, mu, sigma: jstats.norm.logpdf(y, mu, sigma), params={"sigma": 1.0})
    fit, exact = jaxglm.fit(X, y, family), jaxglm.fit(X, y)
    assert_same_fit(fit, exact, ("coef", "cov", "p_value", "loglik", "aic"))
    assert_allclose(fit.params["sigma"], np.sqrt(exact.deviance / 40), rtol=1e-7)


@pytest.mark.slow
def test_a_family_in_mu_is_correct_or_flagged_when_mu_saturates():
    X, y = simulate("binomial", models=(8,))
    X[0, 1], y[:, 0] = 60, np.arange(8) % 2
    fits, exact = fit_silently(X, y, PLAIN_BERNOULLI), jaxglm.fit(X, y, families.binomial("probit"))
    assert set(fits.status) <= {Status.CONVERGED, Status.NOT_CONVERGED}
    # The row at 60 is beyond the precision of mu only where its y contradicts the slope.
    assert fits.converged.sum() >= 4
    assert_same_fit(fits[fits.converged], exact[fits.converged])


def test_a_link_given_by_its_inverse_alone_in_a_batch():
    X, _ = simulate()
    coef = np.array([[0.5, 0.8, 0], [2, 0.3, -0.5], [-0.5, 0.2, 0.2], [0, 1, 1], [1, -1, 0]])
    growth = Link(inverse=lambda eta: 50 * jnp.exp(-jnp.exp(-eta)))
    fits = jaxglm.fit(X, 50 * np.exp(-np.exp(-coef @ X.T)), families.gaussian(growth))
    assert_allclose(fits.coef, coef, atol=1e-7)
