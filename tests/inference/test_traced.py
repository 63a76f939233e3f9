"""Inference on JAX arrays: under jit, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import simulate
from numpy.testing import assert_allclose

import jaxglm

X, Y = simulate("gaussian")


@pytest.mark.slow
def test_wald_results_under_jit_in_float32(strict_promotion):
    def compute_results(y):
        fit = jaxglm.fit(X, y)
        robust = fit.robust(clusters=np.arange(40) // 4)
        return (
            fit.conf_int(), fit.log_p_value, fit.contrast([0, 1, -1], 0.1, "less"), fit.exp_coef(),
            robust.wald_test(np.eye(3)[1:]), fit.predict_interval(X[:2], kind="observation"),
            fit.cooks_distance(),
        )  # fmt: skip

    actual = jax.tree.leaves(jax.jit(compute_results)(jnp.asarray(Y)))
    for traced, baseline in zip(actual, jax.tree.leaves(compute_results(Y)), strict=True):
        assert_allclose(traced, baseline, 1e-3, 1e-6)


@pytest.mark.slow
def test_profile_limits_under_jit_have_the_t_intervals_derivative(x64):
    def compute_upper_limit(y, method):
        return jaxglm.fit(X, y).contrast([0, 1, -1], method=method).upper

    actual = jax.jit(jax.value_and_grad(lambda y: compute_upper_limit(y, "profile")))(
        jnp.asarray(Y)
    )
    direction = np.cos(np.arange(40))
    slope = (
        compute_upper_limit(Y + 1e-5 * direction, "wald")
        - compute_upper_limit(Y - 1e-5 * direction, "wald")
    ) / 2e-5
    assert_allclose(
        [actual[0], actual[1] @ direction], [compute_upper_limit(Y, "wald"), slope], 1e-6
    )
