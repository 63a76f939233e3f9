"""The work is in float64 and the results are NumPy, unless X or y is JAX's or a value is traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ESTIMATES, assert_same_fit, fit_silently, read_output, simulate, start_python
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import Status, families, penalties

X, Y = simulate()
FLOATS = ("coef", "se", "cov", "p_value", "deviance", "null_deviance", "loglik", "aic")


def assert_all_members(fit, array_type, dtype):
    values = {member: getattr(fit, member) for member in FLOATS} | {"predict": fit.predict()}
    for member, value in values.items():
        assert isinstance(value, array_type), member
        assert value.dtype == dtype, member


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("enabled", [False, True])
def test_numpy_input_gives_float64_numpy(dtype, enabled):
    design = X.astype(dtype)
    with jax.enable_x64(enabled):
        fit = jaxglm.fit(design, Y.astype(dtype), "poisson")
        assert_all_members(fit, (np.ndarray, np.generic), np.float64)
    assert_allclose(design.T @ (Y - np.exp(design @ fit.coef)), 0, atol=1e-6)


def test_numpy_input_is_fitted_at_once_inside_a_trace():
    seen = []

    @jax.jit
    def fit_scaled(factor):
        fit = jaxglm.fit(X, Y, "poisson")
        assert_all_members(fit, (np.ndarray, np.generic), np.float64)
        seen.append(fit)
        return factor * fit.coef[1]

    slope = jax.grad(fit_scaled)(2.0)
    assert_same_fit(seen[0], jaxglm.fit(X, Y, "poisson"), rtol=1e-14)
    assert_allclose(slope, seen[0].coef[1], rtol=1e-6)


@pytest.mark.parametrize("argument", ["X", "y"])
def test_one_jax_array_selects_the_callers_precision(argument):
    data = {"X": X, "y": Y}
    fit = jaxglm.fit(family="poisson", **{**data, argument: jnp.asarray(data[argument])})
    assert_all_members(fit, jax.Array, np.float32)
    assert_same_fit(fit, jaxglm.fit(X, Y, "poisson"), (*ESTIMATES, "loglik"), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-4), (np.float64, 1e-7)])
def test_with_x64_enabled_the_arrays_decide(dtype, rtol, x64):
    fit = jaxglm.fit(jnp.asarray(X, dtype), jnp.asarray(Y, dtype), "poisson")
    assert_all_members(fit, jax.Array, dtype)
    assert_same_fit(fit, jaxglm.fit(X, Y, "poisson"), rtol=rtol)


NOISE = simulate("gaussian")[1]
SLOPES = np.linalg.lstsq(X, NOISE)[0][1:]
FLOAT32_ARGUMENTS = {
    "weights": lambda: {"weights": jnp.ones(40)},
    "frequency": lambda: {"frequency": [jnp.ones(())] * 40},
    "offset": lambda: {"offset": jnp.zeros(40, jnp.bfloat16)},
    "start": lambda: {"start": jnp.zeros(3)},
    "family": lambda: {"family": families.gaussian().fix(dispersion=jnp.ones(()))},
    "penalty": lambda: {"penalty": penalties.ridge(jnp.zeros(()))},
}


@pytest.mark.parametrize("make_options", FLOAT32_ARGUMENTS.values(), ids=FLOAT32_ARGUMENTS)
def test_another_float32_argument_does_not_round_the_data(make_options):
    fit = jaxglm.fit(X, 1e8 + NOISE, **make_options())
    assert_all_members(fit, (np.ndarray, np.generic), np.float64)
    assert_allclose(fit.coef[1:], SLOPES, 1e-5)


def test_a_jax_array_inside_aux_does_not_select_float32():
    fit = jaxglm.fit(*simulate("weibull"), "weibull", aux={"event": jnp.ones(40)})
    assert fit.coef.dtype == np.float64


def test_the_rule_holds_for_every_entry_point():
    y, ones, ridge = 1e8 + NOISE, jnp.ones(40), penalties.ridge(jnp.zeros(1))
    data = {"y": y, "u": X[:, 1], "v": X[:, 2]}
    assert_allclose(jaxglm.glm("y ~ u + v", data, weights=ones).coef[1:], SLOPES, 1e-5)
    screen = jaxglm.screen(X[:, :2], y, jnp.asarray(X.T[2:]), weights=ones)
    assert_allclose(screen.estimate, SLOPES[1:], 1e-5)
    validation = jaxglm.cross_validate(X, y, "gaussian", ridge, weights=ones)
    assert_allclose(validation.fit.coef[1:], SLOPES, 1e-5)
    assert validation.deviance.dtype == np.float64

    fit = jaxglm.fit(X, y)
    assert_allclose(fit.predict(X, offset=ones), X @ fit.coef + 1, rtol=1e-14)
    assert_allclose(fit.contrast(jnp.eye(3), null=jnp.zeros(3)).estimate, fit.coef, rtol=1e-14)
    assert fit.score(jnp.zeros(3)).dtype == np.float64


def test_with_x64_enabled_float64_data_is_never_rounded(x64):
    fit = jaxglm.fit(jnp.asarray(X, np.float32), 1e8 + NOISE)
    assert_allclose(fit.coef[1:], SLOPES, 1e-5)


@pytest.mark.slow
def test_a_float32_fit_that_cannot_resolve_y_is_not_converged():
    y = np.array([NOISE, 1e3 + NOISE, np.full(40, 5), X @ [1, 2, 3]])
    y = np.vstack([y, 1e7 + NOISE, 1e12 + NOISE, 1e-20 + 1e-27 * NOISE, 1 + 1e-10 * NOISE])
    expected = [Status.CONVERGED] * 4 + [Status.NOT_CONVERGED] * 4
    fit = fit_silently(jnp.asarray(X), y)
    assert list(fit.status) == expected
    assert np.isnan(fit.p_value[4:]).all()
    # The last response is exactly constant once the caller has rounded it.
    assert list(jax.jit(lambda y: jaxglm.fit(X, y).status)(y))[:7] == expected[:7]
    with pytest.warns(jaxglm.FitWarning, match="float32 cannot resolve"):
        screen = jaxglm.screen(X[:, :2], jnp.asarray(y[4]), X.T[2:])
    assert screen.status == Status.NOT_CONVERGED


def test_concrete_jax_arrays_still_raise_and_warn():
    with pytest.raises(ValueError, match=r"\by\b"):
        jaxglm.fit(X, jnp.asarray(Y).at[3].set(-1), "poisson")
    with pytest.warns(jaxglm.FitWarning):
        jaxglm.fit(X, jnp.zeros(40), "poisson")


def test_family_methods_follow_the_same_rules():
    family = families.poisson()
    assert family.score(np.float32([1, 2]), np.float32([0, 1])).dtype == np.float64
    actual = family.score(jnp.array([1.0, 2.0]), np.array([0.0, 1.0]))
    assert isinstance(actual, jax.Array)
    assert actual.dtype == np.float32


def test_the_callers_debugging_settings_do_not_reach_a_numpy_fit(strict_promotion):
    y = np.array([Y, np.full(40, np.nan)])
    with jax.debug_nans(True), np.errstate(all="raise"), pytest.warns(jaxglm.FitWarning):
        fits = jaxglm.fit(X, y, "poisson")
    assert_same_fit(fits[0], jaxglm.fit(X, Y, "poisson"))


def test_neither_importing_nor_calling_changes_a_global_setting():
    code = """
import os
import jax, numpy as np

def settings():
    return dict(jax.config.values), np.geterr(), dict(os.environ), jax.numpy.ones(1).dtype

before = settings()
import jaxglm
imported = settings()
jaxglm.fit(np.ones((4, 1)), np.arange(4.0)).aic
print(before == imported == settings())
"""
    assert read_output(start_python(code)) == "True"
