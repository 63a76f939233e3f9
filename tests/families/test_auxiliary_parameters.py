"""Auxiliary parameters. The cases and expected values come from reference/shapes.R."""

import numpy as np
import pytest
from helpers import (
    assert_agrees_with_r,
    assert_same_fit,
    fit_silently,
    load_case_data,
    load_reference,
    simulate,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxglm
from jaxglm import Status, families

CASES = load_reference("shapes")


def fit_asymptotic_model(case, family, **options):
    return jaxglm.fit(family=family, small_sample=False, **load_case_data(CASES[case]), **options)


def compute_joint_se(X, eta_eta, eta_shape, shape_shape):
    """Standard errors from each row's information about its eta and the auxiliary parameter."""
    eta_eta, eta_shape, shape_shape, _ = np.broadcast_arrays(
        eta_eta, eta_shape, shape_shape, X.T[0]
    )
    cross = (X.T @ eta_shape)[:, None]
    information = np.block([[(X.T * eta_eta) @ X, cross], [cross.T, shape_shape.sum()]])
    return np.sqrt(np.diag(np.linalg.inv(information)))


@pytest.mark.slow("lognormal-lognormal-observed")
@pytest.mark.parametrize(
    ("case", "family", "information"),
    [
        ("negative_binomial", "negative_binomial", None),
        ("negative_binomial_weighted", "negative_binomial", None),
        ("negative_binomial_theta_2", families.negative_binomial(theta=2), None),
        ("weibull", "weibull", "observed"),
        ("weibull_censored", "weibull", None),
        ("lognormal", "lognormal", "observed"),
        ("lognormal_censored", "lognormal", None),
        ("beta_binomial", "beta_binomial", "observed"),
        ("beta", "beta", "observed"),
        ("student_t", "student_t", "observed"),
    ],
)
@pytest.mark.slow("beta_binomial")
def test_agreement_with_r(case, family, information):
    fit = fit_asymptotic_model(case, family, information=information)
    assert_agrees_with_r(fit, CASES[case])
    for name, se in CASES[case].get("params_se", {}).items():
        assert_allclose(fit.params_se[name], se, rtol=1e-6)


def test_expected_information_of_a_weibull_fit():
    fit, X = fit_asymptotic_model("weibull", "weibull"), load_case_data(CASES["weibull"])["X"]
    k = fit.params["shape"]
    # The log cumulative hazard moves with the shape through the scale too.
    tilt = special.digamma(2) - special.digamma(1 + 1 / k)
    se = compute_joint_se(X, k**2, -tilt, (np.pi**2 / 6 + tilt**2) / k**2)
    assert_allclose([*fit.se, fit.params_se["shape"]], se, rtol=1e-6)


def test_expected_information_of_a_beta_fit():
    fit, X = fit_asymptotic_model("beta", "beta"), load_case_data(CASES["beta"])["X"]
    phi, mu = fit.params["precision"], special.expit(X @ fit.coef)
    a, b, total = (special.polygamma(1, x) for x in (mu * phi, (1 - mu) * phi, phi))
    slope = phi * mu * (1 - mu)
    se = compute_joint_se(
        X,
        slope**2 * (a + b),
        slope * (mu * a - (1 - mu) * b),
        mu**2 * a + (1 - mu) ** 2 * b - total,
    )
    assert_allclose([*fit.se, fit.params_se["precision"]], se, rtol=1e-6)


def test_expected_information_of_a_student_t_fit():
    fit, X = fit_asymptotic_model("student_t", "student_t"), load_case_data(CASES["student_t"])["X"]
    scale = fit.params["scale"]
    se = compute_joint_se(X, 5 / 7 / scale**2, 0, 8 / 7 / scale**2)
    assert_allclose([*fit.se, fit.params_se["scale"]], se, rtol=1e-6)


def test_observed_information_of_a_negative_binomial_fit():
    X, y = simulate("negative_binomial")
    fit = jaxglm.fit(X, y, "negative_binomial", information="observed", small_sample=False)
    theta, mu = fit.params["theta"], np.exp(X @ fit.coef)
    trigammas = special.polygamma(1, theta) - special.polygamma(1, theta + y)
    se = compute_joint_se(
        X,
        theta * mu * (theta + y) / (theta + mu) ** 2,
        -mu * (y - mu) / (theta + mu) ** 2,
        trigammas - 1 / theta + 2 / (theta + mu) - (theta + y) / (theta + mu) ** 2,
    )
    assert_allclose([*fit.se, fit.params_se["theta"]], se, rtol=1e-6)


def test_the_deviance_saturates_at_the_best_mean_not_at_y():
    fit, data = fit_asymptotic_model("weibull", "weibull"), load_case_data(CASES["weibull"])
    k = fit.params["shape"]
    hazard = (data["y"] * special.gamma(1 + 1 / k) / np.exp(data["X"] @ fit.coef)) ** k
    assert_allclose(fit.deviance, 2 * np.sum(hazard - np.log(hazard) - 1), rtol=1e-6)


def test_censoring_has_no_expected_information():
    with pytest.raises(ValueError, match="observed"):
        fit_asymptotic_model("weibull_censored", "weibull", information="expected")


def test_an_event_indicator_must_be_zero_or_one():
    data = load_case_data(CASES["weibull_censored"])
    data["aux"]["event"] += 1
    with pytest.raises(ValueError, match="event"):
        jaxglm.fit(family="weibull", **data)


def test_small_sample_widens_the_covariance_and_tests_with_t():
    X, y = simulate("negative_binomial")
    baseline = jaxglm.fit(X, y, "negative_binomial", small_sample=False)
    corrected = jaxglm.fit(X, y, "negative_binomial")
    assert_allclose(corrected.coef, baseline.coef, rtol=1e-12)
    assert_allclose(corrected.cov, baseline.cov * 40 / 37, rtol=1e-12)
    assert_allclose(baseline.p_value, 2 * stats.norm.sf(abs(baseline.statistic)), rtol=1e-9)
    assert_allclose(corrected.p_value, 2 * stats.t.sf(abs(corrected.statistic), 37), rtol=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "poisson", families.negative_binomial(2)], ids=str)
def test_small_sample_has_no_effect_without_auxiliary_parameters(family):
    X, y = simulate()
    baseline = jaxglm.fit(X, y, family, small_sample=False)
    assert_same_fit(jaxglm.fit(X, y, family), baseline, ("se", "p_value"), rtol=1e-12)


@pytest.mark.slow
def test_null_genes_three_against_three_reject_five_percent():
    X = np.column_stack([np.ones(6), np.arange(6) < 3])
    y = np.random.default_rng(0).negative_binomial(5, 5 / 105, (20_000, 6))
    fits = fit_silently(X, y, "negative_binomial")
    assert fits.converged.all()
    assert 0.04 < np.mean(fits.p_value[:, 1] < 0.05) < 0.06


def test_the_auxiliary_parameter_is_estimated_per_model():
    X, y = simulate("weibull")
    powers = np.array([1, 0.01, 0.1, 0.5, 0.9, 2, 6, 10])
    fits = jaxglm.fit(X, y ** powers[:, None], "weibull")
    assert_allclose(fits.params["shape"] * powers, fits.params["shape"][0], rtol=1e-6)
    assert_allclose(fits.coef[:, 1] / powers, fits.coef[0, 1], rtol=1e-6)


def test_fixing_parameters_at_their_estimates_keeps_the_coefficients():
    X, y = simulate("negative_binomial", models=(8,))
    free = jaxglm.fit(X, y, "negative_binomial", small_sample=False)
    fixed = jaxglm.fit(X, y, families.negative_binomial(theta=free.params["theta"]))
    assert_allclose(fixed.coef, free.coef, atol=1e-7)
    assert_allclose(fixed.se, free.se, rtol=1e-6)
    assert_allclose(fixed.aic, free.aic - 2, rtol=1e-9)


def test_an_array_of_fixed_parameters_makes_a_batch():
    X, y = simulate("negative_binomial")
    theta = np.array([0.5, -1, 4, np.nan, np.inf])
    fits = fit_silently(X, y, families.negative_binomial(theta))
    assert_array_equal(fits.status == Status.INVALID_INPUT, [False, True, False, True, False])
    assert_same_fit(fits[2], jaxglm.fit(X, y, families.negative_binomial().fix(theta=4)))
    assert_same_fit(fits[4], jaxglm.fit(X, y, "poisson"))


def test_a_weibull_of_shape_one_is_exponential():
    X, y = simulate("weibull")
    exponential = jaxglm.fit(X, y, families.gamma("log").fix(dispersion=1))
    weibull = jaxglm.fit(X, y, families.weibull(shape=1))
    assert_same_fit(weibull, exponential, ("coef", "se", "deviance", "loglik"))


@pytest.mark.slow
def test_two_auxiliary_parameters():
    y = 3 + 2 * np.random.default_rng(0).standard_t(3, 60)
    fit = jaxglm.fit(np.ones((60, 1)), y, families.student_t(df=None))
    best = np.array([fit.params["df"], fit.coef[0], fit.params["scale"]])
    assert_allclose(best, stats.t.fit(y), rtol=1e-3)
    assert_allclose(fit.loglik, stats.t.logpdf(y, *best).sum(), rtol=1e-10)
    assert fit.loglik >= stats.t.logpdf(y, *stats.t.fit(y)).sum() - 1e-10


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_scale_far_from_its_start_value(unit):
    data = load_case_data(CASES["student_t"])
    fit = jaxglm.fit(data["X"], unit * data["y"], "student_t")
    assert_allclose(fit.coef / unit, CASES["student_t"]["expect"]["coef"], rtol=1e-6)
    assert_allclose(fit.params["scale"] / unit, CASES["student_t"]["params"]["scale"], rtol=1e-6)
