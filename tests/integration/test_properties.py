"""Changes to the data that must change nothing, on seeded random problems."""

import numpy as np
import pytest
from helpers import ESTIMATES, assert_same_fit, fit_silently, simulate
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import families

FAMILIES = {
    "gaussian": families.gaussian(),
    "binomial": families.binomial("probit"),
    "poisson": families.poisson(),
    "gamma": families.gamma("log"),
    "negative_binomial": families.negative_binomial(),
    "weibull": families.weibull(),
}
FREE_OF_UNITS = ("deviance", "dispersion", "loglik")
ALL_MEMBERS = (*ESTIMATES, "p_value", "null_deviance", "loglik", "aic", "bic", "n_obs")


@pytest.fixture(params=[(name, seed) for name in FAMILIES for seed in range(3)], ids=str)
def problem(request):
    name, seed = request.param
    return *simulate(name, models=(8,), seed=seed), FAMILIES[name], np.random.default_rng(seed)


@pytest.mark.slow
def test_rescaling_columns(problem):
    X, y, family, rng = problem
    units = 10 ** rng.uniform(-9, 9, 3)
    scaled, baseline = jaxglm.fit(X * units, y, family), jaxglm.fit(X, y, family)
    assert_same_fit(scaled, baseline, (*FREE_OF_UNITS, "null_deviance", "statistic"))
    assert_allclose(scaled.coef * units, baseline.coef, atol=1e-7)


def test_shifting_columns(problem):
    X, y, family, rng = problem
    shift = np.r_[0, 10 ** rng.uniform(2, 7, 2)]
    shifted, baseline = jaxglm.fit(X + shift, y, family), jaxglm.fit(X, y, family)
    assert_same_fit(shifted, baseline, FREE_OF_UNITS)
    assert_allclose(shifted.coef[:, 1:], baseline.coef[:, 1:], atol=1e-7)
    assert_allclose(shifted.se[:, 1:], baseline.se[:, 1:], rtol=1e-6)


def test_permuting_columns(problem):
    X, y, family, _ = problem
    permuted, baseline = jaxglm.fit(X[:, ::-1], y, family), jaxglm.fit(X, y, family)
    assert_same_fit(permuted, baseline, (*FREE_OF_UNITS, "null_deviance"))
    assert_allclose(permuted.statistic[:, ::-1], baseline.statistic, atol=1e-6, rtol=1e-6)


def test_permuting_rows(problem):
    X, y, family, rng = problem
    order = rng.permutation(40)
    assert_same_fit(
        jaxglm.fit(X[order], y[:, order], family), jaxglm.fit(X, y, family), ALL_MEMBERS
    )


def test_frequency_repeats_rows(problem):
    X, y, family, rng = problem
    counts = rng.multinomial(60, np.full(40, 1 / 40))
    repeated = jaxglm.fit(X.repeat(counts, 0), y.repeat(counts, 1), family)
    assert_same_fit(jaxglm.fit(X, y, family, frequency=counts), repeated, ALL_MEMBERS)


@pytest.mark.slow("weibull", "negative_binomial")
def test_a_fit_is_independent_of_its_batch(problem):
    X, y, family, rng = problem
    others = np.array([np.full(40, np.nan), X[:, 1] > 0, y[0], 1e9 * y[1], np.ones(40), *y[2:5]])
    order = rng.permutation(8)
    moved = fit_silently(X, others[order], family)[int(np.argmax(order == 2))]
    assert_same_fit(moved, jaxglm.fit(X, y, family)[0], ALL_MEMBERS, rtol=1e-9)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_the_unit_of_weights_goes_into_the_dispersion(factor):
    X, y = simulate("gamma")
    weights = np.linspace(0.5, 2, 40)
    baseline = jaxglm.fit(X, y, FAMILIES["gamma"], weights=weights)
    scaled = jaxglm.fit(X, y, FAMILIES["gamma"], weights=factor * weights)
    assert_same_fit(scaled, baseline, ("coef", "se", "loglik"))
    assert_allclose(scaled.dispersion, factor * baseline.dispersion, rtol=1e-6)
