"""Sharded fits. `test_devices.py` runs this file in a process that has four CPU devices."""

import re

import jax
import numpy as np
import pytest
from helpers import assert_solves_score_equations, compute_score_and_information, simulate
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import xlogy

import jaxglm
from jaxglm import Status

pytestmark = pytest.mark.usefixtures("x64")


def make_mesh(type_name, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(type_name,) * len(sizes))


def shard_array(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def assert_sharding(array, mesh, *spec):
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), array.ndim)


def find_collectives(compiled):
    """The type of each collective operation, and the size of the largest array that it moves."""
    pattern = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    actual = []
    for types, type_name in re.findall(rf"= (.*?) ({pattern})(?:-start)?\(", compiled.as_text()):
        shapes = [re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", types)]
        actual.append((type_name, max(np.prod(np.array(shape, int)) for shape in shapes)))
    return actual


def assert_are_poisson_fits(coef, se, X, y, models=None):
    coef, se, X = np.asarray(coef), np.asarray(se), np.broadcast_to(X, (*y.shape, 3))
    for i in models or np.ndindex(y.shape[:-1]):
        assert_solves_score_equations(coef[i], se[i], X[i], y[i], "poisson", "log")


def compute_slope_gradient(X, y, coef):
    """Of one Poisson model's second coefficient, in y."""
    return np.linalg.solve(compute_score_and_information(X, y, coef, "poisson", "log")[1], X.T)[1]


@pytest.mark.slow
def test_a_callers_shard_map_fits_and_differentiates():
    # First, so that the family is also examined for the first time inside the shard_map.
    mesh, (X, y) = make_mesh(AxisType.Auto, models=4), simulate(models=(8,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("models")), out_specs=P("models"))
    def fit_coefficients(offset, y):
        return jaxglm.fit(X, y, "poisson", offset=offset).coef

    def compute_slopes(offset, y):
        coef = fit_coefficients(offset, y)
        return coef[:, 1].sum(), coef

    gradient = jax.jit(jax.grad(compute_slopes, (0, 1), has_aux=True))
    (in_offset, in_y), coef = gradient(np.zeros(40), shard_array(y, mesh, "models"))
    coef = np.asarray(coef)
    assert_allclose((y - np.exp(coef @ X.T)) @ X, 0, atol=1e-6)
    expected = np.array([compute_slope_gradient(X, *model) for model in zip(y, coef, strict=True)])
    assert_allclose(in_y, expected, atol=1e-9)
    assert_allclose(in_offset, -(expected * np.exp(coef @ X.T)).sum(0), atol=1e-8)


def test_results_keep_the_sharding_of_their_models():
    mesh, (X, y) = make_mesh(AxisType.Explicit, idle=2, models=2), simulate(models=(16,))
    y[11, 7] = -1
    with pytest.warns(jaxglm.FitWarning, match="in model 11, y must be .* is -1 in row 7"):
        fit = jaxglm.fit(X, shard_array(y.astype(np.int16), mesh, "models"), "poisson")
    for name in ("coef", "se", "cov", "p_value", "deviance", "status", "rank", "df_resid"):
        assert_sharding(getattr(fit, name), mesh, "models")
    assert_sharding(fit.predict(), mesh, "models")
    assert fit.params == {}
    assert find_collectives(jax.jit(lambda fit: fit.predict()).lower(fit).compile()) == []

    valid = np.arange(16) != 11
    assert_array_equal(fit.status, np.where(valid, Status.CONVERGED, Status.INVALID_INPUT))
    coef, se, p_value, deviance = (
        np.asarray(member)[valid] for member in (fit.coef, fit.se, fit.p_value, fit.deviance)
    )
    y, mu = y[valid], np.exp(coef @ X.T)
    assert_are_poisson_fits(coef, se, X, y)
    assert_allclose(p_value, 2 * stats.norm.sf(abs(coef / se)))
    assert_allclose(deviance, 2 * (xlogy(y, y / mu) - y + mu).sum(-1))
    assert_array_equal(fit[9].coef, coef[9])


@pytest.mark.slow
def test_jit_exchanges_nothing_for_two_batch_axes_a_hard_model_and_a_gradient():
    mesh = make_mesh(AxisType.Auto, responses=2, designs=2)
    X, y = simulate(models=(4, 6), designs=(6,))
    y[2, 5] = 0

    def compute_results(X, y):
        def fit_coefficients(y):
            fit = jaxglm.fit(X, y, "poisson")
            return fit.coef, (fit.se, fit.status, fit.p_value, fit.deviance)

        coef, pullback, members = jax.vjp(fit_coefficients, y, has_aux=True)
        return coef, *pullback(np.broadcast_to(np.eye(3)[1], coef.shape)), *members

    arrays = shard_array(X, mesh, "designs"), shard_array(y, mesh, "responses", "designs")
    compiled = jax.jit(compute_results).lower(*arrays).compile()
    assert find_collectives(compiled) == []
    actual = compiled(*arrays)
    for member in actual:
        assert_sharding(member, mesh, "responses", "designs")
    coef, gradient, se, status, *_ = map(np.asarray, actual)
    assert_array_equal(status, np.where(y.any(-1), Status.CONVERGED, Status.SEPARATED))
    assert_are_poisson_fits(coef, se, X, y, models=[(0, 0), (1, 5), (2, 4), (3, 1)])
    assert_allclose(gradient[3, 4], compute_slope_gradient(X[4], y[3, 4], coef[3, 4]), atol=1e-9)


def test_a_tall_design_exchanges_nothing_as_long_as_its_rows():
    mesh, (X, y) = make_mesh(AxisType.Auto, rows=4), simulate(n=1000)

    def compute_results(X, y):
        fit = jaxglm.fit(X, y, "poisson")
        return fit.coef, fit.se, fit.status, fit.deviance, fit.predict()

    compiled = (
        jax.jit(compute_results)
        .lower(shard_array(X, mesh, "rows"), shard_array(y, mesh, "rows"))
        .compile()
    )
    # The largest is a 3 x 3 factor from each device, which only a hard model needs.
    assert 9 <= max(size for _, size in find_collectives(compiled)) <= 4 * 9
    coef, se, status, _, mu = compiled(shard_array(X, mesh, "rows"), shard_array(y, mesh, "rows"))
    assert status == Status.CONVERGED
    assert_are_poisson_fits(coef, se, X, y)
    assert_sharding(mu, mesh, "rows")

    # A group of zeros, all on one device, beside a column that the other rows still determine.
    X[:, 2] = np.arange(1000) >= 900
    y[900:] = 0
    coef, se, status, *_ = compiled(shard_array(X, mesh, "rows"), shard_array(y, mesh, "rows"))
    assert (status, se[2]) == (Status.SEPARATED, np.inf)
    assert_solves_score_equations(coef[:2], se[:2], X[:900, :2], y[:900], "poisson", "log")


@pytest.mark.slow
def test_models_and_rows_can_both_be_sharded():
    mesh, (X, y) = make_mesh(AxisType.Explicit, models=2, rows=2), simulate(models=(2,))
    # Only two of the devices have a hard model, and the others must not deadlock them.
    y[1] = 0
    with pytest.warns(jaxglm.FitWarning, match="1 SEPARATED"):
        fit = jaxglm.fit(
            shard_array(X, mesh, "rows"), shard_array(y, mesh, "models", "rows"), "poisson"
        )
    assert_sharding(fit.coef, mesh, "models")
    assert_sharding(fit.predict(), mesh, "models", "rows")
    assert np.asarray(fit.status)[1] == Status.SEPARATED
    assert_are_poisson_fits(fit.coef, fit.se, X, y, models=[0])


def test_a_screen_detects_a_missing_value_on_any_device():
    mesh, (X, y) = make_mesh(AxisType.Explicit, candidates=4), simulate()
    candidates = np.random.default_rng(1).normal(size=(8, 40))
    candidates[7, 0] = np.nan
    actual = jaxglm.screen(X, y, shard_array(candidates, mesh, "candidates"))
    assert_sharding(actual.p_value, mesh, "candidates")
    expected = np.linalg.lstsq(np.c_[X, candidates[7]][1:], y[1:])[0][-1]
    assert_allclose(np.asarray(actual.estimate)[7], expected)
