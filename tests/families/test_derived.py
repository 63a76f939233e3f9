"""What is derived from a log-likelihood equals the textbook's closed forms."""

import numpy as np
import pytest
from helpers import LINKS, VARIANCES, compute_score_and_information, simulate
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxglm
from jaxglm import Status, families, links

MU, PHI = np.array([0.1, 0.35, 0.6, 0.9]), 0.7
ETA_OF = {
    "identity": lambda mu: mu,
    "log": np.log,
    "logit": special.logit,
    "probit": stats.norm.ppf,
    "cloglog": stats.gumbel_l.ppf,
    "loglog": stats.gumbel_r.ppf,
    "cauchit": stats.cauchy.ppf,
    "inverse": lambda mu: 1 / mu,
    "inverse_squared": lambda mu: mu**-2,
    "sqrt": np.sqrt,
    "softplus": lambda mu: np.log(np.expm1(mu)),
}
# Responses, parameters and the distribution at MU.
EXPONENTIAL = {
    "gaussian": ([-1.2, 0, 0.5, 3], {"dispersion": PHI}, stats.norm(MU, PHI**0.5).logpdf),
    "binomial": ([0, 1, 1, 0], {}, stats.bernoulli(MU).logpmf),
    "poisson": ([0, 1, 7, 2], {}, stats.poisson(MU).logpmf),
    "gamma": ([0.2, 1, 4, 0.5], {"dispersion": PHI}, stats.gamma(1 / PHI, scale=MU * PHI).logpdf),
    "inverse_gaussian": (
        [0.2, 1, 4, 0.5],
        {"dispersion": PHI},
        stats.invgauss(MU * PHI, scale=1 / PHI).logpdf,
    ),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("name", EXPONENTIAL)
def test_every_family_with_every_link(name, link):
    y, params, log_prob = EXPONENTIAL[name]
    family, eta = getattr(families, name)(link=link), ETA_OF[link](MU)
    slope, variance = LINKS[link][1](eta), params.get("dispersion", 1) * VARIANCES[name](MU)
    assert_allclose(family.log_prob(y, eta, **params), log_prob(y), rtol=1e-11)
    assert_allclose(family.score(y, eta, **params), (y - MU) * slope / variance, rtol=1e-11)
    assert_allclose(family.information(y, eta, **params), slope**2 / variance, rtol=1e-11)
    assert_allclose(family.variance(MU, **params), variance, rtol=1e-11)


@pytest.mark.parametrize(
    ("family", "variance"),
    [
        (families.negative_binomial(2.5), MU + MU**2 / 2.5),
        (families.negative_binomial(1e12), MU + MU**2 / 1e12),
        (families.tweedie(1.0), MU),
        (families.tweedie(1.3), MU**1.3),
        (families.tweedie(2.0), MU**2),
        (families.quasi_poisson(), MU),
        (families.quasi_binomial("log"), MU * (1 - MU)),
        (families.quasi(lambda mu: mu + mu**3, links.log), MU + MU**3),
    ],
    ids=lambda value: repr(value) if isinstance(value, jaxglm.Family) else "",
)
def test_families_known_by_their_variance(family, variance):
    y, eta = np.ones(4), np.log(MU)
    assert_allclose(family.variance(MU), variance, rtol=1e-10)
    assert_allclose(family.score(y, eta), (y - MU) * MU / variance, rtol=1e-10)
    assert_allclose(family.information(y, eta), MU**2 / variance, rtol=1e-10)


@pytest.mark.parametrize("theta", [0.01, 1, 7.5, 300])
def test_negative_binomial_density(theta):
    y, mu = np.array([0, 1, 12, 4000]), np.array([0.2, 3, 9, 3500])
    actual = families.negative_binomial().log_prob(y, np.log(mu), theta=theta)
    assert_allclose(actual, stats.nbinom.logpmf(y, theta, theta / (theta + mu)), rtol=1e-10)


@pytest.mark.parametrize("theta", [1e15, 1e25, np.inf])
def test_negative_binomial_tends_to_poisson_without_cancelling(theta):
    y, mu = np.array([0, 1, 12, 400]), np.array([0.2, 3, 9, 350])
    actual = families.negative_binomial().log_prob(y, np.log(mu), theta=theta)
    assert_allclose(actual, stats.poisson.logpmf(y, mu), rtol=1e-10)


@pytest.mark.parametrize("shape", [0.3, 1.0, 1.7, 12.0])
def test_weibull(shape):
    family, y, mu = families.weibull(), np.array([0.2, 1, 4, 50]), np.array([1e-1, 1, 5, 1e4])
    truth = stats.weibull_min(shape, scale=mu / special.gamma(1 + 1 / shape))
    assert_allclose(family.log_prob(y, np.log(mu), shape=shape), truth.logpdf(y), rtol=1e-10)
    assert_allclose(family.information(y, np.log(mu), shape=shape), shape**2, rtol=1e-6)
    assert_allclose(family.variance(mu, shape=shape), truth.var(), rtol=1e-6)
    censored = family.log_prob(y, np.log(mu), shape=shape, event=np.zeros(4))
    assert_allclose(censored, truth.logsf(y), rtol=1e-10)


@pytest.mark.parametrize(("df", "scale"), [(1, 1.0), (2.5, 1e-4), (4, 1.3), (60, 1e5)])
def test_student_t(df, scale):
    family, mu = families.student_t(df, scale), scale * np.array([-30, 0, 1, 8])
    y = mu + scale * np.array([-9, 0.1, 1, 2])
    assert_allclose(family.log_prob(y, mu), stats.t.logpdf(y, df, mu, scale), rtol=1e-10)
    assert_allclose(family.information(y, mu), (df + 1) / (df + 3) / scale**2, rtol=1e-6)


@pytest.mark.parametrize("precision", [2.0, 8.0, 100.0, 5000.0])
def test_beta(precision):
    family, y, eta = families.beta(precision), np.array([0.3, 0.01, 0.5, 0.99]), special.logit(MU)
    a, b = MU * precision, (1 - MU) * precision
    trigammas = special.polygamma(1, a) + special.polygamma(1, b)
    assert_allclose(family.log_prob(y, eta), stats.beta.logpdf(y, a, b), rtol=1e-9)
    assert_allclose(family.information(y, eta), trigammas * (a * (1 - MU)) ** 2, rtol=1e-6)
    assert_allclose(family.variance(MU), MU * (1 - MU) / (1 + precision), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "link"), [("poisson", "log"), ("binomial", "probit"), ("gamma", "log")]
)
@pytest.mark.slow("probit", "gamma")
def test_one_step_solves_the_estimating_equation(name, link):
    X, y = simulate(name)
    family = getattr(families, name)(link=link)
    start = jaxglm.fit(X, y, family).coef + np.array([0.1, -0.08, 0.05])
    eta = X @ start
    mu, H = LINKS[link][0](eta), np.diag(LINKS[link][1](eta))
    left = X.T @ H.T @ np.diag(1 / VARIANCES[name](mu))
    with pytest.warns(jaxglm.FitWarning):
        step = jaxglm.fit(X, y, family, start=start, max_iter=1)
    assert_allclose(step.coef, np.linalg.solve(left @ H @ X, left @ (y - mu + H @ eta)), rtol=1e-9)
    assert (step.n_iter, step.status) == (1, Status.NOT_CONVERGED)


def test_a_gaussian_fit_is_least_squares():
    Z, y = simulate("gaussian")
    fit = jaxglm.fit(Z, y)
    inverse = np.linalg.inv(Z.T @ Z)
    coef = inverse @ Z.T @ y
    s2 = np.sum((y - Z @ coef) ** 2) / (40 - 3)
    assert_allclose(fit.coef, coef, rtol=1e-12)
    assert_allclose(fit.dispersion, s2, rtol=1e-12)
    assert_allclose(fit.cov, s2 * inverse, rtol=1e-11)
    assert_allclose(fit.p_value, 2 * stats.t.sf(abs(fit.coef / fit.se), 37), rtol=1e-9)


def test_a_fit_gives_its_score_and_information_anywhere():
    X, y = simulate("binomial")
    fit, other_coef = jaxglm.fit(X, y, families.binomial("probit")), np.array([0.1, -0.2, 0.3])
    score, information = compute_score_and_information(X, y, other_coef, "binomial", "probit")
    assert_allclose(fit.score(other_coef), score, rtol=1e-10)
    assert_allclose(fit.information(other_coef), information, rtol=1e-10)
    assert_allclose(fit.score(), 0, atol=1e-6)
    assert_allclose(fit.information(), np.linalg.inv(fit.cov), rtol=1e-6)


def test_observed_information_of_a_gamma_fit():
    X, y = simulate("gamma")
    fit = jaxglm.fit(X, y, families.gamma("log"), information="observed")
    information = (X.T * y / np.exp(X @ fit.coef)) @ X / fit.dispersion
    assert_allclose(fit.cov, np.linalg.inv(information), rtol=1e-6)


def test_observed_information_of_a_canonical_link_is_the_expected():
    X, y = simulate("poisson")
    observed = jaxglm.fit(X, y, "poisson", information="observed")
    assert_allclose(observed.cov, jaxglm.fit(X, y, "poisson").cov, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "link"),
    {
        "gaussian": "identity",
        "binomial": "logit",
        "poisson": "log",
        "gamma": "inverse",
        "inverse_gaussian": "inverse_squared",
        "negative_binomial": "log",
        "tweedie": "log",
        "quasi_poisson": "log",
        "quasi_binomial": "logit",
        "weibull": "log",
        "beta": "logit",
        "student_t": "identity",
    }.items(),
)
def test_default_links(name, link):
    assert getattr(families, name)().link == getattr(links, link)
