"""Batches in which most models are separated, at the Poisson limit, or equal to another."""

import numpy as np
import pytest
from helpers import fit_silently
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm import Status
from jaxglm.execution import duplicates

GROUPS = np.arange(12) // 4
X = np.column_stack([np.ones(12), GROUPS == 1, GROUPS == 2])


@pytest.mark.slow
def test_group_means_and_statuses_of_sparse_counts_equal_their_closed_forms():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(-1.5, 2, (3, 500, 3)))[..., GROUPS])
    totals = y.reshape(3, 500, 3, 4).sum(-1)
    has_empty_group = (totals == 0).any(-1)
    assert 0.5 < has_empty_group.mean() < 0.9
    for family in ("negative_binomial", "poisson"):
        fit = fit_silently(X, y, family)
        assert_array_equal(fit.status == Status.SEPARATED, has_empty_group)
        assert fit.status.max() == Status.SEPARATED
        assert_allclose(fit.predict(X[::4]), totals / 4, rtol=1e-6, atol=1e-9)
    with np.errstate(divide="ignore"):
        variances = 1 / totals + [0, 1, 1] * np.minimum(1 / totals[..., :1], 1e300)
    assert_allclose(fit.se, np.where(variances < 1e300, np.sqrt(variances), np.inf), rtol=1e-6)


@pytest.mark.slow
def test_theta_is_infinite_exactly_where_the_variance_is_at_most_the_mean():
    """That is the condition for one mean. The samples closest to equality are selected."""
    y = np.random.default_rng(0).poisson(40, (200_000, 12))
    excess = y.var(-1) / y.mean(-1) - 1
    is_close = (np.abs(excess) < 0.01) & (np.abs(excess) > 2e-4)
    fit = fit_silently(X[:, :1], y[is_close], "negative_binomial")
    assert_array_equal(fit.status, np.where(excess > 0, 0, Status.BOUNDARY)[is_close])


@pytest.mark.slow
def test_models_with_equal_responses_keep_their_own_offsets():
    offset = np.arange(40.0)[:, None] % 4 + np.zeros(12)
    fit = fit_silently(X, np.tile([1, 2, 3, 2] * 2 + [0] * 4, (40, 1)), "poisson", offset=offset)
    assert (fit.status == Status.SEPARATED).all()
    assert_allclose(fit.coef[:, 0], np.log(2) - offset[:, 0], atol=1e-8)


def test_each_duplicate_refers_to_an_equal_model_that_is_run(monkeypatch):
    monkeypatch.setattr(duplicates, "_CHUNK_BYTES", 500)
    rng, shape = np.random.default_rng(0), (5, 60)
    y, scale = rng.integers(2, size=(*shape, 2)), rng.integers(2, size=(5, 1), dtype=np.int8)
    tree = y, scale, np.zeros((*shape, 0)), np.ones((1, 1, 3))
    indices = np.flatnonzero(rng.random(shape) < 0.7)
    distinct, copies, originals = duplicates.find_duplicates(tree, shape, indices)
    assert_array_equal(np.sort(np.r_[distinct, copies]), indices)
    assert set(originals) <= set(distinct) and len(copies) > len(distinct)
    entries = np.c_[y.reshape(-1, 2), scale.repeat(60)]
    assert_array_equal(entries[copies], entries[originals])


@pytest.mark.slow
def test_fits_converge_after_fisher_scoring_overshoots_on_very_dispersed_counts():
    rng = np.random.default_rng(0)
    y, offset = rng.negative_binomial(0.3, 0.003, (20_000, 12)), rng.normal(0, 0.3, 12)
    y = y[y.reshape(-1, 3, 4).any(-1).all(-1)]
    fit = fit_silently(X, y, "negative_binomial", offset=offset)
    assert fit.converged.all()
    mu, theta = np.exp(fit.coef @ X.T + offset), fit.params["theta"][:, None]
    assert_allclose((y - mu) / (1 + mu / theta) @ X, 0, atol=1e-6)
