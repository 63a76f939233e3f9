"""Each status means what the manual says: eagerly in float64, and under jit in float32."""

import enum
import functools
import re

import jax
import numpy as np
import pytest
from helpers import assert_solves_score_equations, fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxglm
from jaxglm import Status, families

RARE = np.arange(40) < 5


def make_logistic_models():
    X, y = simulate("binomial")
    repeated, rare = X[:, [0, 1, 1]], np.column_stack([X[:, :2], RARE])
    split, with_nan = 1.0 * (X[:, 1] > 0), np.where(np.arange(40) == 7, np.nan, y)
    return {
        "ordinary": (X, y, Status.CONVERGED),
        "repeated column": (repeated, y, Status.RANK_DEFICIENT),
        "complete separation": (X, split, Status.SEPARATED),
        "quasi separation": (rare, np.where(RARE, 1, y), Status.SEPARATED),
        "all ones": (X, np.ones(40), Status.SEPARATED),
        "separated and deficient": (repeated, split, Status.SEPARATED),
        "outside the support": (X, 2 * y, Status.INVALID_INPUT),
        "invalid and deficient": (repeated, with_nan, Status.INVALID_INPUT),
        "infinite design": (np.where(X > 1.5, np.inf, X), y, Status.INVALID_INPUT),
    }


MODELS = make_logistic_models()


@pytest.fixture(scope="module", params=["eager", "jit"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def rtol(mode):
    return 1e-6 if mode == "eager" else 2e-3


def fit_in_mode(mode, X, y, family, **options):
    if mode == "eager":
        return fit_silently(X, y, family, **options)
    return jax.jit(functools.partial(jaxglm.fit, family=family, **options))(X, y)


@pytest.fixture(scope="module")
def fits(mode):
    X, y, _ = (np.array(column) for column in zip(*MODELS.values(), strict=True))
    batch = fit_in_mode(mode, X, y, "binomial")
    return {name: batch[i] for i, name in enumerate(MODELS)}


def test_statuses_are_integers_in_order_of_severity():
    assert issubclass(Status, enum.IntEnum)
    assert [status.name for status in sorted(Status)] == [
        "CONVERGED",
        "RANK_DEFICIENT",
        "BOUNDARY",
        "SEPARATED",
        "NOT_CONVERGED",
        "INVALID_INPUT",
    ]


@pytest.mark.parametrize("name", MODELS)
def test_the_most_severe_applicable_status_is_given(fits, name):
    status = MODELS[name][2]
    assert fits[name].status == status
    assert fits[name].converged == (status <= Status.BOUNDARY)


def test_converged(fits, rtol):
    fit, (X, y, _) = fits["ordinary"], MODELS["ordinary"]
    assert_solves_score_equations(np.array(fit.coef), fit.se, X, y, "binomial", "logit", rtol)
    assert (fit.rank, fit.n_obs, fit.df_resid) == (3, 40, 37)


def test_rank_deficient_drops_the_later_column(fits, rtol):
    fit, (X, y, _) = fits["repeated column"], MODELS["repeated column"]
    coef = np.array(fit.coef[:2])
    assert_solves_score_equations(coef, fit.se[:2], X[:, :2], y, "binomial", "logit", rtol)
    assert np.isnan([fit.coef[2], fit.se[2], fit.p_value[2]]).all()
    assert (fit.rank, fit.df_resid) == (2, 38)
    assert_allclose(fit.predict(), special.expit(X[:, :2] @ coef), rtol=rtol)
    assert_allclose(fit.aic, fit.deviance + 4, rtol=rtol)


@pytest.mark.parametrize("name", ["complete separation", "all ones"])
def test_complete_separation_has_the_limiting_deviance(fits, name, rtol):
    fit = fits[name]
    assert_allclose(fit.deviance, 0, atol=rtol)
    assert_allclose(fit.predict(), MODELS[name][1], atol=rtol)
    assert np.isposinf(fit.se).all()
    assert np.isnan(fit.p_value).all()


def test_quasi_separation_keeps_the_finite_coefficients(fits, rtol):
    fit, (X, y, _) = fits["quasi separation"], MODELS["quasi separation"]
    X, y, coef = X[~RARE, :2], y[~RARE], np.array(fit.coef[:2])
    assert_solves_score_equations(coef, fit.se[:2], X, y, "binomial", "logit", rtol)
    mu = special.expit(X @ coef)
    assert_allclose(fit.deviance, -2 * np.log(np.where(y, mu, 1 - mu)).sum(), rtol=rtol)
    assert_allclose(fit.predict(), np.r_[np.ones(5), mu], rtol=rtol)
    assert fit.coef[2] > 0
    assert np.isposinf(fit.se[2])
    assert_array_equal(np.isnan(fit.p_value), [False, False, True])


@pytest.mark.parametrize("name", ["outside the support", "infinite design"])
def test_invalid_input_holds_nan(fits, name):
    for member in ("coef", "se", "cov", "p_value", "deviance", "null_deviance", "loglik", "aic"):
        assert np.isnan(getattr(fits[name], member)).all(), member


def test_boundary_of_the_mean(mode, rtol):
    # The line is constrained to zero at x = 0, so its slope is sum(y) / sum(x).
    x, y = np.arange(8.0), np.array([0, 0, 1, 2, 5, 6, 9, 12.0])
    fit = fit_in_mode(mode, np.column_stack([np.ones(8), x]), y, families.poisson("identity"))
    assert fit.status == Status.BOUNDARY
    assert fit.converged
    assert_allclose(fit.coef, [0, 35 / 28], atol=rtol)
    assert_allclose(fit.deviance, 2 * special.kl_div(y, x * 35 / 28).sum(), rtol=rtol)


@pytest.mark.slow("jit")
def test_boundary_of_theta_is_the_poisson_fit(mode, rtol):
    X, _ = simulate()
    y = np.round(np.exp(X @ [2, 0.3, -0.2]))
    fit = fit_in_mode(mode, X, y, "negative_binomial", small_sample=False)
    assert fit.status == Status.BOUNDARY
    assert np.isposinf(fit.params["theta"])
    assert_solves_score_equations(np.array(fit.coef), fit.se, X, y, "poisson", "log", rtol)
    assert_allclose(fit.loglik, jaxglm.fit(X, y, "poisson").loglik, rtol=rtol)


@pytest.mark.slow
def test_not_converged_holds_the_last_iterate(mode):
    X, y = simulate()
    fit = fit_in_mode(mode, X, y, "poisson", start=np.array([3.0, 0, 0]), max_iter=2)
    assert (fit.status, fit.n_iter, fit.converged) == (Status.NOT_CONVERGED, 2, False)
    assert np.isfinite(fit.coef).all()
    assert np.isnan([fit.se, fit.p_value]).all()
    deviance = 2 * special.kl_div(y, np.exp(X @ np.array(fit.coef))).sum()
    assert_allclose(fit.deviance, deviance, rtol=1e-4)
    assert deviance < 2 * special.kl_div(y, np.exp(3)).sum()


@pytest.mark.parametrize(
    ("name", "words"),
    [("repeated column", "(?is)deficient.*column"), ("quasi separation", "(?is)separat.*firth")],
)
def test_a_single_model_warns_with_cause_and_remedy(name, words):
    with pytest.warns(jaxglm.FitWarning, match=words) as caught:
        jaxglm.fit(*MODELS[name][:2], "binomial")
    assert [warning.filename for warning in caught] == [__file__]


def test_reaching_the_iteration_limit_names_max_iter():
    with pytest.warns(jaxglm.FitWarning, match="max_iter"):
        jaxglm.fit(*simulate(), "poisson", start=np.array([3.0, 0, 0]), max_iter=1)


def test_a_batch_warns_once_with_counts():
    X, y, _ = (np.array(column) for column in zip(*MODELS.values(), strict=True))
    with pytest.warns(jaxglm.FitWarning) as caught:
        jaxglm.fit(X, y, "binomial")
    assert len(caught) == 1
    for count in (r"\b1 .*RANK_DEFICIENT", r"\b4 .*SEPARATED", r"\b3 .*INVALID_INPUT"):
        assert re.search(count, str(caught[0].message))
