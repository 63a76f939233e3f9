"""An invalid family raises on first use, and the message names the cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import simulate
from scipy import stats

import jaxglm
from jaxglm import Family, Link, families

X, Y = simulate("gamma")


def compute_exponential_loglik(y, mu):
    return -jnp.log(mu) - y / mu


def fit_loglik(loglik, link="log", support="positive", params=None, **options):
    return jaxglm.fit(X, Y, Family(loglik, link, support, params), **options)


def test_nan_on_the_support():
    with pytest.raises(ValueError, match=r"NaN.*support 'real'"):
        fit_loglik(lambda y, mu: -((jnp.log(y) - mu) ** 2) / 2, "identity", "real")


def test_a_missing_normaliser():
    with pytest.raises(ValueError, match="score for mu does not average zero"):
        fit_loglik(lambda y, mu: jnp.log(y) - (y / mu) ** 2)


def test_a_missing_normaliser_of_an_auxiliary_parameter():
    with pytest.raises(ValueError, match="score for sigma does not average zero"):
        fit_loglik(lambda y, mu, sigma: -(((y - mu) / sigma) ** 2), "log", "real", {"sigma": 1})


def test_a_loss_in_place_of_a_log_likelihood():
    with pytest.raises(ValueError, match=r"sign|negative"):
        fit_loglik(lambda y, mu: -compute_exponential_loglik(y, mu))


def test_a_density_in_place_of_its_logarithm():
    with pytest.raises(ValueError, match="does not average zero"):
        fit_loglik(lambda y, mu: jnp.exp(compute_exponential_loglik(y, mu)))


def test_an_unknown_argument():
    with pytest.raises(ValueError, match="unknown argument 'mean'"):
        fit_loglik(lambda y, mean: compute_exponential_loglik(y, mean))


def test_a_parameter_that_params_leaves_out():
    with pytest.raises(ValueError, match=r"'shape'.*params"):
        fit_loglik(lambda y, mu, shape: shape * compute_exponential_loglik(y, mu))


def test_a_parameter_that_the_density_does_not_take():
    with pytest.raises(ValueError, match="'shape'"):
        fit_loglik(compute_exponential_loglik, params={"shape": 1.0})


def test_aux_that_the_density_does_not_take():
    with pytest.raises(ValueError, match=r"'events'.*'event'"):
        jaxglm.fit(X, Y, "weibull", aux={"events": np.ones(40)})


@pytest.mark.parametrize(
    "loglik",
    [
        lambda y, mu: -np.log(mu) - y / mu,
        lambda y, mu: -math.log(mu) - y / mu,
        lambda y, mu: stats.expon.logpdf(y, scale=mu),
        lambda y, mu: compute_exponential_loglik(y, mu) if y > 0 else -jnp.inf,
    ],
    ids=["numpy", "math", "scipy", "if"],
)
def test_code_that_jax_cannot_trace(loglik):
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        fit_loglik(loglik)


def test_numpy_in_a_link():
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        fit_loglik(compute_exponential_loglik, Link(inverse=lambda eta: np.exp(eta)))


def test_numpy_in_a_variance_function():
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        jaxglm.fit(X, Y, families.quasi(lambda mu: np.sqrt(mu), "log"))


def test_per_row_data_closed_over():
    with pytest.raises(ValueError, match="aux"):
        fit_loglik(lambda y, mu: compute_exponential_loglik(y, mu * np.arange(1, 41)))


def test_a_tracer_closed_over():
    with pytest.raises(TypeError, match=r"closes over.*fix"):
        jax.jit(lambda k: fit_loglik(lambda y, mu: k * compute_exponential_loglik(y, mu)).coef)(2.0)


def test_a_link_that_misses_the_support():
    with pytest.raises(ValueError, match="no mean"):
        fit_loglik(compute_exponential_loglik, Link(inverse=lambda eta: -jnp.exp(eta)))


def test_a_dispersion_that_is_not_an_exponential_familys():
    def compute_normal_loglik(y, mu, dispersion):
        return jax.scipy.stats.norm.logpdf(y, mu, dispersion)

    with pytest.raises(ValueError, match=r"dispersion.*another name"):
        fit_loglik(compute_normal_loglik, "identity", "real", {"dispersion": 1.0})


def test_the_error_is_the_same_inside_a_trace():
    family = Family(lambda y, mu: jnp.log(y) - (y / mu) ** 2, "log", "positive")
    with pytest.raises(ValueError, match="does not average zero"):
        jax.jit(lambda y: jaxglm.fit(X, y, family).coef)(Y)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Family(compute_exponential_loglik, "log", "positve"), "positve.*positive"),
        (lambda: Family("exponential"), "function"),
        (lambda: Family(lambda y, mu, k: y, params={"k": 0}), "'k'.*positive"),
        (lambda: families.negative_binomial(theta=-1), "theta.*positive"),
        (lambda: families.weibull().fix(scale=2), "'scale'.*shape"),
        (lambda: families.tweedie(power=0.5), "power"),
        (lambda: families.quasi("mu^2", "log"), "function"),
        (lambda: families.quasi(lambda mu: -mu, "log"), "positive"),
    ],
)
def test_invalid_arguments_raise_on_construction(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build()
