"""Automatic grids, standardised penalties, and cross-validation of a formula."""

import numpy as np
import pytest
from formula.formula_helpers import simulate_trial
from helpers import simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxglm
from jaxglm import FitWarning, cross_validate, families, glm, penalties

DATA = simulate_trial()


def test_a_penalty_without_alpha_is_for_cross_validation():
    with pytest.raises(ValueError, match="choose it with cross_validate"):
        jaxglm.fit(*simulate(), "poisson", penalty=penalties.lasso())
    with pytest.raises(TypeError, match="standardize must be"):
        penalties.ridge(1, standardize="yes")


@pytest.mark.slow
def test_a_formula_takes_column_names_and_the_callers_variables():
    data, shift = DATA.assign(x=DATA.x.mask(DATA.index == 3)), 2  # noqa: F841
    formula, lasso = "count ~ I(x + shift) + arm + offset(log(time))", penalties.lasso()
    with pytest.warns(FitWarning, match="dropped 1 of 60") as warnings:
        actual = cross_validate(formula, data, "poisson", lasso, 3, weights="w", groups="dose")
    assert len(warnings) == 1 and actual.fit.formula == formula
    rows = data.dropna()
    X = np.column_stack([np.ones(59), rows.x + 2, rows.arm == "treated"])
    arguments = {"weights": rows.w, "offset": np.log(rows.time), "folds": rows.dose}
    expected = cross_validate(X, rows["count"], "poisson", lasso, **arguments)
    assert_allclose(np.sort(actual.deviance, 0), np.sort(expected.deviance, 0), rtol=1e-6)
    assert_allclose(actual.fit.predict(rows), expected.fit.predict(), rtol=1e-6)
    with pytest.raises(ValueError, match="one model"):
        cross_validate("count ~ x + time", DATA, "poisson", lasso, by="arm")
    with pytest.raises(ValueError, match="no column that varies"):
        cross_validate("count ~ 1", DATA, "poisson", lasso)


@pytest.mark.slow
@pytest.mark.parametrize("build_penalty", [penalties.lasso, penalties.ridge, penalties.elastic_net])
def test_the_grid_spans_all_models_whatever_the_units(build_penalty):
    X, y = simulate("gaussian")
    X, y = X * [1, 1e5, 1e-3], y * 1e6
    alphas = cross_validate(X, y, "gaussian", build_penalty(), 3).alphas
    path = jaxglm.fit(X, y, penalty=build_penalty(alphas[[0, 1, -1]])).coef
    expected = np.linalg.lstsq(X, y)[0]
    assert (abs(path[0, 1:]) <= 2e-3 * abs(expected[1:])).all() and path[1, 1] != 0
    assert_allclose(path[-1], expected, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_standardising_equals_dividing_the_columns_by_their_deviations(convert):
    (X, y), weights = simulate(), 1 + np.arange(40) % 3
    X = np.column_stack([X * [1, 1e3, 1e-2], np.zeros(40)])
    deviations = np.sqrt(np.diag(np.cov(X.T, aweights=weights, ddof=0)))
    deviations[[0, 3]] = 1
    penalty = penalties.elastic_net(0.3, standardize=True)
    actual = jaxglm.fit(convert(X), y, "poisson", weights=weights, penalty=penalty)
    expected = jaxglm.fit(
        X / deviations, y, "poisson", weights=weights, penalty=penalties.elastic_net(0.3)
    )
    assert_allclose(actual.coef * deviations, expected.coef, rtol=1e-6)
    assert_allclose(actual.df_resid, expected.df_resid, rtol=1e-6)


@pytest.mark.slow
def test_classes_are_scored_by_their_likelihood():
    formula, family = "dose ~ x + time", families.multinomial()
    actual = cross_validate(formula, DATA, family, penalties.lasso(standardize=True), 3)
    first, second = (
        glm(formula, DATA, family, penalty=penalties.lasso(alpha, standardize=True))
        for alpha in actual.alphas[:2]
    )
    assert_array_equal(first.coef[:, 1:], 0)
    assert second.coef[:, 1:].any()
    test, penalty = actual.fold == 0, penalties.lasso(actual.alphas[20], standardize=True)
    fit = glm(formula, DATA[~test], family, penalty=penalty)
    is_observed = DATA.dose[test].to_numpy()[:, None] == np.array(fit.classes)
    expected = -2 * np.log(fit.predict(DATA[test])[is_observed]).mean()
    assert_allclose(actual.deviance[0, 20], expected, rtol=1e-6)
