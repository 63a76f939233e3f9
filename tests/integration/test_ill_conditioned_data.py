"""Random inputs of the types in data/hard.json, verified without another GLM library."""

import numpy as np
import pytest
from helpers import (
    assert_solves_score_equations,
    compute_score_and_information,
    fit_silently,
    simulate,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import jaxglm
from benchmarks.sweep import judge, libraries, problems
from jaxglm import Status, families


def is_separated(X, y, family):
    """Whether some direction lowers no row's likelihood and raises one's: a linear program."""
    sign = 2 * y - 1 if family == "binomial" else -1.0 * (y == 0)
    signed_rows, interior_rows = sign[:, None] * X, X[sign == 0]
    best = optimize.linprog(
        -signed_rows.sum(0),
        -signed_rows,
        np.zeros(len(y)),
        interior_rows,
        np.zeros(len(interior_rows)),
        bounds=(-1, 1),
    )
    return -best.fun > 1e-7


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separation_is_reported_exactly_when_a_linear_program_finds_it(family):
    rng = np.random.default_rng(1)
    X = np.stack([np.ones((200, 14)), rng.normal(size=(200, 14)), rng.random((200, 14))], -1)
    X[::2, :, 2] = np.arange(14) < 3
    eta = np.einsum("bnp,bp->bn", X, rng.normal(size=(200, 3)) * 1.5)
    y = (
        rng.binomial(1, special.expit(eta))
        if family == "binomial"
        else rng.poisson(np.exp(eta - 1))
    )
    fits = fit_silently(X, y, family)
    separated = np.array([is_separated(*model, family) for model in zip(X, y, strict=True)])
    assert 20 < separated.sum() < 180
    assert_array_equal(fits.status, np.where(separated, Status.SEPARATED, Status.CONVERGED))
    link = "logit" if family == "binomial" else "log"
    for i in np.flatnonzero(~separated):
        assert_solves_score_equations(fits.coef[i], fits.se[i], X[i], y[i], family, link, 1e-5)


@pytest.mark.slow
def test_very_skewed_gamma_responses():
    X, _ = simulate()
    y = np.random.default_rng(2).gamma(0.08, np.exp(X @ [1, 2, -2]), (50, 40))
    fits = jaxglm.fit(X, y, families.gamma("log"))
    for coef, response in zip(fits.coef, y, strict=True):
        score, information = compute_score_and_information(X, response, coef, "gamma", "log")
        assert_allclose(np.linalg.solve(information, score), 0, atol=1e-6)


def test_identity_poisson_meets_the_conditions_for_a_constrained_maximum():
    rng = np.random.default_rng(3)
    X = np.column_stack([np.ones(24), rng.uniform(0, 5, 24)])
    y = rng.poisson(X @ [0.01, 0.7], (60, 24))
    fits = fit_silently(X, y, families.poisson("identity"))
    assert set(fits.status) == {Status.CONVERGED, Status.BOUNDARY}
    for coef, status, counts in zip(fits.coef, fits.status, y, strict=True):
        mu = X @ coef
        is_on_boundary = mu < 1e-7
        assert mu.min() > -1e-9
        assert is_on_boundary.any() == (status == Status.BOUNDARY)
        score = X.T @ (counts / np.where(is_on_boundary, 1, mu) - 1)
        # The score must point straight out of the valid region, or vanish.
        constraint_normals = np.column_stack([-X[is_on_boundary].T, np.zeros(2)])
        assert optimize.nnls(constraint_normals, score)[1] < 1e-4


@pytest.mark.parametrize("size", [1e-100, 1e-12, 1e12, 1e100])
@pytest.mark.parametrize("family", [families.gamma("log"), families.quasi_poisson()], ids=repr)
def test_the_unit_of_the_response_moves_only_the_intercept(family, size):
    X, y = simulate("gamma")
    baseline, scaled = jaxglm.fit(X, y, family), jaxglm.fit(X, y * size, family)
    assert_allclose(scaled.coef - [np.log(size), 0, 0], baseline.coef, rtol=1e-6)
    assert_allclose(scaled.se, baseline.se, rtol=1e-6)


@pytest.mark.parametrize("shift", [-800.0, -300.0, 300.0, 800.0])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_an_offset_in_the_hundreds_moves_only_the_intercept(family, shift):
    X, y = simulate(family)
    baseline, shifted = (
        jaxglm.fit(X, y, family),
        jaxglm.fit(X, y, family, offset=np.full(40, shift)),
    )
    assert_allclose(shifted.coef + np.array([shift, 0, 0]), baseline.coef, rtol=1e-6)
    assert_allclose(shifted.se, baseline.se, rtol=1e-6)
    assert_allclose(shifted.null_deviance, baseline.null_deviance, rtol=1e-9)


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_perfect_fit_converges(link):
    X, _ = simulate()
    eta = X @ [2, 0.5, -0.25]
    fit = jaxglm.fit(X, np.exp(eta) if link == "log" else eta, families.gaussian(link))
    assert_allclose(fit.coef, [2, 0.5, -0.25], rtol=1e-10)
    assert_allclose([fit.deviance, *fit.se], 0, atol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dependence_is_detected_despite_rounded_input(dtype):
    X, y = simulate()
    X[:, 2] = X[:, 1] / 3 + 0.7
    fit = fit_silently(X.astype(dtype), y, "poisson")
    assert (fit.status, fit.rank) == (Status.RANK_DEFICIENT, 2)
    assert_array_equal(np.isnan(fit.coef), [False, False, True])


def test_nearly_dependent_columns_are_kept():
    X, y = simulate()
    mixing = np.array([[1, 0, 0], [0, 1, 1], [0, 0, 2.0**-27]])
    fit, baseline = jaxglm.fit(X @ mixing, y, "poisson"), jaxglm.fit(X, y, "poisson")
    assert_allclose(mixing @ fit.coef, baseline.coef, rtol=1e-5)
    assert_allclose(fit.statistic[2], baseline.statistic[2], rtol=1e-5)


@pytest.mark.parametrize("start", [[30, 0, 0], [-30, 0, 0], [0, 20, -20]])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.slow("binomial")
def test_a_poor_start_reaches_the_same_maximum(family, start):
    X, y = simulate(family)
    fit = jaxglm.fit(X, y, family, start=np.array(start, dtype=float))
    assert_allclose(fit.coef, jaxglm.fit(X, y, family).coef, rtol=1e-6)


@pytest.mark.parametrize(
    "index",
    [
        pytest.param(9144, id="separated, with a first step that is cut short"),
        pytest.param(9792, id="a small exact difference between columns"),
        pytest.param(1652, id="a maximum on the boundary beside an outlier"),
        pytest.param(5200, id="an inverse link with responses over 15 orders of magnitude"),
    ],
)
@pytest.mark.slow
def test_problems_of_the_sweep(index):
    problem = problems.generate_problem(index)
    result = libraries.fit_unbatched(problem)
    assert judge.classify_result(problem, result, judge.is_separated(problem)) == (judge.RIGHT, "")
