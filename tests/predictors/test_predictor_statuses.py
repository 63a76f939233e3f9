"""Statuses of models with several predictors, whose limits are simpler models."""

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxglm
from jaxglm import FitWarning, Status, families

X, COUNTS = simulate(models=(4,), n=60)
Z = np.column_stack([np.ones(60), np.arange(60) % 2])
CLASSES = np.digitize(X[:, 1] + np.random.default_rng(2).logistic(size=60), [-0.7, 0.7])


def test_a_separated_or_empty_class_leaves_the_logistic_model_of_the_others():
    two = np.minimum(CLASSES, 1)
    y = np.stack([CLASSES, np.where(X[:, 2] > 0.8, 2, two), two, two + 1])
    with pytest.warns(FitWarning, match="class 0 has no rows in 1 of the models"):
        fit = jaxglm.fit(X, y, "multinomial")
    assert_array_equal(fit.status, [Status.CONVERGED] + [Status.SEPARATED] * 3)
    for index in (1, 2):
        expected = sm.Logit(two[y[index] < 2], X[y[index] < 2]).fit(disp=False)
        assert_allclose(
            [fit.coef[index, 0], fit.se[index, 0]], [expected.params, expected.bse], 1e-6
        )
        assert np.isinf(fit.se[index, 1]).all()
    # Without the reference class, only differences between the others are determined.
    difference = fit[3].contrast("2:x1 - 1:x1")
    assert_allclose(
        [difference.estimate, difference.se], [expected.params[1], expected.bse[1]], 1e-6
    )


@pytest.mark.slow
def test_ordinal_limits():
    two = np.minimum(CLASSES, 1)
    y = np.stack([2 * two, two, np.digitize(X[:, 1], [-0.5, 0.5]), CLASSES])
    fit = fit_silently(X, y, "ordinal")
    assert_array_equal(
        fit.status, [Status.BOUNDARY] * 2 + [Status.SEPARATED, Status.RANK_DEFICIENT]
    )
    expected = sm.Logit(two, X).fit(disp=False)
    assert np.isnan(fit.coef[:, 0]).all()
    assert_allclose(fit.coef[:2, 1:], [expected.params[1:]] * 2, 1e-6)
    assert_allclose(fit.se[:2, 1:], [expected.bse[1:]] * 2, 1e-6)
    threshold = -expected.params[0]
    assert_allclose(fit.params["thresholds"][:2], [[threshold] * 2, [threshold, np.inf]], 1e-6)


@pytest.mark.slow
def test_no_excess_of_zeros_is_the_boundary_at_the_poisson_fit():
    y = COUNTS + 1
    y[1, :20:2] = 0
    fit = fit_silently(
        X, y, families.zero_inflated(), designs={"zero_probability": Z}, small_sample=False
    )
    assert_array_equal(fit.status, Status.BOUNDARY)
    expected = sm.Poisson(y[0], X).fit(disp=False)
    assert_allclose([fit.coef[0], fit.se[0]], [expected.params, expected.bse], 1e-6)
    assert_array_equal(np.isinf(fit.predictors["zero_probability"].se[:2]), [[1, 1], [0, 1]])


@pytest.mark.slow
def test_a_hurdles_zeros_identify_no_coefficient_of_mu():
    y = np.stack([(COUNTS[0] + 1) * (1 - Z[:, 1]), np.where(Z[:, 1], 1, COUNTS[0] * (CLASSES > 0))])
    fit = fit_silently(np.c_[X, Z[:, 1]], y, families.hurdle())
    assert_array_equal(fit.status, [Status.RANK_DEFICIENT, Status.SEPARATED])
    assert_array_equal(np.isfinite(fit.se), [[1, 1, 1, 0]] * 2)


def test_the_hurdle_density_has_no_cancellation_at_a_tiny_mean():
    eta = np.array([-900, -40, -12, -5, 1])
    expected = np.log(0.5 / 2 / special.exprel(np.exp(eta))) + eta
    assert_allclose(families.hurdle("poisson", 0.5).log_prob(2, eta), expected, rtol=1e-10)


@pytest.mark.slow
def test_a_sample_of_the_sweep_has_no_silently_wrong_result():
    from benchmarks.sweep import predictors

    cases = [predictors.generate_case(index) for index in range(2, 280, 7)] + [
        predictors.generate_case(380)
    ]
    with pytest.warns(FitWarning):
        fits = predictors.fit_cases("zero-inflated-poisson", cases)
    for index, case in enumerate(cases):
        assert fits[index].status or predictors.find_violation(case, fits[index]) is None
