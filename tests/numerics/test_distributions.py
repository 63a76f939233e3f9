"""Tail probabilities far out, t quantiles in JAX, and adjusted p-values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import load_reference, simulate
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxglm
from jaxglm.inference.hypotheses import build_joint_test, compute_signed_p_values
from jaxglm.numerics.distributions import compute_upper_quantile

TAILS = load_reference("inference")["tails"]


def load_columns(table, finite, last):
    table = {key: np.array(value, float) for key, value in TAILS[table].items()}
    return [column[np.isfinite(table[last]) == finite] for column in table.values()]


def assert_tails(p, log_p, expected):
    assert_allclose(log_p, expected, 1e-8)
    assert_allclose(p[expected > -690], np.exp(expected[expected > -690]), 1e-6)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["numpy", "jax"])
@pytest.mark.parametrize("finite", [True, False])
@np.errstate(all="ignore")
def test_tails_are_rs(run, finite, x64):
    t, df, expected = load_columns("t", finite, "df")
    tails = run(lambda t, df: compute_signed_p_values(t, df, "two-sided"))
    assert_tails(*tails(t, df if finite else None), expected)
    f, df, df_resid, expected = load_columns("f", finite, "df_resid")
    actual = run(build_joint_test)(f, f, df, df_resid if finite else None)
    assert_tails(actual.p_value, actual.log_p_value, expected)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-8), (np.float32, 2e-4)])
def test_t_quantiles_in_jax(dtype, rtol, x64):
    df = np.array([0, 1, 2, 2.5, 9, 150, 300, 5e4, 1e7])
    for tail in (0.4, 0.025, 1e-6, 0.9):
        assert_allclose(
            compute_upper_quantile(tail, jnp.asarray(df, dtype)), stats.t.isf(tail, df), rtol
        )


def test_log_p_value_of_a_fit_goes_beyond_underflow():
    X, y = simulate("poisson")
    fit = jaxglm.fit(X, 100 * y, "poisson")
    assert fit.p_value[0] == 0
    assert_allclose(fit.log_p_value, np.log(2) + special.log_ndtr(-abs(fit.statistic)), 1e-10)


@pytest.mark.parametrize("method", TAILS["adjusted"])
def test_adjust_p_is_rs(method):
    p, expected = np.array(TAILS["p"]), np.array(TAILS["adjusted"][method])
    assert_allclose(jaxglm.adjust_p(p, method), expected)
    assert_allclose(jaxglm.adjust_p(p.reshape(2, 4), method), expected.reshape(2, 4))
    assert_allclose(jaxglm.adjust_p(np.stack([p, p[::-1]], 1), method, axis=0)[::-1, 1], expected)
    assert_allclose(jaxglm.adjust_p(np.log(p), method, log=True), np.log(expected), atol=1e-15)
    assert_allclose(jax.jit(lambda p: jaxglm.adjust_p(p, method))(p), expected, 1e-6)


def test_adjust_p_with_nothing_to_adjust_and_with_invalid_input():
    assert jaxglm.adjust_p([]).shape == (0,)
    assert np.isnan(jaxglm.adjust_p([np.nan, np.nan])).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        jaxglm.adjust_p([0.2, 1.5])
    with pytest.raises(ValueError, match="holm"):
        jaxglm.adjust_p([0.2], "sidak")
