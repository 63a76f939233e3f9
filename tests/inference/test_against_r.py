"""Intervals, tests and diagnostics on real data, against reference/inference.R."""

import functools

import numpy as np
import pytest
from helpers import load_case_data, load_reference
from numpy.testing import assert_allclose
from scipy import stats

import jaxglm
from jaxglm import families

R_RESULTS = load_reference("inference")
CASE_NAMES = [name for name in R_RESULTS if "/" in name]
# Refits are costly to compile, so they run on one case of each type.
REFITTED = ["gaussian/identity", "gamma/log", "binomial/logit", "poisson/log"]
A, NULLS, SHOWN = np.array([[0, 1, -1], [1, 2, 0.5]]), [0.1, -0.2], [0, 6, 19]


def assert_close(actual, expected, **options):
    assert_allclose(actual, np.array(expected, float), **{"rtol": 1e-6} | options)


@functools.cache
def fit_case(name, columns=3):
    family, link = name.split("/")
    data = load_case_data(R_RESULTS[name])
    return jaxglm.fit(
        data.pop("X")[:, :columns], family=getattr(families, family)(link=link), **data
    )


@pytest.mark.parametrize("name", CASE_NAMES)
@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_contrasts_are_multcomps(name, alternative):
    actual = fit_case(name).contrast(A, NULLS, alternative, level=0.9)
    for member, expected in R_RESULTS[name]["contrasts"][alternative].items():
        # multcomp subtracts one-sided tails from one, so the smallest suffer cancellation.
        assert_close(
            getattr(actual, member), expected, atol=1e-15 * (member == "p_value"), err_msg=member
        )


@pytest.mark.parametrize("name", CASE_NAMES)
def test_joint_test_is_multcomps(name):
    actual, expected = fit_case(name).wald_test(A, NULLS), R_RESULTS[name]["joint"]
    assert actual.df == 2
    assert_close(actual.statistic, expected["statistic"])
    assert_close(actual.p_value, expected["p_value"], rtol=1e-5)


@pytest.mark.parametrize("name", REFITTED)
@pytest.mark.slow
def test_profile_limits_are_the_roots_that_r_finds(name):
    fit, expected = fit_case(name), np.array(R_RESULTS[name]["profile"])
    assert_close(fit.conf_int(method="profile"), expected[:3])
    actual = fit.contrast(A, expected[3:, 0], method="profile")
    assert_close(np.stack([actual.lower, actual.upper], -1), expected[3:])
    assert_close(actual.p_value, [0.05, 0.05])


@pytest.mark.parametrize("name", REFITTED)
def test_drop1_is_anovas(name):
    actual = fit_case(name).drop1()
    assert_close(actual.statistic, R_RESULTS[name]["drop1"][0])
    assert_close(actual.p_value, R_RESULTS[name]["drop1"][1], rtol=1e-5)
    assert actual.df.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["gamma/log", "binomial/logit"])
@pytest.mark.parametrize("test", ["lr", "F", "score"])
def test_compare_is_anovas(name, test):
    actual = jaxglm.compare(fit_case(name, 1), fit_case(name), test)
    assert_close([actual.statistic, actual.p_value], R_RESULTS[name]["compare"][test], rtol=2e-6)
    assert actual.df == 2


@pytest.mark.parametrize("name", ["gaussian/identity", "gamma/log", "binomial/probit"])
@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_covariances_are_sandwichs(name, kind):
    case = R_RESULTS[name]
    clusters = load_case_data(case | {"y": case["clusters"]})["y"]
    assert_close(fit_case(name).robust(kind).cov, case["robust"][kind])
    assert_close(fit_case(name).robust(kind, clusters).cov, case["clustered"][kind])


@pytest.mark.parametrize("name", CASE_NAMES)
def test_intervals_for_the_mean(name):
    case, fit = R_RESULTS[name], fit_case(name)
    link, mean = fit.predict_interval(scale="link"), fit.predict_interval()
    assert_close(link.estimate[SHOWN], case["link"]["estimate"])
    assert_close(link.se[SHOWN], case["link"]["se"])
    assert_close(mean.se[SHOWN], case["mean_se"])
    assert_close(np.stack([mean.lower, mean.upper], -1)[SHOWN], case["mean_limits"])


@pytest.mark.parametrize("name", ["gamma/log", "binomial/probit", "quasi_poisson/log"])
def test_residuals_and_influence(name):
    case, fit = R_RESULTS[name], fit_case(name)
    for kind, expected in case["residuals"].items():
        assert_close(fit.residuals(kind)[SHOWN], expected, err_msg=kind)
    assert_close(fit.leverage()[SHOWN], case["leverage"])
    assert_close(fit.cooks_distance()[SHOWN], case["cooks_distance"])


def test_maximum_likelihood_dispersion_of_a_gamma():
    assert_close(fit_case("gamma/log").dispersion_ml, R_RESULTS["gamma/log"]["dispersion_ml"])


def test_weighted_linear_model_is_lms():
    case = R_RESULTS["linear"]
    data = load_case_data(case)
    fit = jaxglm.fit(**data)
    assert_close(fit.conf_int(0.9), case["conf_int"])
    assert_close([fit.r_squared, fit.adj_r_squared], case["r_squared"])
    origin = jaxglm.fit(**data | {"X": data["X"][:, 1:]})
    assert_close([origin.r_squared, origin.adj_r_squared], case["r_squared_through_origin"])

    rows = data["X"][SHOWN] + [0, 1, 1]
    new = fit.predict_interval(rows, kind="observation", weights=[1, 2, 3])
    assert_close(np.stack([new.estimate, new.lower, new.upper], -1), case["new"])
    old = fit.predict_interval(kind="observation")
    assert_close(np.stack([old.estimate, old.lower, old.upper], -1)[SHOWN], case["fitted"])


def test_negative_binomial_is_glm_nbs():
    case = R_RESULTS["negative_binomial"]
    fit = jaxglm.fit(**load_case_data(case), family="negative_binomial", small_sample=False)
    assert_close(fit.conf_int(method="profile"), case["profile"])
    drops = fit.drop1()
    assert_close(drops.statistic[1:], case["drop1"])
    assert_close(drops.p_value[1:], stats.chi2.sf(case["drop1"], 1))
    assert_close(fit.robust().cov, case["HC3"])
    assert_close(fit.residuals("pearson")[SHOWN], case["pearson"])
    assert_close(fit.leverage()[SHOWN], case["leverage"])
    against_poisson = jaxglm.compare(fit_case("poisson/log"), fit)
    assert_close([against_poisson.statistic, against_poisson.df], [case["against_poisson"], 1])


def test_censored_weibull_is_survregs():
    case = R_RESULTS["weibull"]
    fit = jaxglm.fit(**load_case_data(case), family="weibull", small_sample=False)
    assert_close(fit.drop1().statistic[1:], case["drop1"])
    assert_close(fit.robust("HC0").se[1:], case["robust_se"])
