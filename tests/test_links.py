import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LINKS
from numpy.testing import assert_allclose
from scipy import stats

from jaxglm import Link, families, links

ETA = np.array([0.05, 0.4, 1.0, 2.3])
TAILS = {
    "logit": (stats.logistic, [-700, -40, -5, 0, 5, 40, 700]),
    "probit": (stats.norm, [-200, -37, -20.5, -19.5, -9, 0, 9, 19.5, 20.5, 37, 200]),
    "cloglog": (stats.gumbel_l, [-700, -40, -20.5, -19.5, 0, 4, 30]),
    "loglog": (stats.gumbel_r, [-30, -4, 0, 19.5, 20.5, 40, 700]),
    "cauchit": (stats.cauchy, [-1e6, -30, 0, 30, 1e6]),
}


@pytest.mark.parametrize("name", LINKS)
def test_inverse_slope_and_forward_map(name, x64):
    link, (mean, slope) = getattr(links, name), LINKS[name]
    assert_allclose(jax.jit(link.inverse)(ETA), mean(ETA), rtol=1e-13)
    assert_allclose(jax.jit(jax.vmap(jax.grad(link.inverse)))(ETA), slope(ETA), rtol=1e-13)
    assert_allclose(jax.jit(link.forward)(mean(ETA)), ETA, rtol=1e-10)


@pytest.mark.parametrize("name", TAILS)
def test_binomial_avoids_cancellation_in_the_far_tails(name):
    distribution, eta = TAILS[name]
    family, y = families.binomial(name), np.array([[1.0], [0.0]])
    log_prob = np.array([distribution.logcdf(eta), distribution.logsf(eta)])
    assert_allclose(family.log_prob(y, eta), log_prob, rtol=1e-9, atol=1e-20)
    # The reference is a difference of logarithms, which cancels where they are huge.
    is_accurate = log_prob > -1e5
    score = (2 * y - 1) * np.exp(distribution.logpdf(eta) - log_prob)
    assert_allclose(family.score(y, eta)[is_accurate], score[is_accurate], rtol=1e-9, atol=1e-20)
    assert np.isfinite(family.score(y, eta)).all()


@pytest.mark.parametrize("name", TAILS)
def test_information_in_the_far_tails(name):
    distribution, eta = TAILS[name]
    log_variance = distribution.logcdf(eta) + distribution.logsf(eta)
    expected = np.exp(2 * distribution.logpdf(eta) - log_variance)
    actual = families.binomial(name).information(np.array([[1.0], [0.0]]), eta)
    assert_allclose(actual, [expected, expected], rtol=1e-8, atol=1e-100)


@pytest.mark.parametrize("k", [-2, -1, -0.5, 1 / 3, 0.5, 1, 2])
def test_power_links(k, x64):
    assert_allclose(links.power(k).inverse(jnp.asarray(ETA)), ETA ** (1 / k), rtol=1e-13)
    assert_allclose(links.power(k).forward(jnp.asarray(ETA)), ETA**k, rtol=1e-13)
    assert links.power(k) == links.power(k)


def test_power_zero_is_the_log_link():
    assert links.power(0) == links.log


@pytest.mark.parametrize("name", LINKS)
def test_a_name_selects_its_link(name):
    assert families.gaussian(link=name).link == getattr(links, name)


@pytest.mark.parametrize("link", [*(getattr(links, name) for name in LINKS), links.power(0.3)])
def test_links_survive_pickling(link):
    restored = pickle.loads(pickle.dumps(link))
    assert_allclose(restored.inverse(jnp.asarray(0.7)), link.inverse(jnp.asarray(0.7)))


def test_pickling_preserves_an_exponent_whose_reciprocal_is_inexact():
    assert 1 / (1 / 49) != 49
    assert pickle.loads(pickle.dumps(links.power(49))) == links.power(49)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'logistic'.*logit"):
        families.binomial(link="logistic")


def test_a_bare_function_raises_and_names_link():
    with pytest.raises(TypeError, match=r"Link\(inverse="):
        families.poisson(link=jnp.exp)


def test_an_inverse_must_be_a_function():
    with pytest.raises(TypeError, match="function"):
        Link(inverse="exp")
