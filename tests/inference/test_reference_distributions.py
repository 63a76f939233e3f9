"""Degrees of freedom with clusters and penalties, and a null hypothesis on a boundary."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import fit_silently, simulate
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from statsmodels.stats.sandwich_covariance import cov_cluster_2groups

import jaxglm
from jaxglm import Family, families, penalties
from jaxglm.inference.boundary import is_null_on_boundary

X, COUNTS = simulate("poisson")
Y, FIRM, YEAR = simulate("gaussian")[1], np.arange(40) // 8, np.arange(40) % 8
DATA = pd.DataFrame({"y": Y, "u": X[:, 1], "v": X[:, 2], "firm": FIRM, "year": YEAR})


def test_every_clustered_wald_result_uses_the_cluster_count():
    fit = jaxglm.fit(X, COUNTS, "poisson").robust(clusters=FIRM)
    p_value, quantile = 2 * stats.t.sf(abs(fit.statistic), 4), stats.t.ppf(0.975, 4)
    assert_allclose(fit.p_value, p_value)
    assert_allclose(fit.log_p_value, np.log(p_value))
    assert_allclose(fit.contrast(np.eye(3)).p_value, p_value)
    assert_allclose(fit.conf_int()[:, 1], fit.coef + quantile * fit.se)
    assert_allclose(fit.to_frame()["upper"], fit.coef + quantile * fit.se)
    band = fit.predict_interval(X[:2], scale="link")
    assert_allclose(band.upper, band.estimate + quantile * band.se)
    ratio = fit.coef[1:] @ np.linalg.solve(fit.cov[1:, 1:], fit.coef[1:]) / 2
    joint = fit.wald_test(np.eye(3)[1:])
    assert_allclose([joint.statistic, joint.df_resid], [ratio, 4])
    assert_allclose(joint.p_value, stats.f.sf(ratio, 2, 4))
    assert "Pr(>|t|)" in fit.summary()
    unclustered = fit.robust()
    assert_allclose(unclustered.p_value, 2 * stats.norm.sf(abs(unclustered.statistic)))


def test_each_model_counts_the_clusters_among_its_own_rows():
    fit = jaxglm.fit(X, Y, frequency=np.array([[5], [3], [1]]) > FIRM).robust(clusters=FIRM)
    reference = sm.OLS(Y[:24], X[:24]).fit("pinv", "cluster", {"groups": FIRM[:24]}, use_t=True)
    assert_allclose(fit.p_value[0], 2 * stats.t.sf(abs(fit.statistic[0]), 4))
    assert_allclose(fit[1].p_value, reference.pvalues)
    assert np.isnan(fit.p_value[2]).all()


def test_traced_clusters_use_the_cluster_count(x64):
    fit = jaxglm.fit(jnp.asarray(X), Y)
    reference = sm.OLS(Y, X).fit("pinv", "cluster", {"groups": FIRM}, use_t=True)
    compute_p_value = jax.jit(lambda labels: fit.robust(clusters=labels).p_value)
    assert_allclose(compute_p_value(FIRM - 1.0), reference.pvalues)
    assert np.isnan(compute_p_value(np.where(FIRM, FIRM, np.nan))).all()


@pytest.mark.parametrize(
    "clusters", [["firm", "year"], DATA[["firm", "year"]][::-1], [DATA.year[::-1], FIRM]]
)
def test_two_way_clusters_use_the_smaller_count(clusters):
    data = DATA.assign(y=Y + 3 * np.sin(FIRM) + 3 * np.cos(YEAR))
    fit = jaxglm.glm("y ~ u", data).robust(clusters=clusters)
    expected = cov_cluster_2groups(sm.OLS(data.y, X[:, :2]).fit(), FIRM, YEAR)[0]
    assert_allclose(fit.cov, expected)
    assert_allclose(fit.p_value, 2 * stats.t.sf(abs(fit.statistic), 4))


def compute_zero_inflated(y, mu, log_mu, odds):
    count = y * log_mu - mu - gammaln(y + 1)
    return jnp.where(y == 0, jnp.logaddexp(jnp.log(odds), -mu), count) - jnp.log1p(odds)


def compute_nb2(y, mu, alpha):
    constant = gammaln(y + 1 / alpha) - gammaln(1 / alpha) - gammaln(y + 1)
    return constant + y * jnp.log(alpha * mu) - (y + 1 / alpha) * jnp.log1p(alpha * mu)


POISSON, NEGATIVE_BINOMIAL = families.poisson(), families.negative_binomial()
GEOMETRIC = Family(lambda y, mu: compute_nb2(y, mu, 1.0), "log", "count")


@pytest.mark.parametrize(
    ("reduced", "full", "expected"),
    [
        (POISSON, NEGATIVE_BINOMIAL, True),
        (POISSON, Family(compute_nb2, "log", "count", {"alpha": 0.5}), True),
        (POISSON, Family(compute_zero_inflated, "log", "count", {"odds": 0.5}), True),
        (families.gaussian().fix(dispersion=4), families.student_t(None, 2), True),
        (families.negative_binomial([2, np.inf]), NEGATIVE_BINOMIAL, [False, True]),
        (GEOMETRIC, NEGATIVE_BINOMIAL, False),
        (families.weibull(1), families.weibull(), False),
        (families.gamma("log").fix(dispersion=1), families.weibull(), False),
    ],
    ids=str,
)
def test_the_families_decide_whether_a_null_is_on_the_boundary(reduced, full, expected):
    assert_array_equal(is_null_on_boundary(reduced, full, (), ()), expected)


def test_a_null_on_the_boundary_uses_the_mixture():
    y = simulate("negative_binomial")[1]
    full = jaxglm.fit(X, y, NEGATIVE_BINOMIAL)
    reference = sm.NegativeBinomial(y, X).fit(method="newton", start_params=[2, 0, 0, 0.5], disp=0)
    for width, tails in ((3, [1]), (2, [1, 2])):
        result = jaxglm.compare(jaxglm.fit(X[:, :width], y, POISSON), full)
        statistic = 2 * (reference.llf - sm.Poisson(y, X[:, :width]).fit(disp=0).llf)
        expected = stats.chi2.sf(statistic, tails).sum() / 2
        assert_allclose([result.p_value, result.log_p_value], [expected, np.log(expected)], 1e-6)
    interior = jaxglm.compare(jaxglm.fit(X, y, families.negative_binomial(2)), full)
    assert_allclose(interior.p_value, stats.chi2.sf(interior.statistic, 1))


def test_a_full_fit_on_the_boundary_has_a_p_value_of_one():
    y = np.round(np.exp(X @ [1.5, 0.4, -0.3]))
    result = jaxglm.compare(jaxglm.fit(X, y, POISSON), fit_silently(X, y, NEGATIVE_BINOMIAL))
    assert (result.statistic, result.p_value, result.log_p_value) == (0, 1, 0)


def compute_hat_trace(design, l2, weights=1.0):
    gram = design.T * weights @ design
    return np.trace(np.linalg.solve(gram + np.diag(l2), gram))


@pytest.mark.parametrize("keep_data", [True, False])
def test_ridge_uses_the_trace_of_the_hat_matrix(keep_data):
    alphas = np.array([0, 0.5, 50])
    fit = jaxglm.fit(X, Y, penalty=penalties.ridge(alphas), keep_data=keep_data)
    df = np.array([compute_hat_trace(X, 40 * alpha * np.array([0, 1, 1])) for alpha in alphas])
    squares = ((Y - fit.coef @ X.T) ** 2).sum(-1)
    assert_allclose(fit.df_resid, 40 - df)
    assert_allclose(fit[1].dispersion, (squares / (40 - df))[1])
    if keep_data:
        loglik = -20 * (np.log(2 * np.pi * squares / 40) + 1)
        assert_allclose(fit.aic, 2 * (df + 1) - 2 * loglik)
        assert_allclose(fit.bic, np.log(40) * (df + 1) - 2 * loglik)
        assert_allclose(fit.information(), X.T @ X / (squares / (40 - df))[:, None, None])


@pytest.mark.parametrize("l1_ratio", [1, 0.7])
def test_the_lasso_counts_only_nonzero_coefficients(l1_ratio):
    alphas = np.array([10, 1.5, 0.01])
    fit = jaxglm.fit(X, COUNTS, POISSON, penalty=penalties.elastic_net(alphas, l1_ratio))
    assert len(set((fit.coef != 0).sum(-1))) > 1
    for coef, alpha, df_resid in zip(fit.coef, alphas, fit.df_resid, strict=True):
        l2 = 40 * alpha * (1 - l1_ratio) * np.array([0, 1, 1])
        df = compute_hat_trace(X[:, coef != 0], l2[coef != 0], np.exp(X @ coef))
        assert_allclose(df_resid, 40 - df)


def test_a_column_that_the_lasso_uses_twice_counts_once():
    fit = jaxglm.fit(X[:, [0, 1, 1]], Y, penalty=penalties.lasso(0.01), start=[0, 0.1, 0.1])
    assert fit.df_resid == 38


@pytest.mark.parametrize(
    ("convert", "options"),
    [(np.asarray, {}), (sparse.csr_array, {}), (np.asarray, {"solver": optax.lbfgs()})],
    ids=["dense", "sparse", "optax"],
)
def test_more_columns_than_rows_leave_a_dispersion(convert, options):
    wide, y = X[:2], Y[:2]
    fit = jaxglm.fit(convert(wide), y, penalty=penalties.ridge(1, np.ones(3)), **options)
    df_resid = 2 - compute_hat_trace(wide, np.full(3, 2))
    assert_allclose(fit.df_resid, df_resid)
    assert_allclose(fit.dispersion, ((y - wide @ fit.coef) ** 2).sum() / df_resid)


def test_each_group_has_its_own_effective_degrees_of_freedom():
    data = DATA.assign(site=FIRM < 2)
    fit = jaxglm.glm("y ~ u + v", data, by="site", penalty=penalties.ridge(1), keep_data=False)
    expected = [len(x) - compute_hat_trace(x, [0, len(x), len(x)]) for x in (X[16:], X[:16])]
    assert_allclose(fit.df_resid, expected)


def test_effective_degrees_of_freedom_have_a_derivative(x64):
    def compute_df_resid(alpha):
        return jaxglm.fit(X, Y, penalty=penalties.ridge(alpha), keep_data=False).df_resid

    value, derivative = jax.jit(jax.value_and_grad(compute_df_resid))(0.5)
    eigenvalues = np.linalg.eigvalsh(np.cov(X[:, 1:].T, bias=True))
    assert_allclose(value, 39 - (eigenvalues / (eigenvalues + 0.5)).sum())
    assert_allclose(derivative, (eigenvalues / (eigenvalues + 0.5) ** 2).sum())


def test_drop1_of_an_intercept_only_model_is_empty():
    for options, shape in (({}, (0,)), ({"by": "firm"}, (5, 0))):
        tests = jaxglm.glm("y ~ 1", DATA, **options).drop1()
        assert tests.names == ()
        assert tests.p_value.shape == tests.df.shape == tests.df_resid.shape == shape
