"""Derivatives through a fit, against finite differences of ordinary NumPy fits."""

import functools
import re
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import COEF, fit_silently, simulate
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxglm
from jaxglm import Family, Status, families, penalties
from jaxglm.engine import programs
from jaxglm.inference.likelihood import build_null_model

pytestmark = pytest.mark.usefixtures("x64")
N = 40
FLOW = ("coef", "se", "p_value", "deviance", "loglik")


@contextmanager
def stub_solver_loop(fit):
    """Traced fits take their solution from `fit`.

    The loop is most of the time to compile, and no derivative enters it. The tests of
    transformations and of optax, and the notebooks, keep it.
    """

    def return_solution(plan, *_):
        solution = fit._null_solution if plan.view.function is build_null_model else fit.solution
        return jax.tree.map(jnp.asarray, solution)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_run_both_tiers", return_solution)
        # Not jitted, or the stub would stay in the cache.
        patch.setattr(programs, "_solve_differentiably", programs._solve)
        yield


def get_outputs(fit, members):
    outputs = {name: getattr(fit, name) for name in members}
    outputs = {name: value() if callable(value) else value for name, value in outputs.items()}
    return outputs | {name: fit.params[name] for name in fit.family.shapes}


def perturb_inputs(inputs, direction, step):
    return jax.tree.map(lambda x, d: x + step * d, inputs, direction)


def compute_finite_difference(function, inputs, direction, step=1e-3):
    """A central difference of fourth order."""
    at = [function(perturb_inputs(inputs, direction, k * step)) for k in (-2, -1, 1, 2)]
    return jax.tree.map(lambda a, b, c, d: (a - 8 * b + 8 * c - d) / (12 * step), *at)


def draw_direction(inputs):
    """Entries at zero stay there, as do responses of one: both may be the end of a range."""
    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda x: rng.uniform(-1, 1, np.shape(x)) * np.tanh(x), inputs)
    if "y" in inputs:
        direction["y"] *= inputs["y"] != 1
    return direction


def assert_differentiates(fit_inputs, members, inputs, rtol=2e-5, step=1e-3):
    """Reverse mode, which transposes forward mode and so checks both, for each input in turn."""

    def compute_outputs(inputs):
        return get_outputs(fit_inputs(**inputs), members)

    direction = draw_direction(inputs)
    with stub_solver_loop(fit_inputs(**inputs)):
        jacobian = jax.jit(jax.jacrev(lambda inputs: ravel_pytree(compute_outputs(inputs))[0]))(
            inputs
        )
    for name in inputs:
        alone = {key: value * (key == name) for key, value in direction.items()}
        expected = ravel_pytree(compute_finite_difference(compute_outputs, inputs, alone, step))[0]
        actual = np.reshape(jacobian[name], (len(expected), -1)) @ np.ravel(direction[name])
        assert np.nanmax(np.abs(expected)) > 1e-6
        assert_allclose(actual, np.nan_to_num(expected), rtol=rtol, atol=rtol / 20, err_msg=name)


def simulate_inputs(response_type):
    rng = np.random.default_rng(2)
    if response_type in ("share", "unit"):
        X, _ = simulate()
        y = rng.beta(*(6 * special.expit(sign * X @ COEF) for sign in (1, -1)))
    else:
        X, y = simulate(response_type)
    return {"X": X, "y": y, "weights": rng.uniform(1, 2, N), "offset": rng.uniform(0, 0.1, N)}


def compute_inflated_loglik(y, mu, odds):
    count = jax.scipy.stats.poisson.logpmf(y, mu)
    return jnp.where(y == 0, jnp.log(odds + jnp.exp(-mu)), count) - jnp.log1p(odds)


@pytest.mark.parametrize(
    ("family", "response_type", "members"),
    [
        (families.gaussian(), "gaussian", ("coef", "se", "p_value", "loglik")),
        (families.poisson(), "poisson", (*FLOW, "null_deviance", "predict")),
        (families.binomial("cloglog"), "share", ("coef", "se", "loglik")),
        (families.gamma(), "gamma", ("coef", "se", "dispersion")),
        (families.inverse_gaussian("log"), "gamma", ("coef", "se")),
        (families.quasi_poisson("softplus"), "poisson", ("coef", "se")),
        (families.quasi_binomial("probit"), "share", ("coef", "se")),
        (families.quasi(lambda mu: mu + mu**2, "log"), "gamma", ("coef", "se")),
        (families.negative_binomial(), "negative_binomial", ("coef", "se")),
        (families.weibull(), "weibull", ("coef", "se")),
    ],
    ids=lambda value: value.name if isinstance(value, Family) else "",
)
@pytest.mark.slow("weibull", "quasi", "gamma", "inverse_gaussian", "negative_binomial")
def test_every_family_in_its_data(family, response_type, members):
    assert_differentiates(
        functools.partial(jaxglm.fit, family=family), members, simulate_inputs(response_type)
    )


@pytest.mark.slow
def test_beta_with_its_precision():
    fit_inputs = functools.partial(jaxglm.fit, family="beta", information="observed")
    assert_differentiates(fit_inputs, ["coef"], simulate_inputs("unit"))


@pytest.mark.parametrize(
    ("make", "value", "response_type"),
    [(families.tweedie, 1.4, "poisson"), (families.student_t, 5, "gamma")],
)
@pytest.mark.slow
def test_fixed_parameters_and_frequencies(make, value, response_type):
    X, y = simulate(response_type)

    def fit_inputs(value, frequency):
        return jaxglm.fit(X, y, make(value), frequency=frequency, information="observed")

    inputs = {"value": np.float64(value), "frequency": np.full(N, 1.5)}
    assert_differentiates(fit_inputs, ("coef", "se", "n_obs"), inputs)


@pytest.mark.slow
def test_a_count_family_whose_information_is_a_sum():
    X, y = simulate()
    y[::4] = 0
    family = Family(compute_inflated_loglik, "log", "count", {"odds": 0.5})
    assert_differentiates(lambda X: jaxglm.fit(X, y, family), ("coef", "se"), {"X": X})


@pytest.mark.parametrize("family", ["poisson", "weibull"])
@pytest.mark.slow("weibull")
def test_second_order(family):
    X, y = simulate(family)
    fit_inputs = functools.partial(jaxglm.fit, y=y, family=family, information="observed")

    def compute_loss(inputs):
        fit = fit_inputs(**inputs)
        return (fit.coef**3).sum() + fit.se.sum()

    inputs = {"X": X}
    direction = draw_direction(inputs)
    with stub_solver_loop(fit_inputs(X)):
        directional_derivative = jax.jit(
            lambda x: jax.jvp(jax.grad(compute_loss), (x,), (direction,))[1]
        )(inputs)
    expected = compute_finite_difference(
        lambda x: compute_finite_difference(compute_loss, x, direction, 0.01),
        inputs,
        direction,
        0.01,
    )
    assert_allclose(np.vdot(directional_derivative["X"], direction["X"]), expected, rtol=1e-4)


@pytest.mark.slow
def test_transformations_compose_in_any_order(strict_promotion):
    X, y = simulate(models=(4,))
    coef = jaxglm.fit(X, y, "poisson").coef
    information = X.T * np.exp(coef @ X.T)[:, None] @ X
    expected = np.linalg.solve(information, X.T[None])[:, 1]

    def compute_slope(y):
        return jaxglm.fit(X, y, "poisson").coef[..., 1]

    assert_allclose(jax.jit(jax.vmap(jax.grad(compute_slope)))(y), expected, atol=1e-8)
    assert_allclose(
        jax.grad(lambda y: jax.vmap(jax.jit(compute_slope))(y).sum())(y), expected, atol=1e-8
    )
    with stub_solver_loop(jaxglm.fit(X, y, "poisson")):
        directional_derivative = jax.jit(lambda y: jax.jvp(compute_slope, (y,), (y,))[1])(y)
    assert_allclose(directional_derivative, (expected * y).sum(-1), atol=1e-7)


def test_nothing_is_stored_per_iteration():
    X, y = simulate()
    gradient = jax.grad(lambda y: jaxglm.fit(X, y, "poisson", max_iter=7919).se.sum())
    assert not re.search(r"\[(\d+,)*7919\b", str(jax.make_jaxpr(gradient)(y)))


def test_log_prob_is_a_minibatch_loss():
    X, y = simulate()
    family = families.poisson()
    actual = jax.jit(jax.grad(lambda coef, X, y: family.log_prob(y, X @ coef).sum()))(COEF, X, y)
    assert_allclose(actual, (y - np.exp(X @ COEF)) @ X)


def test_float32_with_a_column_of_years():
    X, y = simulate("gamma")
    X[:, 1] = 2000 + np.arange(N)

    def fit_inputs(y):
        return jaxglm.fit(X.astype(y.dtype), y, families.gamma("log"))

    def compute_slope(y):
        return fit_inputs(y).coef[1]

    with jax.enable_x64(False), stub_solver_loop(fit_inputs(jnp.asarray(y))):
        actual = jax.jit(jax.grad(compute_slope))(jnp.asarray(y))
    assert actual.dtype == np.float32
    direction = draw_direction({"y": y})["y"]
    assert_allclose(
        actual @ direction, compute_finite_difference(compute_slope, y, direction), rtol=5e-3
    )


@pytest.mark.slow
def test_failed_models_and_aliased_columns_contribute_zero():
    X, y = simulate("negative_binomial", models=(5,))
    X = np.column_stack([X, X[:, 1], np.arange(N) < 5])
    theta = np.array([2, 2, 2, np.nan, 2])
    y[1, 3], y[2, :5] = np.nan, 0
    frequency = np.ones((5, N))
    frequency[4] = 0

    def fit_inputs(inputs):
        family = families.negative_binomial(inputs["theta"])
        design = inputs["X"][:, np.array([0, 1, 2, 1, 4])]
        return fit_silently(design, inputs["y"], family, frequency=frequency)

    def compute_loss(inputs, models=...):
        values = get_outputs(fit_inputs(inputs), (*FLOW, "predict")).values()
        return sum(jnp.where(jnp.isfinite(value), value, 0)[models].sum() for value in values)

    inputs = {"X": X, "y": y, "theta": theta}
    status = fit_inputs(inputs).status
    with stub_solver_loop(fit_inputs(inputs)):
        actual = jax.jit(jax.grad(compute_loss))(inputs)
    invalid = Status.INVALID_INPUT
    assert_array_equal(status, [Status.RANK_DEFICIENT, invalid, Status.SEPARATED, invalid, invalid])
    assert_array_equal(actual["y"][1:], 0)
    assert_array_equal(actual["theta"][1:], 0)
    direction = draw_direction(jax.tree.map(np.nan_to_num, inputs))
    expected = compute_finite_difference(lambda inputs: compute_loss(inputs, 0), inputs, direction)
    assert_allclose(ravel_pytree(actual)[0] @ ravel_pytree(direction)[0], expected, rtol=1e-5)


def test_excluded_rows_have_no_derivative():
    inputs = simulate_inputs("gamma")
    inputs["X"][0], inputs["X"][1], inputs["y"][2], inputs["weights"][1] = np.nan, 1e200, np.nan, 0

    fit_inputs = functools.partial(jaxglm.fit, family=families.gamma("log"), missing="drop")

    def compute_loss(inputs):
        fit = fit_inputs(**inputs)
        return fit.coef.sum() + fit.se.sum() + fit.deviance + fit.loglik

    with stub_solver_loop(fit_inputs(**inputs)):
        actual = jax.jit(jax.grad(compute_loss))(inputs)
    assert_array_equal(ravel_pytree(jax.tree.map(lambda x: x[:3], actual))[0], 0)
    valid_inputs, actual = jax.tree.map(lambda x: x[3:], (inputs, actual))
    direction = draw_direction(valid_inputs)
    directional_derivative = ravel_pytree(actual)[0] @ ravel_pytree(direction)[0]
    assert_allclose(
        directional_derivative,
        compute_finite_difference(compute_loss, valid_inputs, direction),
        rtol=1e-5,
    )


def test_a_maximum_on_the_boundary_of_the_mean():
    inputs = simulate_inputs("poisson")
    inputs["y"] *= inputs["X"][:, 1] > -0.2
    fit = functools.partial(fit_silently, family=families.poisson("identity"))
    assert fit(**inputs).status == Status.BOUNDARY
    assert_differentiates(fit, ["coef"], inputs, rtol=1e-4)


def test_a_parameter_on_its_boundary_gives_the_limiting_derivative():
    X, _ = simulate()
    y = np.round(np.exp(X @ COEF + 1))
    fit = fit_silently(X, y, "negative_binomial")
    assert fit.params["theta"] == np.inf
    with stub_solver_loop(fit):
        actual = jax.jit(jax.jacrev(lambda y: jaxglm.fit(X, y, "negative_binomial").coef))(y)
    assert_allclose(actual, np.linalg.solve(X.T * fit.predict() @ X, X.T), atol=1e-7)


def test_penalty_strengths():
    def fit_inputs(X, y, **penalty):
        return jaxglm.fit(X, y, families.gamma("log"), penalty=penalties.elastic_net(**penalty))

    X, y = simulate("gamma")
    inputs = {"X": X, "y": y, "factors": np.array([0, 1, 8.0])}
    inputs |= {"alpha": np.float64(0.1), "l1_ratio": np.float64(0.9)}
    assert list(fit_inputs(**inputs).coef == 0) == [False, False, True]
    assert_differentiates(fit_inputs, ["coef"], inputs)


@pytest.mark.slow
def test_firth_beside_a_failed_model():
    X, y = simulate("binomial", models=(2,))
    y[1, 0] = np.nan
    fit_inputs = functools.partial(fit_silently, y=y, family="binomial", penalty=penalties.firth())
    assert_differentiates(fit_inputs, ("coef", "se"), {"X": X})


def test_an_optax_solver_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    X, y, alpha = rng.normal(size=(N, 60)), rng.normal(size=N), 0.3

    def compute_loss(y, alpha):
        return jaxglm.fit(X, y, penalty=penalties.ridge(alpha), solver=optax.lbfgs()).coef.sum()

    by_y, by_alpha = jax.jit(jax.grad(compute_loss, (0, 1)))(y, alpha)
    inverse = np.linalg.inv(X.T @ X / N + alpha * np.eye(60))
    assert_allclose(by_y, inverse.sum(0) @ X.T / N, atol=1e-7)
    assert_allclose(by_alpha, -inverse.sum(0) @ inverse @ X.T @ y / N, rtol=1e-5)


def test_the_documented_guard_survives_an_inactive_relu_unit():
    X, y = simulate()

    def compute_loss(bias):
        design = jnp.column_stack([X[:, 0], jax.nn.relu(X[:, 1:] + bias)])
        fit = jaxglm.fit(design, y, "poisson")
        coef = jnp.where(fit.converged[..., None] & ~jnp.isnan(fit.coef), fit.coef, 0)
        return ((design @ coef - 1) ** 2).mean()

    def compute_expected(bias):
        design = np.column_stack([X[:, 0], np.maximum(X[:, 1] + bias, 0)])
        return ((jaxglm.fit(design, y, "poisson").predict(scale="link") - 1) ** 2).mean()

    loss, gradient = jax.value_and_grad(compute_loss)(jnp.array([0.3, -100.0]))
    slope = (compute_expected(0.3001) - compute_expected(0.2999)) / 0.0002
    assert_allclose([loss, *gradient], [compute_expected(0.3), slope, 0], rtol=1e-5)
