"""Densities whose support depends on their parameters, written as a user would."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxglm
from jaxglm import Family, Parameter, Status

SHAPES = np.array([0.4, -0.1, -0.3, -0.7, -1.4])


def compute_pareto_loglik(y, mu, shape):
    z = 1 + shape * y / mu
    return jnp.where(z > 0, -jnp.log(mu) - (1 + 1 / shape) * jnp.log(z), -jnp.inf)


def compute_extreme_value_loglik(y, mu, scale, shape):
    z = 1 + shape * (y - mu) / scale
    loglik = -jnp.log(scale) - (1 + 1 / shape) * jnp.log(z) - z ** (-1 / shape)
    return jnp.where(z > 0, loglik, -jnp.inf)


def build_pareto(start=0.1):
    return Family(compute_pareto_loglik, "log", "positive", {"shape": Parameter(start, "identity")})


def minimize_precisely(function, start, args=(), disp=0):
    return optimize.fmin(function, start, args, 1e-9, 1e-11, 10**4, 10**4, disp=disp)


def test_fixed_negative_shape_matches_scipy():
    X, _ = simulate()
    y = stats.genpareto.rvs(-0.3, scale=np.exp(X @ [2, 0.5, 0]), random_state=0)
    fit = jaxglm.fit(X, y, build_pareto(-0.4).fix(shape=-0.3))
    expected = minimize_precisely(
        lambda coef: -stats.genpareto.logpdf(y, -0.3, scale=np.exp(X @ coef)).sum(), [3, 0.5, 0]
    )
    assert_allclose(fit.coef, expected, atol=1e-6)
    # Each row's information about the log scale is 1 / (1 + 2 shape).
    assert_allclose(fit.cov, 0.4 * np.linalg.inv(X.T @ X), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("start", [0.1, -0.4])
def test_generalized_pareto_matches_scipy(start):
    n = 203
    y = stats.genpareto.rvs(SHAPES[:, None], scale=50, size=(len(SHAPES), n), random_state=1)
    batch = fit_silently(np.ones((n, 1)), y, build_pareto(start), small_sample=False)
    # Below a shape of -1 the likelihood has no maximum.
    assert_array_equal(batch.status, [Status.CONVERGED] * 4 + [Status.NOT_CONVERGED])
    for index, fit in enumerate(batch[:4]):
        shape, _, scale = stats.genpareto.fit(y[index], floc=0, optimizer=minimize_precisely)
        expected = stats.genpareto(shape, scale=scale)
        assert_allclose([fit.params["shape"], np.exp(fit.coef[0])], [shape, scale], rtol=1e-5)
        assert_allclose(fit.loglik, expected.logpdf(y[index]).sum())
        assert_allclose(fit.predict(), expected.mean(), rtol=1e-5)
        assert_allclose(
            fit.residuals("quantile"), stats.norm.ppf(expected.cdf(y[index])), atol=1e-3
        )
        assert (fit.simulate(0) < expected.support()[1]).all()
        if shape > -0.4:
            assert_allclose(fit.params_se["shape"], (1 + shape) / n**0.5, rtol=1e-4)
    # Below a shape of -0.5 the expected information is infinite.
    observed = jaxglm.fit(
        np.ones((n, 1)), y[3], build_pareto(start), small_sample=False, information="observed"
    )
    assert_allclose(batch.cov[3], observed.cov, rtol=1e-5)


@pytest.mark.slow
def test_extreme_values_at_any_scale_with_excluded_rows():
    scales, shapes = np.tile([0.02, 1, 1000], 2), np.repeat([0.3, -0.3], 3)
    unit_y = stats.genextreme.rvs(-shapes[:, None], 10, size=(6, 81), random_state=2)
    params = {"scale": 1.0, "shape": Parameter(0.1, "identity")}
    weights = np.arange(81) > 0
    y = unit_y * scales[:, None]
    family = Family(compute_extreme_value_loglik, params=params)
    batch = jaxglm.fit(np.ones((81, 1)), y, family, weights=weights)
    for index, fit in enumerate(batch):
        c, location, scale = stats.genextreme.fit(
            unit_y[index, 1:], -shapes[index], loc=10, scale=1, optimizer=minimize_precisely
        )
        assert_allclose(fit.params["shape"], -c, atol=1e-5)
        actual = np.array([fit.coef[0], fit.params["scale"]]) / scales[index]
        assert_allclose(actual, [location, scale], rtol=1e-5)


@pytest.mark.slow
def test_scale_and_shape_can_both_have_a_design():
    X, _ = simulate(n=300)
    Z = np.column_stack([np.ones(300), X[:, 2] > 0])
    y = stats.genpareto.rvs(Z @ [-0.3, 0.5], scale=np.exp(X @ [2, 0.5, 0]), random_state=3)
    fit = jaxglm.fit(X, y, build_pareto(), designs={"shape": Z})
    expected = minimize_precisely(
        lambda x: -stats.genpareto.logpdf(y, Z @ x[3:], scale=np.exp(X @ x[:3])).sum(),
        [2, 0.5, 0.01, -0.3, 0.5],
    )
    assert_allclose(fit.joint.coef, expected, atol=1e-5)
