"""Tail probabilities and draws from a log density alone, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxglm import families
from jaxglm.families.distribution import Distribution
from jaxglm.families.probing.point_masses import get_plain_rule

SIZE = 100


def build_case(name):
    """A family, mu, its parameters and SciPy's distribution, over many orders of magnitude."""
    rng = np.random.default_rng(0)

    def draw_scale(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high), SIZE))

    mu, shape = draw_scale(1e-3, 1e7), draw_scale(0.02, 100)
    scale, share = draw_scale(1e-3, 1e6), rng.uniform(0.02, 0.9, SIZE)
    precision = 2 + shape
    return {
        "poisson": (families.poisson(), mu, {}, stats.poisson(mu)),
        "negative_binomial": (
            families.negative_binomial(), mu, {"theta": shape},
            stats.nbinom(shape, shape / (shape + mu)),
        ),
        "gamma": (
            families.gamma("log"), mu, {"dispersion": 1 / shape},
            stats.gamma(shape, scale=mu / shape),
        ),
        "student_t": (
            families.student_t(), mu, {"df": 0.5 + shape, "scale": scale},
            stats.t(0.5 + shape, mu, scale),
        ),
        "beta": (
            families.beta(), share, {"precision": precision},
            stats.beta(share * precision, (1 - share) * precision),
        ),
    }[name]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "poisson", "negative_binomial", "student_t", "beta"])
def test_tails_and_draws_match_scipy(name, x64):
    family, mu, values, expected = build_case(name)
    rule, eta = get_plain_rule(family.density), family.link.forward(mu)
    rng, is_count = np.random.default_rng(1), rule.interval is None

    @jax.jit
    def compute(y, uniforms):
        distribution = Distribution(
            lambda y: family.density.evaluate_at_eta(y, eta, values), rule, mu, rule.highest_count
        )
        return distribution.compute_log_probabilities(y), distribution.draw(uniforms)

    y = expected.isf(np.geomspace(0.99, 1e-2 if name == "beta" else 1e-12, SIZE))
    (below, at, above), draws = compute(y, rng.random((3, 200, SIZE)))
    assert_allclose(np.exp(below), expected.cdf(y - is_count), atol=2e-6)
    expected_above = expected.logsf(y)
    if name == "poisson":
        # SciPy's far tail is inaccurate for a mean in the millions.
        counts = y + np.arange(1, 40_000)[:, None]
        expected_above = special.logsumexp(expected.logpmf(counts), 0)
    assert_allclose(above, expected_above, atol=1e-5)
    assert_allclose(np.exp(at), expected.pmf(y) if is_count else 0, rtol=1e-5)
    levels = expected.cdf(draws) - (
        rng.random(draws.shape) * expected.pmf(draws) if is_count else 0
    )
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 0.001
