"""Parameters with links other than the logarithm, and zero inflation, which has one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agrees_with_r, fit_silently, load_case_data, load_reference, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxglm
from jaxglm import Family, Link, Parameter, Status, families
from jaxglm.links import probit

CASES = load_reference("shapes")
ASYMPTOTIC = {"small_sample": False, "information": "observed"}


def compute_normal_loglik(y, mu, variance):
    return -((y - mu) ** 2 / variance + jnp.log(2 * np.pi * variance)) / 2


@pytest.mark.parametrize("base", ["poisson", "negative_binomial"])
@pytest.mark.slow
def test_zero_inflated_fit_matches_pscl(base):
    case = CASES[f"zero_inflated_{base}"]
    fit = jaxglm.fit(family=families.zero_inflated(base), **load_case_data(case), **ASYMPTOTIC)
    assert_agrees_with_r(fit, {**case, "params": {}})
    for name, value in case["params"].items():
        assert_allclose(fit.params[name], value, rtol=1e-5)
    assert_allclose(fit.params_se["zero_probability"], *case["params_se"].values(), rtol=1e-5)
    assert_allclose(fit.predict()[:5], case["fitted"], rtol=1e-6)
    assert_allclose(fit.residuals("pearson")[:5], case["pearson"], rtol=1e-6)


@pytest.mark.slow
def test_no_excess_of_zeros_is_the_boundary_at_the_poisson_fit():
    X, y = simulate(models=(3,), n=200)
    y[0] += 1
    y[1, :80] = 0
    y[2] = 0
    fit = fit_silently(X, y, families.zero_inflated(), **ASYMPTOTIC)
    assert_array_equal(fit.status, [Status.BOUNDARY, Status.CONVERGED, Status.SEPARATED])
    plain = fit_silently(X, y, "poisson")
    assert fit.params["zero_probability"][0] == 0
    assert_allclose([fit.coef[0], fit.se[0]], [plain.coef[0], plain.se[0]], rtol=1e-6)
    test = jaxglm.compare(plain[1], fit[1])
    assert_allclose(test.p_value, stats.chi2.sf(2 * (fit.loglik - plain.loglik)[1], 1) / 2)


def test_zero_inflated_density_wraps_a_users_family_and_keeps_fixed_values():
    def compute_geometric_loglik(y, mu):
        return y * jnp.log(mu) - (y + 1) * jnp.log1p(mu)

    y, mu = np.arange(5.0), 1.7
    expected = np.log(0.8 * stats.nbinom.pmf(y, 1, 1 / (1 + mu)) + 0.2 * (y == 0))
    for base in Family(compute_geometric_loglik, "log", "count"), families.negative_binomial(1):
        family = families.zero_inflated(base, zero_probability=0.2)
        assert family.shapes == ()
        assert_allclose(family.log_prob(y, np.log(mu)), expected, rtol=1e-12)


SOFTPLUS = Link(lambda eta: jnp.logaddexp(0, eta), lambda x: jnp.log(jnp.expm1(x)))


@pytest.mark.slow("sqrt", "custom", "inverse")
@pytest.mark.parametrize(
    "link", ["identity", "sqrt", "inverse", pytest.param(SOFTPLUS, id="custom")]
)
def test_estimates_do_not_depend_on_a_parameters_link(link):
    X, y = simulate("gaussian")
    # A variance of some hundreds would count as a limit on the scale of a logarithm.
    y = 20 * y
    family = Family(compute_normal_loglik, params={"variance": Parameter(300, link)})
    fit = jaxglm.fit(X, y, family, **ASYMPTOTIC)
    coef, (squares,) = np.linalg.lstsq(X, y)[:2]
    assert_allclose(fit.coef, coef, rtol=1e-7)
    assert_allclose(fit.params["variance"], squares / 40, rtol=1e-7)
    assert_allclose(fit.params_se["variance"], squares / 40 * np.sqrt(2 / 40), rtol=1e-6)


@pytest.mark.slow
def test_skew_normal_with_a_negative_skew_matches_scipy():
    def compute_loglik(y, mu, scale, skew):
        z = (y - mu) / scale
        return jnp.log(2 / scale) + jax.scipy.stats.norm.logpdf(z) + probit.log_mu(skew * z)

    y = stats.skewnorm.rvs(-3, 1, 2, size=400, random_state=0)
    family = Family(compute_loglik, params={"scale": 1.0, "skew": Parameter(0.0, "identity")})
    fit = jaxglm.fit(np.ones((400, 1)), y, family)
    expected = optimize.minimize(
        lambda x: -stats.skewnorm.logpdf(y, *x).sum(), [-3, 1, 2], method="Nelder-Mead", tol=1e-10
    ).x
    assert_allclose([fit.params["skew"], *fit.coef, fit.params["scale"]], expected, rtol=1e-5)
    assert_allclose(fit.predict()[0], stats.skewnorm.mean(*expected), rtol=1e-5)


@pytest.mark.slow
def test_gradient_of_a_zero_probability_matches_finite_differences(x64):
    X, y = simulate(n=200)
    y[:60] = 0

    def estimate(weights):
        fit = jaxglm.fit(X, jnp.asarray(y), families.zero_inflated(), weights=weights)
        return fit.params["zero_probability"]

    direction, weights = special.expit(X[:, 1]), jnp.ones(200)
    expected = (estimate(weights + 1e-4 * direction) - estimate(weights - 1e-4 * direction)) / 2e-4
    assert_allclose(jax.grad(estimate)(weights) @ direction, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: families.zero_inflated("gaussian"), "full density on counts"),
        (lambda: families.zero_inflated("quasi_poisson"), "full density on counts"),
        (lambda: families.zero_inflated(families.zero_inflated()), "has a zero_probability"),
        (lambda: families.zero_inflated(zero_probability=1.5), "range of its logit link, not 1.5"),
        (lambda: Family(compute_normal_loglik, params={"variance": -1}), r"Parameter\(start, link"),
        (lambda: Parameter(1, Link(jnp.exp)), "needs forward="),
    ],
)
def test_invalid_parameters_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
