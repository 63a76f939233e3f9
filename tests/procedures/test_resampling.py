import jax
import numpy as np
import optax
import pytest
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from sklearn.linear_model import Lasso, PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

import jaxglm
from jaxglm import FitWarning, Status, penalties

N, RESAMPLE_COUNT = 40, 4000
ONES = np.ones((N, 1))
SKEWED = np.random.default_rng(0).exponential(size=N) ** 1.5
ALPHAS = np.array([10, 0.3, 0.03, 1e-3])


def test_each_resample_is_the_fit_to_rows_drawn_with_their_weights_and_offsets():
    X, y = simulate()
    weights, offset = np.linspace(1, 2, N), np.linspace(0, 1, N)
    actual = jaxglm.bootstrap(
        jaxglm.fit(X, y, "poisson", weights=weights, offset=offset), 16, seed=3
    )
    rows = np.random.default_rng(3).integers(N, size=(16, N))
    expected = jaxglm.fit(X[rows], y[rows], "poisson", weights=weights[rows], offset=offset[rows])
    assert_allclose(actual.coef, expected.coef, atol=1e-7)
    assert_allclose(
        actual.conf_int(0.8), np.quantile(expected.coef, [0.1, 0.9], axis=0).T, atol=1e-7
    )
    assert_allclose(actual.se, expected.coef.std(0, ddof=1), rtol=1e-5)
    assert actual.n_failed == 0


@pytest.mark.parametrize("size", [1, 2])
def test_bca_for_a_mean_agrees_with_scipy(size):
    """For a mean the jackknife is exact, and equal clusters act as their means."""
    clusters = np.arange(N) // size if size > 1 else None
    actual = jaxglm.bootstrap(jaxglm.fit(ONES, SKEWED), RESAMPLE_COUNT, clusters=clusters)
    means = SKEWED.reshape(-1, size).mean(1)
    draws = type("Draws", (), {"bootstrap_distribution": actual.coef[:, 0]})
    expected = stats.bootstrap((means,), np.mean, n_resamples=0, bootstrap_result=draws)
    assert_allclose(actual.conf_int(method="bca")[0], expected.confidence_interval, rtol=1e-3)
    assert_allclose(actual.se, means.std() / np.sqrt(len(means)), rtol=0.05)


def test_a_frequency_stands_for_rows_that_are_drawn_separately():
    frequency = np.arange(N) % 5 * 3
    actual = jaxglm.bootstrap(jaxglm.fit(ONES, SKEWED, frequency=frequency), RESAMPLE_COUNT)
    assert_allclose(
        actual.se, np.repeat(SKEWED, frequency).std() / frequency.sum() ** 0.5, rtol=0.05
    )


def test_a_batch_draws_jointly_and_only_from_the_rows_that_each_model_has():
    y = np.stack([SKEWED, 2 * SKEWED, np.where(np.arange(N) % 10, np.nan, SKEWED)])
    actual = jaxglm.bootstrap(jaxglm.fit(ONES, y, missing="drop"), RESAMPLE_COUNT)
    assert actual.coef.shape == (RESAMPLE_COUNT, 3, 1) and actual.conf_int().shape == (3, 1, 2)
    assert_allclose(actual.coef[:, 1], 2 * actual.coef[:, 0])
    assert_allclose(actual.se[2], SKEWED[::10].std() / 2, rtol=0.05)


def test_resamples_that_lose_a_coefficient_are_counted():
    X, y = simulate()
    X[:, 2], y[:2] = np.arange(N) < 2, [3, 0]
    with pytest.warns(FitWarning, match="of 16 resamples"):
        actual = jaxglm.bootstrap(jaxglm.fit(X, y, "poisson"), 16, seed=3)
    rows = np.random.default_rng(3).integers(N, size=(16, N))
    lacks_first, has_second = (rows != 0).all(1), (rows == 1).any(1)
    assert_array_equal(np.isnan(actual.coef), lacks_first[:, None] & [False, False, True])
    assert_array_equal(actual.status == Status.SEPARATED, lacks_first & has_second)
    assert actual.n_failed == lacks_first.sum() > 0
    # Only the row with no events is drawn there, so the rate ratio is zero.
    assert_array_equal(np.isneginf(actual.conf_int()), [[0, 0], [0, 0], [1, 0]])
    assert np.isfinite(actual.conf_int()[:, 1]).all()


def test_a_fit_by_optax_is_repeated_by_optax():
    X, y = simulate("gaussian")
    actual = jaxglm.bootstrap(jaxglm.fit(X, y, solver=optax.lbfgs()), 16, seed=3)
    rows = np.random.default_rng(3).integers(N, size=(16, N))
    assert_allclose(actual.coef, [np.linalg.lstsq(X[i], y[i])[0] for i in rows], atol=1e-6)


def test_a_column_aliased_in_the_fit_is_no_failure():
    X, y = simulate()
    actual = jaxglm.bootstrap(fit_silently(X[:, [0, 1, 1]], y, "poisson"), 16)
    assert actual.n_failed == 0
    assert_array_equal(np.isnan(actual.conf_int()).any(1), [False, False, True])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({}, {"n_resamples": 0}, "n_resamples must be"),
        ({}, {"clusters": np.arange(5)}, "a label per row"),
        ({}, {"clusters": np.zeros(N)}, "at least two"),
        ({}, {"clusters": np.r_[np.nan, 1:N]}, "missing labels"),
        ({}, {"clusters": [None] + ["a"] * (N - 1)}, "missing labels"),
        ({"keep_data": False}, {}, "keep_data"),
        ({"frequency": np.full(N, 0.5)}, {}, "whole"),
    ],
)
def test_bootstrap_rejects(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.bootstrap(jaxglm.fit(ONES, SKEWED, **arguments), **options)


def test_weighted_ridge_agrees_with_scikit_learn():
    X, y = simulate()
    exposure = np.linspace(0.5, 2, N)
    ridge = penalties.ridge(ALPHAS)
    actual = jaxglm.cross_validate(X, y / exposure, "poisson", ridge, 3, weights=exposure)

    def fit_sklearn(alpha, rows):
        model = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12)
        return model.fit(X[rows, 1:], (y / exposure)[rows], exposure[rows])

    def compute_deviance(alpha, test):
        mean = fit_sklearn(alpha, ~test).predict(X[test, 1:])
        return mean_poisson_deviance((y / exposure)[test], mean, sample_weight=exposure[test])

    expected = np.array(
        [[compute_deviance(alpha, actual.fold == k) for alpha in ALPHAS] for k in range(3)]
    )
    assert_allclose(actual.deviance, expected, rtol=1e-6)
    assert sorted(np.bincount(actual.fold)) == [13, 13, 14]
    mean, best = expected.mean(0), expected.mean(0).argmin()
    assert actual.best_alpha == ALPHAS[best]
    assert actual.alpha_1se == ALPHAS[mean <= mean[best] + stats.sem(expected[:, best])].max()
    assert_allclose(actual.fit.coef[1:], fit_sklearn(ALPHAS[best], slice(None)).coef_, rtol=1e-6)


def test_lasso_with_groups_and_an_offset_agrees_with_scikit_learn():
    X, y = simulate("gaussian")
    groups, offset = np.array(list("abcdefg"))[np.arange(N) % 7], np.linspace(0, 1, N)
    actual = jaxglm.cross_validate(
        X, y + offset, "gaussian", penalties.lasso(ALPHAS), 3, groups=groups, offset=offset
    )
    assert all(len(set(actual.fold[groups == label])) == 1 for label in set(groups))
    for (k, j), deviance in np.ndenumerate(actual.deviance):
        test = actual.fold == k
        model = Lasso(ALPHAS[j], tol=1e-12).fit(X[~test, 1:], y[~test])
        assert_allclose(deviance, np.mean((y[test] - model.predict(X[test, 1:])) ** 2), rtol=1e-6)


def test_a_sparse_design_with_a_missing_row():
    X, y = simulate("gaussian")
    X[0, 1], X[::2, 2] = np.nan, 0
    ridge = penalties.ridge([1e-9, 1e-10])
    actual = jaxglm.cross_validate(sparse.csr_array(X), y, "gaussian", ridge, 3, missing="drop")
    X, y, test = X[1:], y[1:], actual.fold[1:] == 0
    errors = y[test] - X[test] @ np.linalg.lstsq(X[~test], y[~test])[0]
    assert_allclose(actual.deviance[0], np.mean(errors**2), rtol=1e-6)

    resampled, rows = (
        jaxglm.bootstrap(actual.fit, 16),
        np.random.default_rng(0).integers(39, size=(16, 39)),
    )
    assert_allclose(resampled.coef, [np.linalg.lstsq(X[i], y[i])[0] for i in rows], atol=1e-6)
    lower, upper = resampled.conf_int(method="bca").T
    assert ((lower < actual.fit.coef) & (actual.fit.coef < upper)).all()


def test_an_auxiliary_parameter_is_scored_by_its_likelihood():
    X, y = simulate("weibull")
    options = {"penalty": penalties.ridge(ALPHAS[2]), "information": "observed"}
    actual = jaxglm.cross_validate(X, y, "weibull", folds=3, **options)
    test = actual.fold == 0
    fit = jaxglm.fit(X[~test], y[~test], "weibull", **options)
    shape, mean = fit.params["shape"], np.exp(X[test] @ fit.coef)
    truth = stats.weibull_min(shape, scale=mean / special.gamma(1 + 1 / shape))
    assert_allclose(actual.deviance[0, 0], -2 * truth.logpdf(y[test]).mean(), rtol=1e-6)


@pytest.mark.slow
def test_an_alpha_whose_fits_fail_is_never_chosen():
    X, _ = simulate()
    with pytest.warns(FitWarning, match="SEPARATED"):
        actual = jaxglm.cross_validate(X, X[:, 1] > 0, "binomial", penalties.ridge([0, 0.1]), 3)
    assert np.isnan(actual.deviance[:, 0]).all() and actual.best_alpha == 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"groups": np.arange(N) % 2}, "as many groups"),
        ({"weights": np.arange(N) < 3}, "as many rows"),
        ({"y": np.ones((2, N))}, "one model"),
        ({"penalty": penalties.firth()}, "strengths to choose"),
        ({"penalty": penalties.ridge(ALPHAS[:, None])}, "vector of alphas"),
    ],
)
def test_cross_validate_rejects(changes, message):
    arguments = {"X": ONES, "y": SKEWED, "family": "gaussian", "penalty": penalties.ridge(ALPHAS)}
    with pytest.raises((ValueError, TypeError), match=message):
        jaxglm.cross_validate(**arguments | changes)


def test_jax_arrays_in_give_jax_arrays_out():
    actual = jaxglm.cross_validate(
        jax.numpy.asarray(ONES), SKEWED, "gaussian", penalties.ridge(1), 3
    )
    draws = jaxglm.bootstrap(actual.fit, 4).coef
    assert all(isinstance(x, jax.Array) and x.dtype == np.float32 for x in (actual.deviance, draws))
    test, rows = actual.fold == 0, np.random.default_rng(0).integers(N, size=(4, N))
    assert_allclose(actual.deviance[0], np.mean((SKEWED[test] - SKEWED[~test].mean()) ** 2), 1e-4)
    assert_allclose(draws[:, 0], SKEWED[rows].mean(1), rtol=1e-4)
