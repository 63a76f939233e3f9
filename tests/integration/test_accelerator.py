"""Every route on JAX's default device, in both precisions, against closed forms.

This is the subset to run on a GPU. It needs no data package. Without a GPU, the accelerator's
branches are traced all the same, and run on the CPU.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_solves_score_equations,
    compute_score_and_information,
    fit_silently,
    read_output,
    simulate,
    start_python,
)
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxglm
from jaxglm import Status, penalties
from jaxglm.engine import routes
from jaxglm.execution import threaded
from jaxglm.runtime import devices

pytestmark = pytest.mark.accelerator
HAS_GPU = jax.default_backend() != "cpu"
LINKS = {"poisson": "log", "binomial": "logit"}


@pytest.fixture(autouse=True)
def use_accelerator_branches(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr("jaxglm.runtime.platforms.get_platform", lambda _: "accelerator")
        monkeypatch.setattr(threaded, "get_platform", lambda _: "accelerator")
        # JAX arrays then take the route that they would on a GPU.
        monkeypatch.setattr(routes, "get_default_device", lambda: SimpleNamespace(platform="gpu"))
    # This sends NumPy input to the GPU too, however small.
    with jax.default_device(jax.devices()[0]):
        yield


# The branches are the same in both precisions, so a CPU checks only one.
@pytest.fixture(params=["float64", "float32"] if HAS_GPU else ["float64"])
def rtol(request):
    with jax.enable_x64(request.param == "float64"):
        yield 1e-6 if request.param == "float64" else 2e-3


def assert_batch_is_solved(fit, X, y, family, rtol):
    assert_array_equal(fit.status, Status.CONVERGED)
    coef, se = np.asarray(fit.coef, float), np.asarray(fit.se, float)
    for i in {0, len(y) // 2, len(y) - 1}:
        design = X if X.ndim == 2 else X[i]
        assert_solves_score_equations(coef[i], se[i], design, y[i], family, LINKS[family], rtol)


def test_a_shared_design_with_narrow_counts(rtol):
    X, y = simulate(models=(1009,))
    fit = jaxglm.fit(jnp.asarray(X), jnp.asarray(y, jnp.int16), "poisson")
    assert fit.coef.devices() == {jax.devices()[0]}
    assert_batch_is_solved(fit, X, y, "poisson", rtol)
    mu = np.exp(np.asarray(fit.coef, float) @ X.T)
    assert_allclose(fit.predict(), mu, rtol=rtol)
    assert_allclose(fit.deviance, 2 * (special.xlogy(y, y / mu) - y + mu).sum(-1), rtol=rtol)
    assert_allclose(fit.p_value[:, 2], 2 * stats.norm.sf(abs(fit.statistic[:, 2])), rtol=rtol)


@pytest.mark.parametrize("column_count", [3, 20])
def test_a_design_for_each_model(rtol, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(37, 300, column_count)) / column_count**0.5
    y = 1.0 * (rng.random((37, 300)) < special.expit(X.sum(-1) / 2))
    fit = jaxglm.fit(jnp.asarray(X), jnp.asarray(y), "binomial")
    assert_batch_is_solved(fit, X, y, "binomial", rtol)


def test_one_tall_model_even_if_its_sample_lacks_a_level(rtol):
    X, y = simulate(n=140_000)
    rare = X.copy()
    rare[:, 2] = np.arange(len(X)) % 17 == 1
    for design in (X, rare):
        fit = jaxglm.fit(jnp.asarray(design), jnp.asarray(y), "poisson")
        assert fit.status == Status.CONVERGED
        coef, se = np.asarray(fit.coef, float), np.asarray(fit.se, float)
        assert_solves_score_equations(coef, se, design, y, "poisson", "log", rtol)


def test_hard_models_get_their_statuses(rtol):
    X, y = simulate(models=(16,))
    X[:, 2] = np.arange(40) % 2
    y[3, 1::2], y[5, 0] = 0, -1
    frequency = np.ones_like(y)
    frequency[7, 1::2] = 0
    fit = fit_silently(jnp.asarray(X), jnp.asarray(y), "poisson", frequency=jnp.asarray(frequency))
    expected = np.full(16, Status.CONVERGED)
    expected[[3, 5, 7]] = Status.SEPARATED, Status.INVALID_INPUT, Status.RANK_DEFICIENT
    assert_array_equal(fit.status, expected)
    for i in (3, 7):
        coef, se = np.asarray(fit.coef[i, :2], float), np.asarray(fit.se[i, :2], float)
        assert_solves_score_equations(coef, se, X[::2, :2], y[i, ::2], "poisson", "log", rtol)


def test_an_auxiliary_parameter(rtol):
    X, y = simulate("negative_binomial", models=(9,), designs=(9,), n=200)
    fit = jaxglm.fit(jnp.asarray(X), jnp.asarray(y), "negative_binomial")
    mu = np.exp(np.einsum("bnp,bp->bn", X, np.asarray(fit.coef, float)))
    theta = np.asarray(fit.params["theta"], float)[:, None]
    coef_score = np.einsum("bnp,bn->bp", X, (y - mu) / (1 + mu / theta))
    theta_score = special.digamma(y + theta) - special.digamma(theta) - np.log1p(mu / theta)
    assert_allclose(coef_score * fit.se, 0, atol=rtol)
    assert_allclose((theta_score + (mu - y) / (mu + theta)).sum(-1), 0, atol=10 * rtol)


def test_penalties(rtol):
    X, y = simulate()
    fit = jaxglm.fit(jnp.asarray(X), jnp.asarray(y), "poisson", penalty=penalties.lasso(0.1))
    coef = np.asarray(fit.coef, float)
    score, _ = compute_score_and_information(X, y, coef, "poisson", "log")
    assert_allclose(score / 40, 0.1 * np.sign(coef) * [0, 1, 1], atol=rtol)

    groups = jnp.array([[1.0, 0.0]] * 4 + [[1.0, 1.0]] * 4)
    firth = jaxglm.fit(groups, groups[:, 1], "binomial", penalty=penalties.firth())
    assert_allclose(np.exp(firth.coef[1]), (4.5 / 0.5) ** 2, rtol=rtol)


def test_a_gradient_under_jit_and_vmap(rtol):
    X, y = simulate(models=(9,))
    compute_slope = jax.grad(lambda y: jaxglm.fit(X, y, "poisson").coef[1])
    gradients = jax.jit(jax.vmap(compute_slope))(jnp.asarray(y))
    coef = jaxglm.fit(X, y[4], "poisson").coef
    _, information = compute_score_and_information(X, y[4], coef, "poisson", "log")
    assert_allclose(gradients[4], np.linalg.solve(information, X.T)[1], atol=rtol / 10)


def test_sharded_models_with_a_robust_covariance(rtol):
    X, y = simulate("gaussian", models=(8 * jax.device_count(),))
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("b",)), PartitionSpec("b"))
    fit = jaxglm.fit(X, jax.device_put(y, sharding))
    projection = np.linalg.pinv(X)
    residuals = y - y @ projection.T @ X.T
    assert_allclose(fit.coef, y @ projection.T, atol=rtol)
    assert_allclose(fit.robust("HC0").se, np.sqrt(residuals**2 @ projection.T**2), rtol=rtol)


def test_screens(rtol):
    X, y = simulate("binomial", n=400)
    genotypes = np.random.default_rng(1).binomial(2, 0.3, (300, 400)).astype(np.int8)
    arrays = jnp.asarray(X), jnp.asarray(y), jnp.asarray(genotypes), "binomial"
    full = jaxglm.fit(np.column_stack([X, genotypes[7]]), y, "binomial")
    assert_allclose(jaxglm.screen(*arrays, "wald").statistic[7], full.statistic[-1], atol=rtol)

    mu = jaxglm.fit(X, y, "binomial").predict()
    weighted = X.T * mu * (1 - mu)
    adjusted = genotypes - np.linalg.solve(weighted @ X, weighted @ genotypes.T).T @ X.T
    statistic = (adjusted @ (y - mu)) ** 2 / (adjusted**2 @ (mu * (1 - mu)))
    screen = jaxglm.screen(*arrays, "saddlepoint", estimates=False)
    assert_allclose(screen.statistic, statistic, rtol=rtol, atol=rtol)
    # For common variants and balanced outcomes the normal approximation is close.
    assert_allclose(screen.p_value, stats.chi2.sf(statistic, 1), rtol=0.15)


def test_numpy_input_is_streamed_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxglm.runtime.memory.get_device_memory_limit", lambda _: 2**25)
    X, y = simulate(models=(5003,))
    y[17] = 0
    fit = fit_silently(X, y.astype(np.uint8), "poisson")
    assert fit.status[17] == Status.SEPARATED
    assert_batch_is_solved(fit[18:], X, y[18:], "poisson", 1e-6)
    assert_allclose(fit[18:].loglik, stats.poisson.logpmf(y, fit.predict())[18:].sum(-1))


@pytest.mark.skipif(not HAS_GPU, reason="needs two platforms")
def test_small_jobs_stay_on_the_cpu_and_large_ones_do_not():
    with jax.default_device(None):
        assert devices.select_device(core_seconds=1e-3, byte_count=1e4).platform == "cpu"
        assert devices.select_device(core_seconds=100, byte_count=1e9).platform != "cpu"


@pytest.mark.skipif(not HAS_GPU, reason="the CPU backend is the only one")
def test_sparse_and_tall_designs_need_no_cpu_backend(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    code = """
import numpy as np
from scipy import sparse
import jaxglm
from helpers import assert_solves_score_equations, simulate

X, y = simulate(n=400_000)
for design, rows in ((X, slice(None)), (sparse.csr_array(X[:5000]), slice(5000))):
    fit = jaxglm.fit(design, y[rows], "poisson")
    assert_solves_score_equations(fit.coef, fit.se, X[rows], y[rows], "poisson", "log")
    print(np.allclose(fit.predict(), np.exp(X[rows] @ fit.coef)))
"""
    assert read_output(start_python(code)).split() == ["True", "True"]
