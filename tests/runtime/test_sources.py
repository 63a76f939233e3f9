"""Arrays that are read by slices: thread safety, masks and sparse slices."""

import threading
import time

import numpy as np
import pytest
from helpers import assert_same_fit, simulate
from scipy import sparse

import jaxglm


class Source:
    """Like a netCDF variable or a backed matrix: only `shape`, `dtype` and slices."""

    reading = threading.Lock()

    def __init__(self, values, convert=np.asarray, dtype=None):
        self.values, self.convert = values, convert
        self.shape, self.dtype = values.shape, np.dtype(dtype or values.dtype)

    def __getitem__(self, rows):
        assert self.reading.acquire(blocking=False), "two threads are reading at once"
        time.sleep(0.001)
        self.reading.release()
        return self.convert(self.values[rows])


def mask_fill_values(values):
    return np.ma.masked_equal(values, 9999)


def mask_only_if_needed(values):
    return mask_fill_values(values) if (values == 9999).any() else values


@pytest.mark.parametrize("model_count", [8, 30_000])
@pytest.mark.parametrize("convert", [mask_fill_values, mask_only_if_needed])
def test_masked_entries_are_missing(model_count, convert):
    X, y = simulate(models=(model_count,))
    counts = y.astype(np.int16)
    counts[5, :3], y[5, :3] = 9999, np.nan
    fits = jaxglm.fit(X, Source(counts, convert), "poisson", missing="drop")
    assert fits.n_obs[5] == 37
    assert_same_fit(fits[:8], jaxglm.fit(X, y[:8], "poisson", missing="drop"))


@pytest.mark.parametrize("model_count", [8, 30_000])
def test_sparse_slices_are_read_at_any_size(model_count):
    X, y = simulate(models=(model_count,))
    fits = jaxglm.fit(X, Source(y, sparse.csr_array), "poisson")
    assert_same_fit(fits, jaxglm.fit(X, y, "poisson"))


def test_packed_integers_keep_their_unpacked_values():
    X, y = simulate(models=(30_000,))
    fits = jaxglm.fit(X, Source(y / 4, dtype=np.int16), "poisson")
    indices = np.arange(8) * 1000
    assert_same_fit(fits[indices], jaxglm.fit(X, y[indices] / 4, "poisson"))


def test_a_tall_design_is_read_by_one_thread_at_a_time_with_its_mask():
    X, y = simulate("gaussian", n=400_000)
    X[7, 1] = 9999
    fit = jaxglm.fit(Source(X, mask_fill_values), y, missing="drop")
    expected, residual_squares, _, _ = np.linalg.lstsq(np.delete(X, 7, 0), np.delete(y, 7))
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-9)
    np.testing.assert_allclose(fit.deviance, residual_squares[0], rtol=1e-9)
