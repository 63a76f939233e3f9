"""`Fit.simulate` and randomised quantile residuals."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxglm
from jaxglm import Family, FitWarning, families
from jaxglm.inference import row_output

X, COUNTS = simulate()
WEIGHTS = 1.0 + np.arange(len(X)) % 7 * 5


def assert_uniform(levels):
    assert stats.kstest(np.ravel(levels), "uniform").pvalue > 0.001


def assert_residuals_between(fit, lower, upper):
    """Each residual is the normal score of a uniform between two probabilities."""
    levels = stats.norm.cdf([fit.residuals("quantile", seed=seed) for seed in range(20)])
    is_wide = upper - lower > 1e-4
    assert ((levels > lower - 1e-6) & (levels < upper + 1e-6)).all()
    if is_wide.any():
        assert_uniform((levels - lower)[:, is_wide] / (upper - lower)[is_wide])


def assert_draws_follow(draws, compute_cdf, is_count=True):
    lower, upper = compute_cdf(draws - is_count), compute_cdf(draws)
    assert_uniform(np.random.default_rng(0).uniform(lower, upper))


def assert_counts_follow(fit, counts, compute_cdf, divisor=1):
    assert_residuals_between(fit, compute_cdf(counts - 1), compute_cdf(counts))
    draws = fit.simulate(1, size=200) * divisor
    assert_allclose(draws, draws.round())
    assert_draws_follow(draws.round(), compute_cdf)


def test_binomial_weights_are_trials():
    successes = np.random.default_rng(0).binomial(WEIGHTS.astype(int), special.expit(X[:, 1]))
    fit = jaxglm.fit(X, successes / WEIGHTS, "binomial", weights=WEIGHTS)
    assert_counts_follow(fit, successes, stats.binom(WEIGHTS, fit.predict()).cdf, WEIGHTS)
    fractional = jaxglm.fit(X, successes / WEIGHTS, "binomial", weights=WEIGHTS + 0.5)
    with pytest.raises(ValueError, match=r"40 row.*trials of a proportion"):
        fractional.simulate(1, size=200)


@pytest.mark.slow
def test_poisson_weights_are_exposures():
    counts = np.random.default_rng(0).poisson(WEIGHTS * np.exp(X[:, 1]))
    fit = jaxglm.fit(X, counts / WEIGHTS, "poisson", weights=WEIGHTS)
    assert_counts_follow(fit, counts, stats.poisson(WEIGHTS * fit.predict()).cdf, WEIGHTS)


def test_gaussian_residuals_are_standardised_far_into_the_tails():
    y = X[:, 1] + np.geomspace(0.01, 60, len(X)) * (-1) ** np.arange(len(X))
    weights = np.where(np.arange(len(X)) == 3, 0, WEIGHTS)
    fit = jaxglm.fit(X, y, families.gaussian().fix(dispersion=4), weights=weights)
    expected = np.where(weights > 0, (y - fit.predict()) * np.sqrt(weights) / 2, np.nan)
    assert_allclose(fit.residuals("quantile"), expected, rtol=1e-6, atol=1e-6)


def test_quasi_family_is_refused():
    fit = jaxglm.fit(X, COUNTS, "quasi_poisson")
    for call in (fit.simulate, lambda: fit.residuals("quantile")):
        with pytest.raises(ValueError, match="needs a full density"):
            call()
    with pytest.raises(ValueError, match="size must be"):
        fit.simulate(0, size=0)


@pytest.mark.slow
def test_models_and_seeds_have_their_own_random_numbers(monkeypatch):
    y = np.tile(COUNTS, (8, 1))
    y[6, 0], y[7, 1] = -1, 0.5
    batch = fit_silently(X, y, "poisson")
    draws = batch.simulate(3)
    assert_array_equal(draws, batch.simulate(jax.random.key(3)))
    assert_array_equal(np.isnan(draws).all(-1), np.arange(8) == 6)
    assert len(np.unique([*draws[:6], *batch.simulate(4)[:6]], axis=0)) == 12
    with pytest.warns(FitWarning, match="NaN in 1 row"):
        residuals = batch.residuals("quantile", seed=3)
    monkeypatch.setattr(row_output, "_BLOCK_SIZE", 4 * len(X))
    with pytest.warns(FitWarning):
        assert_allclose(batch.residuals("quantile", seed=3, out=np.empty(y.shape)), residuals)


@pytest.mark.slow
def test_simulate_under_jit_in_float32():
    fit = jaxglm.fit(jnp.asarray(X), jnp.asarray(COUNTS), "poisson")
    draws = jax.jit(jax.vmap(fit.simulate))(jnp.arange(200))
    assert draws.dtype == np.float32
    assert_array_equal(draws[5], fit.simulate(5))
    assert_draws_follow(np.asarray(draws), stats.poisson(np.asarray(fit.predict())).cdf)


@pytest.mark.slow
def test_groups_return_a_value_per_row_of_the_frame():
    data = pd.DataFrame({"y": COUNTS, "x": X[:, 1], "g": np.arange(len(X)) % 3})
    fit = jaxglm.glm("y ~ x", data, "poisson", by="g")
    assert_counts_follow(fit, COUNTS, stats.poisson(fit.predict()).cdf)


@pytest.mark.slow
def test_censored_row_is_uniform_over_its_tail():
    _, times = simulate("weibull")
    event = np.arange(len(X)) % 3 > 0
    fit = jaxglm.fit(X, times, "weibull", aux={"event": event})
    shape = fit.params["shape"]
    expected = stats.weibull_min(shape, scale=fit.predict() / special.gamma(1 + 1 / shape))
    assert_residuals_between(fit, expected.cdf(times), np.where(event, expected.cdf(times), 1))
    assert_draws_follow(fit.simulate(0, size=200), expected.cdf, is_count=False)


@pytest.mark.slow
def test_own_family_with_a_point_mass_at_a_limit():
    def compute_tobit_loglik(y, mu, scale):
        normal = jax.scipy.stats.norm
        return jnp.where(y == 0, normal.logcdf(-mu / scale), normal.logpdf(y, mu, scale))

    y = np.maximum(simulate("gaussian")[1], 0)
    fit = jaxglm.fit(X, y, Family(compute_tobit_loglik, "identity", "nonnegative", {"scale": 1.0}))
    compute_cdf = stats.norm(fit.predict(scale="mu"), fit.params["scale"]).cdf
    assert_residuals_between(fit, np.where(y == 0, 0, compute_cdf(y)), compute_cdf(y))
    draws = fit.simulate(0, size=200)
    lower = np.where(draws == 0, 0, compute_cdf(draws))
    assert_uniform(np.random.default_rng(0).uniform(lower, compute_cdf(draws)))


@pytest.mark.slow
def test_function_without_its_normalising_terms_is_refused():
    fit = jaxglm.fit(X, COUNTS, Family(lambda y, mu: y * jnp.log(mu) - mu, "log", "count"))
    with pytest.raises(ValueError, match="total mass is not one"):
        fit.simulate()


@pytest.mark.slow
def test_tweedie_has_its_zeros_and_moments():
    y = np.random.default_rng(0).gamma(COUNTS // 3)
    fit = jaxglm.fit(X, y, "tweedie")
    mu, phi = fit.predict(), fit.dispersion
    count = np.arange(1, 80)[:, None, None]

    def compute_cdf(y):
        terms = stats.poisson.pmf(count, 2 * mu**0.5 / phi) * special.gammainc(
            count, 2 * y / phi / mu**0.5
        )
        return np.exp(-2 * mu**0.5 / phi) + terms.sum(0)

    assert_residuals_between(fit, (y > 0) * compute_cdf(y)[0], compute_cdf(y)[0])
    draws = fit.simulate(0, size=200)
    assert_uniform(
        np.random.default_rng(0).uniform((draws > 0) * compute_cdf(draws), compute_cdf(draws))
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [families.zero_inflated, families.hurdle])
def test_zeros_far_from_the_other_counts(wrap):
    rng = np.random.default_rng(0)
    y = rng.poisson(500 * np.exp(X[:, 1])) * (rng.random(len(X)) > special.expit(X[:, 2]))
    fit = jaxglm.fit(X, y, wrap(), designs={"zero_probability": X})
    zero, mu = fit.predictors["zero_probability"].predict(), fit.predict(scale="mu")
    assert_counts_follow(fit, y, lambda y: zero * (y >= 0) + (1 - zero) * stats.poisson.cdf(y, mu))


@pytest.mark.slow
def test_dispersion_with_a_design_and_weights():
    y = simulate("gaussian")[1]
    fit = jaxglm.fit(X, y, designs={"dispersion": X[:, :2]}, weights=WEIGHTS)
    expected = stats.norm(fit.predict(), np.sqrt(fit.predictors["dispersion"].predict() / WEIGHTS))
    assert_residuals_between(fit, expected.cdf(y), expected.cdf(y))
    assert_draws_follow(fit.simulate(0, size=200), expected.cdf, is_count=False)


@pytest.mark.slow
def test_classes_are_simulated_as_labels():
    labels = np.array(["a", "b", "c"])[COUNTS.astype(int) % 3]
    fit = jaxglm.fit(X, labels, "multinomial")
    shares = (fit.simulate(0, size=4000)[..., None] == np.array(fit.classes)).mean(0)
    assert_allclose(shares, fit.predict(), atol=0.035)
    with pytest.raises(ValueError, match="need ordered classes"):
        fit.residuals("quantile")


@pytest.mark.slow
def test_ordered_classes_have_quantile_residuals():
    index = np.digitize(COUNTS, [3, 6])
    fit = jaxglm.fit(X[:, 1:], 10 * index + 5, "ordinal")
    cumulative = np.pad(fit.predict().cumsum(-1), ((0, 0), (1, 0)))
    rows = np.arange(len(X))
    assert_residuals_between(fit, cumulative[rows, index], cumulative[rows, index + 1])
    draws = (fit.simulate(0, size=200) - 5) / 10
    assert_draws_follow(draws.astype(int), lambda index: cumulative[rows, index + 1])
