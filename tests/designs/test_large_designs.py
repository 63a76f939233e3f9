"""Tall, on-disk and sparse designs give the numbers of statsmodels and of the in-memory path."""

import pickle
import tracemalloc

import jax
import numpy as np
import optax
import pytest
import statsmodels.api as sm
import zarr
from numpy.testing import assert_allclose
from scipy import sparse

import jaxglm
from jaxglm import FitWarning, Status, penalties

N, P = 140_001, 12


@pytest.fixture(scope="module")
def tall_data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N, P))
    X[:, 0] = 1
    offset = rng.normal(0, 0.2, N)
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.2, P) + offset)).astype(float)
    return X, y, offset


def fit_statsmodels(X, y, family=None, **options):
    return sm.GLM(y, X, family or sm.families.Poisson(), **options).fit(tol=1e-13)


@pytest.fixture(scope="module")
def expected(tall_data):
    return fit_statsmodels(tall_data[0], tall_data[1], offset=tall_data[2])


def write_to_disk(storage, path, array):
    if storage == "memmap":
        np.save(path.with_suffix(".npy"), array)
        return np.load(path.with_suffix(".npy"), mmap_mode="r")
    if storage == "hdf5":
        return pytest.importorskip("h5py").File(path, "w").create_dataset("values", data=array)
    return zarr.create_array(path, data=array, chunks=(5000, *array.shape[1:]))


@pytest.mark.parametrize("storage", ["array", "fortran", "memmap", "hdf5", "zarr"])
def test_a_tall_fit_from_any_source(storage, tall_data, expected, tmp_path):
    X, y, offset = tall_data
    if storage != "array":
        X = (
            np.asfortranarray(X)
            if storage == "fortran"
            else write_to_disk(storage, tmp_path / "X", X)
        )
    fit = jaxglm.fit(X, y, "poisson", offset=offset)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.coef, expected.params, 1e-9)
    assert_allclose(fit.se, expected.bse, 1e-7)
    assert_allclose(fit.deviance, expected.deviance, 1e-10)
    assert_allclose(fit.predict(), expected.mu, 1e-9)


def test_a_tall_fit_takes_a_small_share_of_its_designs_memory():
    X = np.random.default_rng(0).standard_normal((2_000_000, P))
    y = np.ones(len(X))
    tracemalloc.start()
    jaxglm.fit(X, y, "poisson")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


def test_sorted_rows_and_a_rare_column_do_not_bias_the_sample(tall_data):
    X, y, offset = (part[np.argsort(tall_data[1])] for part in tall_data)
    X[:, -1] = np.arange(N) % 70_000 == 69_990
    y[69_990] = 4
    fit, reference_fit = (
        jaxglm.fit(X, y, "poisson", offset=offset),
        fit_statsmodels(X, y, offset=offset),
    )
    assert_allclose(fit.coef, reference_fit.params, 1e-8)
    assert_allclose(fit.se, reference_fit.bse, 1e-6)


def test_a_tall_fit_with_a_dispersion_and_excluded_rows(tall_data):
    X, y = tall_data[0].copy(), tall_data[1] + 0.5
    weights = np.random.default_rng(1).integers(0, 3, N)
    X[weights == 0, 2], X[5::1000, 3] = np.inf, np.nan
    fit = jaxglm.fit(X, y, jaxglm.families.gamma("log"), weights=weights, missing="drop")
    rows = np.isfinite(X).all(1)
    family = sm.families.Gamma(sm.families.links.Log())
    reference_fit = fit_statsmodels(X[rows], y[rows], family, var_weights=weights[rows])
    assert fit.n_obs == rows.sum()
    assert_allclose(fit.coef, reference_fit.params, 1e-7)
    assert_allclose(fit.se, reference_fit.bse, 1e-7)


def test_a_tall_fit_with_an_auxiliary_parameter(tall_data):
    X, rng = tall_data[0], np.random.default_rng(2)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + X[:, 1] / 4)))
    fit = jaxglm.fit(X, y, "negative_binomial")
    model = sm.NegativeBinomialP(y, X, p=2)
    at = np.append(fit.coef, 1 / fit.params["theta"])
    step = np.linalg.solve(model.hessian(at), model.score(at))
    assert np.abs(step).max() < 1e-9


def test_a_tall_ridge_fit_solves_its_equations(tall_data):
    X, y, offset = tall_data
    coef = jaxglm.fit(X, y, "poisson", offset=offset, penalty=penalties.ridge(0.3)).coef
    score = X.T @ (y - np.exp(X @ coef + offset)) / N
    assert_allclose(score, np.r_[0, 0.3 * coef[1:]], atol=1e-10)


def test_a_hard_tall_fit_gets_its_status(tall_data):
    X, y, offset = tall_data[0].copy(), tall_data[1], tall_data[2]
    X[:, 1] = 1.7e9 + 1000 * X[:, 1]
    X[:, 3] = X[:, 2] - X[:, 0]
    X[:, 4] = (y == 0) & (np.arange(N) % 100 == 0)
    with pytest.warns(FitWarning, match="SEPARATED"):
        fit = jaxglm.fit(X, y, "poisson", offset=offset)
    rows, columns = X[:, 4] == 0, np.delete(np.arange(P), [3, 4])
    X[:, 1] -= 1.7e9
    reference_fit = fit_statsmodels(X[rows][:, columns], y[rows], offset=offset[rows])
    assert np.isnan(fit.coef[3])
    assert np.isinf(fit.se[4])
    assert_allclose(fit.coef[columns[1:]], reference_fit.params[1:], 1e-7)
    assert_allclose(fit.se[columns[1:]], reference_fit.bse[1:], 1e-7)


def test_invalid_rows_of_a_tall_fit_are_named_and_changes_detected(tall_data):
    X, y, offset = tall_data[0].copy(), tall_data[1], tall_data[2]
    fit = jaxglm.fit(X, y, "poisson", offset=offset)
    assert pickle.loads(pickle.dumps(fit)).deviance > 0
    X[100_000, 5] = np.nan
    with pytest.raises(RuntimeError, match="changed in place"):
        fit.predict()
    with pytest.raises(ValueError, match="X is NaN in row 100000"):
        jaxglm.fit(X, y, "poisson", offset=offset)


@pytest.mark.parametrize("storage", ["csr", "csc", "memmap", "hdf5", "zarr"])
@pytest.mark.slow
def test_responses_stream_from_any_source(storage, tmp_path):
    arm = np.arange(100) % 2
    y = np.random.default_rng(0).poisson(0.1, (11_003, 100)).astype(np.int16)
    is_sparse = storage.startswith("cs")
    source = (
        sparse.coo_array(y).asformat(storage)
        if is_sparse
        else write_to_disk(storage, tmp_path / "y", y)
    )
    with pytest.warns(FitWarning):
        fit = jaxglm.fit(np.column_stack([np.ones(100), arm]), source, "poisson")
    control, treated = y[:, arm == 0].sum(1), y[:, arm == 1].sum(1)
    finite = (control > 0) & (treated > 0)
    assert np.array_equal(fit.status == Status.SEPARATED, ~finite)
    assert_allclose(fit.coef[finite, 1], np.log(treated[finite] / control[finite]), atol=1e-9)
    assert_allclose(fit[[9000, 7]].residuals("response").sum(1), 0, atol=1e-7)


@pytest.fixture(scope="module")
def factor_data():
    """An intercept, a timestamp and a factor of 30 levels."""
    rng = np.random.default_rng(0)
    level, time = rng.integers(30, size=3000), rng.standard_normal(3000)
    X = np.column_stack([np.ones(3000), time, np.eye(30)[level, 1:]])
    return X, rng.poisson(np.exp(time / 4 + level / 30)).astype(float), level


@pytest.mark.slow
def test_a_sparse_design_has_every_member(factor_data):
    X, y, _ = factor_data
    reference_fit = fit_statsmodels(X, y)
    fit = jaxglm.fit(sparse.csc_matrix(X), y, "poisson")
    assert_allclose(fit.coef, reference_fit.params, 1e-8)
    assert_allclose(fit.cov, reference_fit.cov_params(), 1e-7, 1e-12)
    assert_allclose(
        [fit.loglik, fit.null_deviance], [reference_fit.llf, reference_fit.null_deviance], 1e-8
    )
    assert_allclose(fit.leverage(), reference_fit.get_hat_matrix_diag(), 1e-7)
    assert_allclose(fit.information() @ fit.cov, np.eye(31), atol=1e-8)
    band = fit.predict_interval(sparse.coo_array(X))
    assert_allclose(band.lower, reference_fit.get_prediction().conf_int()[:, 0], 1e-7)
    model, groups = reference_fit.model, np.arange(3000) % 50
    assert_allclose(fit.robust("HC0").se, model.fit(cov_type="HC0").bse, 1e-6)
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(fit.robust(clusters=groups).se, clustered.bse, 1e-6)

    lr_statistic = fit_statsmodels(np.delete(X, 1, 1), y).deviance - reference_fit.deviance
    assert_allclose(fit.drop1().statistic[1], lr_statistic, 1e-7)
    small = jaxglm.fit(X[:, :2], y, "poisson")
    assert_allclose(
        jaxglm.compare(small, fit).statistic, small.deviance - reference_fit.deviance, 1e-7
    )
    with pytest.raises(ValueError, match="not nested"):
        jaxglm.compare(jaxglm.fit(X[:, :2] ** 2, y, "poisson"), fit)
    upper = fit.contrast(np.eye(31)[1], method="profile").upper
    constrained = fit_statsmodels(np.delete(X, 1, 1), y, offset=upper * X[:, 1])
    assert_allclose(constrained.deviance - reference_fit.deviance, 1.959963985**2, 1e-5)


@pytest.mark.parametrize("empty", [0, 7])
@pytest.mark.slow
def test_a_hard_sparse_design_gets_its_status(factor_data, empty):
    X, y, level = factor_data
    X = np.column_stack([X[:, 0], 1.7e9 + 1e4 * X[:, 1], X[:, 2:-1], level == 0])
    X[:, 5] = X[:, 3] + X[:, 4]
    y = y * (level != (empty or 29)) * (level != 4 if not empty else 1)
    with pytest.warns(FitWarning, match="SEPARATED"):
        fit, dense = jaxglm.fit(sparse.csr_array(X), y, "poisson"), jaxglm.fit(X, y, "poisson")
    finite = np.isfinite(dense.se)
    assert np.isnan(fit.coef[5])
    assert_allclose(fit.se, dense.se, 1e-6)
    assert_allclose(fit.coef[finite], dense.coef[finite], 1e-6)
    assert_allclose(fit.deviance, dense.deviance, 1e-8)


def test_a_sparse_design_is_never_densified():
    rng, n, p = np.random.default_rng(0), 1_000_000, 300
    level = rng.integers(p, size=n)
    X, y = sparse.csr_array((np.ones(n), (np.arange(n), level))), rng.poisson(2, n)
    tracemalloc.start()
    fit = jaxglm.fit(X, y, "poisson")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * p
    assert_allclose(np.exp(fit.coef), np.bincount(level, y) / np.bincount(level))


def test_a_sparse_design_with_penalties_and_optax(factor_data):
    X, y, _ = factor_data
    for options in ({}, {"solver": optax.lbfgs()}):
        fit = jaxglm.fit(sparse.csr_array(X), y, "poisson", penalty=penalties.ridge(0.1), **options)
        score = X.T @ (y - np.exp(X @ fit.coef)) / len(y)
        assert_allclose(score, np.r_[0, 0.1 * fit.coef[1:]], atol=1e-6)


def test_a_sparse_design_refuses_a_trace_by_name(factor_data):
    X, y, _ = factor_data
    with pytest.raises(TypeError, match="sparse X"):
        jax.jit(lambda y: jaxglm.fit(sparse.csr_array(X), y, "poisson").coef)(y)
