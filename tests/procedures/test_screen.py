"""A screen gives what a full fit per candidate gives."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from procedures.screen_helpers import (
    CANDIDATE_COUNT,
    GENOTYPES,
    INCOMPLETE_GENOTYPES,
    N,
    X,
    Y,
    get_estimates,
    make_degenerate_candidates,
    screen_with_statsmodels,
)

import jaxglm
from jaxglm import FitWarning, Status, penalties
from jaxglm.procedures.screening import driver


@pytest.mark.parametrize("test", ["wald", "lr", "score"])
@pytest.mark.parametrize(
    "candidates", [GENOTYPES, INCOMPLETE_GENOTYPES], ids=["complete", "missing"]
)
def test_a_screen_equals_full_fits(candidates, test):
    actual = jaxglm.screen(X, Y, candidates, "binomial", test, missing_value=-1)
    assert_allclose(get_estimates(actual), screen_with_statsmodels(candidates, test), 1e-6)
    assert not actual.status.any()
    assert_allclose(actual.log_p_value, np.log(actual.p_value))


def test_a_dispersion_weights_an_offset_and_missing_covariates():
    rng = np.random.default_rng(1)
    y, weights, offset = rng.gamma(3, size=N), rng.uniform(0.5, 2, N), rng.normal(0, 0.1, N)
    incomplete_X = np.where(np.arange(N)[:, None] == 5, np.nan, X)
    actual = jaxglm.screen(
        incomplete_X, y, np.where(INCOMPLETE_GENOTYPES < 0, np.nan, INCOMPLETE_GENOTYPES),
        jaxglm.families.gamma("log"), weights=weights, offset=offset, missing="drop",
    )  # fmt: skip
    family, used = (
        sm.families.Gamma(sm.families.links.Log()),
        np.where(np.arange(N) == 5, -1, INCOMPLETE_GENOTYPES),
    )
    expected = screen_with_statsmodels(used, "wald", y, family, var_weights=weights, offset=offset)
    assert_allclose(get_estimates(actual), expected, 1e-6)


def test_candidates_on_disk_in_several_chunks(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    monkeypatch.setattr(driver, "_CHUNK_BYTES", CANDIDATE_COUNT * 32 * 25)
    monkeypatch.setattr("jaxglm.validation.arrays._MAX_IN_MEMORY_SIZE", 0)
    twice = np.tile(GENOTYPES, (2, 1))
    np.save(tmp_path / "g.npy", twice)
    expected = np.tile(screen_with_statsmodels(GENOTYPES, "wald"), 2)
    with h5py.File(tmp_path / "g.h5", "w") as file:
        for source in np.load(tmp_path / "g.npy", "r"), file.create_dataset("g", data=twice):
            assert_allclose(
                get_estimates(jaxglm.screen(X, Y, source, "binomial", "wald")), expected, 1e-6
            )


@pytest.mark.parametrize("test", ["wald", "lr", "score"])
@pytest.mark.slow
def test_degenerate_candidates_get_their_status(test):
    with pytest.warns(FitWarning, match="3 RANK_DEFICIENT"):
        actual = jaxglm.screen(X, Y, make_degenerate_candidates(), "binomial", test)
    assert list(actual.status[:7]) == [0, 1, 1, 1, Status.SEPARATED, Status.INVALID_INPUT, 0]
    assert np.isnan([actual.estimate[[1, 2, 3, 5]], actual.p_value[[1, 2, 3, 5]]]).all()
    expected = screen_with_statsmodels(GENOTYPES[[0, 6]], test)
    assert_allclose(np.array(get_estimates(actual))[:, [0, 6]], expected, 1e-5)
    if test == "lr":
        null, unseparated = (
            sm.Logit(Y[r], X[r]).fit(disp=0) for r in (Y < 2, make_degenerate_candidates()[4] == 0)
        )
        assert_allclose(actual.statistic[4], 2 * (unseparated.llf - null.llf), 1e-7)


@pytest.mark.parametrize("has_missing", [False, True])
def test_rare_candidates_are_separated_where_their_carriers_agree(has_missing):
    rng = np.random.default_rng(2)
    y = rng.random(N) < 0.3
    candidates = (rng.random((60, N)) < 3 / N) * rng.choice([-2.0, 1.0], (60, 1))
    if has_missing:
        candidates[rng.random(candidates.shape) < 0.1] = np.nan
    is_present, is_carrier = ~np.isnan(candidates), np.nan_to_num(candidates) != 0
    counts = [(rows & group).sum(-1) for rows in (is_carrier, is_present) for group in (y, ~y)]
    cases, controls, all_cases, all_controls = counts
    with pytest.warns(FitWarning, match="SEPARATED"):
        actual = jaxglm.screen(X[:, :1], y, candidates, "binomial", "wald", missing="drop")
    is_separated, is_finite = (cases == 0) ^ (controls == 0), cases * controls > 0
    assert min(is_separated.sum(), is_finite.sum()) > 10
    assert list(actual.status == Status.SEPARATED) == list(is_separated)
    assert np.isinf(actual.se[is_separated]).all() and np.isnan(actual.p_value[is_separated]).all()
    assert_allclose(actual.n_obs, is_present.sum(-1))
    with np.errstate(all="ignore"):
        odds_ratio = cases / controls * (all_controls - controls) / (all_cases - cases)
        expected = np.log(odds_ratio) / (np.nansum(candidates, -1) / (cases + controls))
    assert_allclose(actual.estimate[is_finite], expected[is_finite], 1e-6, 1e-9)
    assert (actual.estimate * np.sign(expected) > 10)[is_separated].all()


def test_a_screen_of_only_separating_candidates():
    y = np.array([0, 0, 0, 2, 3, 1, 4, 2])
    with pytest.warns(FitWarning, match="3 SEPARATED"):
        actual = jaxglm.screen(np.ones((8, 1)), y, np.eye(8)[:3], "poisson", "score")
    assert (actual.estimate < -10).all() and np.isinf(actual.se).all()
    assert_allclose(actual.statistic, y.mean() / (1 - 1 / 8))


def test_firth_gives_the_haldane_estimate_under_separation():
    rare = make_degenerate_candidates()[4]
    actual = jaxglm.screen(X[:, :1], Y, rare[None], "binomial", "lr", penalty=penalties.firth())
    odds = [(Y[rare == k].sum() + 0.5) / ((1 - Y[rare == k]).sum() + 0.5) for k in (0, 1)]
    assert_allclose(actual.estimate, np.log(odds[1] / odds[0]), 1e-7)
    assert 0 < actual.p_value[0] < 1


def test_under_jit(x64):
    p_value = jax.jit(lambda g: jaxglm.screen(X, Y, g, "binomial", "wald").p_value)(GENOTYPES)
    assert_allclose(p_value, screen_with_statsmodels(GENOTYPES, "wald")[2], 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidates": GENOTYPES.T}, "transpose"),
        ({"candidates": GENOTYPES[0]}, r"\(candidates, rows\)"),
        ({"y": np.tile(Y, (2, 2, 1))}, "one batch axis"),
        ({"y": np.c_[Y, Y]}, "transpose"),
        ({"firth_fallback": True, "estimates": False}, "estimates=False forbids"),
        ({"firth_fallback": True, "penalty": penalties.firth()}, "pass one of them"),
        ({"firth_fallback": True, "family": "gaussian"}, "no estimated dispersion"),
        ({"y": Y + 1}, "from 0 to 1"),
        ({"test": "t"}, "wald"),
        ({"penalty": penalties.ridge(1.0)}, "firth"),
    ],
)
def test_invalid_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.screen(**{"X": X, "y": Y, "candidates": GENOTYPES, "family": "binomial"} | changes)
