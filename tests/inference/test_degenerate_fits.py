"""Inference under separation, aliasing, boundaries, repeated or missing rows and mixed batches."""

import jax
import numpy as np
import pytest
from helpers import compute_score_and_information, fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxglm
from jaxglm import Status, families, penalties

CUTOFF = stats.chi2.ppf(0.95, 1)
GROUP = np.arange(40) % 3
GROUPS = np.column_stack([np.ones(40), GROUP == 1, GROUP == 2])


def assert_same(actual, expected, rtol=1e-6):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=rtol, atol=1e-9)


def compute_logistic_lr_statistic(X, y, j, value, best):
    """The profile deviance by a general optimiser."""

    def compute_deviance(reduced):
        eta = X @ np.insert(reduced, j, value)
        slope = 2 * np.delete((special.expit(eta) - y) @ X, j)
        return 2 * (np.logaddexp(0, eta) - y * eta).sum(), slope

    return (
        optimize.minimize(compute_deviance, np.zeros(X.shape[1] - 1), jac=True, tol=1e-12).fun
        - best
    )


def test_a_group_of_zero_counts_has_a_one_sided_profile():
    y = simulate("poisson")[1] * (GROUP != 2)
    fit = fit_silently(GROUPS, y, "poisson")
    # Given the two groups' total, the empty group's count is binomial.
    total, ratio = y[GROUP == 0].sum(), 13 / 14
    upper = np.log(np.expm1(CUTOFF / (2 * total)) / ratio)
    limits = fit.conf_int(method="profile")
    assert_allclose(limits[2], [-np.inf, upper], 1e-6)
    assert np.isfinite(limits[:2]).all()
    assert_array_equal(fit.conf_int()[2], [-np.inf, np.inf])
    assert_allclose(fit.drop1().statistic[2], 2 * total * np.log1p(ratio))
    assert_allclose(fit.contrast([0, 0, 1], method="profile").p_value, fit.drop1().p_value[2])

    actual = fit.contrast([[1, 0, 0], [1, 0, 1]])
    assert_allclose(actual.se, [total**-0.5, np.inf])
    assert np.isnan(actual.p_value[1]) and np.isnan(fit.wald_test(np.eye(3)).p_value)
    assert_allclose(fit.leverage()[:3], [1 / 14, 1 / 13, 0])
    assert np.isfinite(fit.robust().se[:2]).all() and fit.robust().se[2] == np.inf
    band = fit.predict_interval()
    assert band.lower[2] == 0 and band.upper[2] == np.inf


@pytest.mark.slow
def test_complete_separation():
    X, _ = simulate("binomial")
    y = 1.0 * (X[:, 1] > 0)
    fit = fit_silently(X, y, "binomial")
    limits = fit.conf_int(method="profile")
    # The other two coefficients can be anything, as long as the slope is larger still.
    assert_array_equal(limits[[0, 2]], [[-np.inf, np.inf]] * 2)
    assert limits[1, 1] == np.inf
    assert_allclose(compute_logistic_lr_statistic(X, y, 1, limits[1, 0], 0), CUTOFF, 1e-6)
    curve = fit.profile([0, 1, 0])
    assert (np.diff(curve.loglik) > 0).all() and curve.loglik[-1] > -0.2


@pytest.mark.slow
def test_profile_stops_at_the_boundary_of_the_means_range():
    y = simulate("poisson")[1] * (GROUP != 0)
    fit = fit_silently(np.eye(3)[GROUP], y, families.poisson("identity"))
    assert fit.status == Status.BOUNDARY
    assert_allclose(fit.conf_int(method="profile")[0], [0, CUTOFF / (2 * 14)], 1e-6, 1e-7)


def test_aliased_columns():
    X, y = simulate("poisson")
    X[:, 2] = 0.1 * X[:, 1]
    fit, narrow = fit_silently(X, y, "poisson"), jaxglm.fit(X[:, :2], y, "poisson")
    for method in ("wald", "profile"):
        limits = fit.conf_int(method=method)
        assert_allclose(limits[:2], narrow.conf_int(method=method), 1e-6)
        assert np.isnan(limits[2]).all()
        actual = fit.contrast([[0, 1, 0.1], [0, 1, 0]], method=method)
        assert actual.estimable.tolist() == [True, False]
        assert_allclose(actual.upper, [limits[1, 1], np.nan], 1e-6)
    assert fit.drop1().df.tolist() == [1, 0, 0]
    assert np.isnan(fit.drop1().p_value[1:]).all()
    assert_allclose(fit.robust().se, [*narrow.robust().se, np.nan])
    assert_allclose(fit.score(fit.coef), 0, atol=1e-6)


def test_a_row_of_leverage_one_makes_only_its_robust_se_nan():
    X, y = simulate("gaussian")
    X[:, 2] = np.arange(40) == 0
    fit, reduced = jaxglm.fit(X, y), jaxglm.fit(X[1:, :2], y[1:])
    assert_allclose(fit.robust().se, [*reduced.robust().se, np.nan])
    assert_allclose(
        fit.robust().contrast([[0, 1, 0], [0, 1, 1]]).se, [reduced.robust().se[1], np.nan]
    )
    assert np.isnan(fit.cooks_distance()).tolist() == [True] + [False] * 39


@pytest.mark.slow
def test_frequencies_repeat_rows_and_missing_rows_are_excluded():
    X, y = simulate("gaussian", n=30)
    frequency, clusters = np.arange(30) % 3, np.array(list("abcdef")).repeat(5)
    frequency[:5] = 0
    X[7, 1] = np.nan
    rows = np.arange(30).repeat(frequency * (np.arange(30) != 7))
    compact, expanded = (
        jaxglm.fit(X, y, frequency=frequency, missing="drop"),
        jaxglm.fit(X[rows], y[rows]),
    )
    for kind in ("HC1", "HC3"):
        assert_allclose(compact.robust(kind).cov, expanded.robust(kind).cov)
        assert_allclose(
            compact.robust(kind, clusters).cov, expanded.robust(kind, clusters[rows]).cov
        )
    for member in ("leverage", "cooks_distance", "residuals"):
        assert_allclose(getattr(compact, member)()[rows], getattr(expanded, member)())
        assert np.isnan(getattr(compact, member)()[7]) and getattr(compact, member)()[0] == 0
    assert_same(compact.drop1(), expanded.drop1())
    assert_allclose(compact.conf_int(method="profile"), expanded.conf_int())


@pytest.mark.slow
def test_each_model_of_a_mixed_batch_is_as_it_would_be_alone():
    y = simulate("poisson", (3, 600))[1]
    y[0, 1, GROUP == 2], y[0, 2], y[2, 5, 0] = 0, 0, -1
    batch = fit_silently(GROUPS, y, "poisson")

    def compute_results(fit):
        return (
            fit.conf_int(method="profile"), fit.drop1(), fit.contrast([0, 1, -1]),
            fit.wald_test(np.eye(3)[1:]), fit.robust().se, fit.predict_interval().upper,
        )  # fmt: skip

    actual = compute_results(batch)
    for index in [(0, 0), (0, 1), (0, 2), (2, 599)]:
        alone = compute_results(fit_silently(GROUPS, y[index], "poisson"))
        selected = jax.tree.map(lambda x, index=index: x[index], actual)
        assert_same(selected, alone)
    assert np.isnan(actual[0][2, 5]).all() and np.isnan(actual[1].p_value[2, 5]).all()
    assert_allclose(batch.robust()[2, 7].se, actual[4][2, 7])


def test_compare_checks_every_pair_of_a_batch():
    X, y = simulate(models=(3,), designs=(3,))
    full = jaxglm.fit(X, y, "poisson")
    other_y, other_X = y.copy(), X[..., :2].copy()
    other_y[2], other_X[1] = y[2, ::-1], X[1, :, :2] ** 2
    with pytest.raises(ValueError, match=r"same y.*which model 2 does not"):
        jaxglm.compare(jaxglm.fit(X[..., :2], other_y, "poisson"), full)
    with pytest.raises(ValueError, match="cannot express its column 1 in model 1"):
        jaxglm.compare(jaxglm.fit(other_X, y, "poisson"), full)


def test_compare_broadcasts_one_reduced_model_against_many_designs():
    X, y = simulate("poisson")
    designs = np.repeat(X[None], 4, 0)
    designs[..., 2] = np.random.default_rng(1).normal(size=(4, 40))
    reduced, full = jaxglm.fit(X[:, :2], y, "poisson"), jaxglm.fit(designs, y, "poisson")
    assert_allclose(jaxglm.compare(reduced, full).statistic, reduced.deviance - full.deviance)
    coef = np.append(reduced.coef, 0)
    parts = [compute_score_and_information(design, y, coef, "poisson", "log") for design in designs]
    expected = [score @ np.linalg.solve(information, score) for score, information in parts]
    assert_allclose(jaxglm.compare(reduced, full, "score").statistic, expected, 1e-6)
    assert_same(
        [full.score(coef), full.information(coef)], [np.array(x) for x in zip(*parts, strict=True)]
    )


@pytest.mark.slow
def test_firth_profiles_use_the_prior_of_the_whole_design():
    X, _ = simulate("binomial")
    y = 1.0 * (X[:, 1] > 0)

    def minimize_objective(a=None, value=0):
        def compute_objective(coef):
            eta = X @ coef
            prior = np.linalg.slogdet(X.T * stats.logistic.pdf(eta) @ X)[1]
            return 2 * (np.logaddexp(0, eta) - y * eta).sum() - prior

        constraints = [] if a is None else {"type": "eq", "fun": lambda coef: coef @ a - value}
        # Far out, the penalised likelihood has two local maxima.
        starts = np.outer([0, 1, -1], [5, value / 2, 0]), np.outer([1, -1], [0, value / 2, 5])
        return np.nanmin([
            optimize.minimize(
                compute_objective, start, method="SLSQP", constraints=constraints, tol=1e-13
            ).fun
            for start in np.vstack(starts)
        ])  # fmt: skip

    fit, a = jaxglm.fit(X, y, "binomial", penalty=penalties.firth()), np.array([0, 2, 1])
    actual = fit.contrast(a, method="profile")
    assert_allclose(
        [minimize_objective(a, actual.lower), minimize_objective(a, actual.upper)],
        minimize_objective() + CUTOFF,
        1e-6,
    )
    lr_statistics = [minimize_objective(column) - minimize_objective() for column in np.eye(3)]
    assert_allclose(fit.drop1().statistic, lr_statistics, 1e-5)
    reduced = jaxglm.fit(X[:, :2], y, "binomial", penalty=penalties.firth())
    assert_allclose(jaxglm.compare(reduced, fit).statistic, lr_statistics[2], 1e-5)
    assert_allclose(
        fit.profile(a, [1.0, 2.0]).loglik,
        [-minimize_objective(a, 1) / 2, -minimize_objective(a, 2) / 2],
        1e-6,
    )


def test_shrinkage_gives_estimates_but_no_standard_errors():
    X, y = simulate("gaussian")
    fit = jaxglm.fit(X, y, penalty=penalties.lasso(0.1))
    actual = fit.contrast([1, 1, 0])
    assert_allclose(actual.estimate, fit.coef[:2].sum())
    assert np.isnan([actual.se, actual.p_value, fit.wald_test(np.eye(3)).p_value]).all()
    assert np.isnan(fit.cov).all() and np.isnan(fit.predict_interval().lower).all()
    for member in (fit.drop1, fit.robust, fit.leverage, lambda: fit.conf_int(method="profile")):
        with pytest.raises(ValueError, match="lasso"):
            member()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, X, y: fit.conf_int(95), "level must be"),
        (lambda fit, X, y: fit.conf_int(method="exact"), "method must be"),
        (lambda fit, X, y: fit.contrast([1, 0]), r"shape \(3,\)"),
        (lambda fit, X, y: fit.contrast([0, 0, 0]), "not zero"),
        (lambda fit, X, y: fit.contrast([0, 1, 0], alternative="two.sided"), "two-sided"),
        (lambda fit, X, y: fit.contrast("dose"), "column names"),
        (lambda fit, X, y: fit.wald_test([[0, 1, 0], [0, 2, 0]], 1), "contradicts"),
        (lambda fit, X, y: fit.robust("HC4"), "HC3"),
        (lambda fit, X, y: fit.robust(clusters=[1, 2]), "40 rows"),
        (lambda fit, X, y: fit.robust(clusters=np.ones(40)), "only one"),
        (lambda fit, X, y: fit.robust(clusters=["a", None] * 20), "missing label in row 1"),
        (lambda fit, X, y: fit.robust().drop1(), "robust covariance"),
        (lambda fit, X, y: fit.residuals("partial"), "pearson"),
        (lambda fit, X, y: fit.predict_interval(kind="observation"), "Gaussian"),
        (lambda fit, X, y: jaxglm.compare(fit, jaxglm.fit(X[:, :2], y, "poisson")), "order"),
        (lambda fit, X, y: jaxglm.compare(jaxglm.fit(X[1:, :2], y[1:], "poisson"), fit), "rows"),
        (lambda fit, X, y: jaxglm.compare(jaxglm.fit(X[:, :2], y + 1, "poisson"), fit), "same y"),
        (
            lambda fit, X, y: jaxglm.compare(jaxglm.fit(X[:, :2] ** 2, y, "poisson"), fit),
            "column 1",
        ),
        (lambda fit, X, y: jaxglm.compare(jaxglm.fit(X, y), fit), "families differ"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    X, y = simulate("poisson")
    with pytest.raises(ValueError, match=message):
        call(jaxglm.fit(X, y, "poisson"), X, y)
