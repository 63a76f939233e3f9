import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import (
    assert_agrees,
    fit_formula_silently,
    fit_statsmodels,
    simulate_trial,
    to_polars,
)
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import Status, glm
from jaxglm.formula import groups

FORMULA = "count ~ x + arm"
SIZES = {"north": 30, "east": 120, "west": 40, "south": 110}
SITES = sorted(SIZES)
DATA = pd.concat(simulate_trial(n, n).assign(site=site) for site, n in SIZES.items())
DATA = DATA.sample(frac=1, random_state=0).reset_index(drop=True)
REFERENCE_FITS = [fit_statsmodels(FORMULA, DATA[DATA.site == site]) for site in SITES]


@pytest.fixture(scope="module", autouse=True)
def force_size_classes():
    """Two size classes, which these groups are otherwise too small to be worth."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_MIN_CELLS_SAVED_PER_CLASS", 300)
        yield


@pytest.fixture(scope="module")
def fit():
    fit = glm(FORMULA, DATA, "poisson", by="site")
    assert len(fit.retained_batch.parts) == 2
    return fit


def concatenate_by_row(value):
    return pd.concat(
        [pd.Series(value(one), one.fittedvalues.index) for one in REFERENCE_FITS]
    ).sort_index()


def test_each_group_is_its_own_fit(fit):
    assert list(fit.groups) == SITES
    for i, reference in enumerate(REFERENCE_FITS):
        assert_agrees(fit[i], reference)
    for member, name in {
        "deviance": "deviance",
        "null_deviance": "null_deviance",
        "aic": "aic",
    }.items():
        assert_allclose(
            getattr(fit, member), [getattr(one, name) for one in REFERENCE_FITS], rtol=1e-6
        )


def test_groups_can_be_selected(fit):
    assert_agrees(fit["south"], REFERENCE_FITS[2])
    assert_allclose(fit[-1].predict(), REFERENCE_FITS[3].fittedvalues, rtol=1e-6)
    subset = fit[[3, 0, 1, 2]][::-1]
    assert list(subset.groups) == ["south", "north", "east", "west"]
    assert_allclose(subset.deviance, [REFERENCE_FITS[i].deviance for i in (2, 1, 0, 3)], rtol=1e-6)
    assert_array_equal(np.isnan(fit[fit.n_obs < 50].predict()), DATA.site.map(SIZES) > 50)
    with pytest.raises(KeyError, match="no model is labelled 'up'"):
        fit["up"]


def test_per_row_results_follow_the_frame(fit):
    assert_allclose(fit.predict(), concatenate_by_row(lambda one: one.fittedvalues), rtol=1e-6)
    assert_allclose(
        fit.residuals("pearson"), concatenate_by_row(lambda one: one.resid_pearson), atol=1e-6
    )
    assert_allclose(
        fit.leverage(), concatenate_by_row(lambda one: one.get_hat_matrix_diag()), rtol=1e-6
    )


def test_new_rows_go_to_their_groups_model(fit):
    new = DATA.copy()
    new.loc[0, "site"], new.loc[1, "x"] = None, np.nan
    expected = concatenate_by_row(lambda one: one.fittedvalues).mask(new.index < 2)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(new), expected, rtol=1e-6)
    upper = concatenate_by_row(lambda one: one.get_prediction().conf_int()[:, 1])
    assert_allclose(fit.predict_interval(to_polars(DATA)).upper, upper, rtol=1e-6)
    with pytest.raises(ValueError, match=r"site has groups that were not seen.*'up'"):
        fit.predict(DATA.assign(site="up"))


def test_refits_run_on_every_group(fit):
    without_x = [fit_statsmodels("count ~ arm", DATA[DATA.site == site]) for site in SITES]
    drops = [
        small.deviance - full.deviance
        for small, full in zip(without_x, REFERENCE_FITS, strict=True)
    ]
    assert_allclose(fit.drop1().statistic[:, 0], drops, rtol=1e-6)


def test_clusters_follow_their_rows_into_the_groups(fit):
    robust = fit.robust("HC1", clusters=DATA.w)
    for i, one in enumerate(REFERENCE_FITS):
        clusters = DATA.w[one.fittedvalues.index]
        assert_agrees(robust[i], one.model.fit(cov_type="cluster", cov_kwds={"groups": clusters}))


def test_a_grouped_fit_is_a_pytree(fit, x64):
    assert_allclose(jax.jit(lambda fit: fit.se)(fit), fit.se)


def test_several_keys_in_polars():
    data = DATA.assign(big=DATA.site.map(SIZES) > 50)
    data["n"] = DATA.site.map({"north": 10, "west": 9, "east": 9, "south": 10})
    fit = glm(FORMULA, to_polars(data), "poisson", by=["n", "big"])
    assert list(fit.groups) == [(9, False), (9, True), (10, False), (10, True)]
    assert_agrees(fit.labelled((10, False)), REFERENCE_FITS[1])
    assert fit.to_frame().columns[:3] == ["n", "big", "term"]
    assert_allclose(fit.predict(data), concatenate_by_row(lambda one: one.fittedvalues), rtol=1e-6)


def test_missing_keys_are_counted_and_an_empty_group_is_kept():
    data = DATA.assign(x=DATA.x.mask(DATA.site == "west"))
    data.loc[data.index[data.site == "east"][0], "site"] = None
    with pytest.warns(
        jaxglm.FitWarning, match=r"dropped 41 of 300(.|\n)*1 INVALID_INPUT"
    ) as caught:
        fit = glm(FORMULA, data, "poisson", by="site")
    assert len(caught) == 1
    assert_array_equal(fit.n_obs, [119, 30, 110, np.nan])
    assert_agrees(fit[1], REFERENCE_FITS[1])


def test_a_missing_level_changes_no_coefficients_meaning():
    missing_levels = {"north": "high", "west": "mid"}
    data = DATA[DATA.dose != DATA.site.map(missing_levels)]
    fit = fit_formula_silently("count ~ dose", data, "poisson", by="site")
    means = np.log(data.groupby(["site", "dose"])["count"].mean())
    assert_array_equal(fit.status[[1, 3]], Status.RANK_DEFICIENT)
    west = means["west"]
    assert_allclose(fit["west"].coef, [west.high, west.low - west.high, np.nan], rtol=1e-6)
    # Without the reference level nothing can be said of it, but the other levels still compare.
    north = fit["north"]
    assert np.isnan([north.coef, north.se, north.p_value, *north.conf_int().T]).all()
    difference = fit.contrast("dose[T.mid] - dose[T.low]").estimate
    assert_allclose(difference[1], means["north"].mid - means["north"].low, rtol=1e-6)
    new = pd.DataFrame({"dose": ["high", "low"]})
    assert_allclose(north.predict(new, scale="link"), [np.nan, means["north"].low], rtol=1e-6)


@pytest.mark.parametrize("term", ["arm", "I(arm == 'treated')"])
def test_slopes_survive_a_missing_reference_level(term):
    data = DATA[(DATA.site != "west") | (DATA.arm == "treated")]
    fit = fit_formula_silently(f"count ~ x + {term}", data, "poisson", by="site")
    slope = fit_statsmodels("count ~ x", data[data.site == "west"]).params["x"]
    assert_allclose(fit.coef[3], [np.nan, slope, np.nan], rtol=1e-6)


def test_a_fixed_parameter_for_each_group():
    phi = np.array([1.0, 2, 3, 4])
    family = jaxglm.families.gaussian().fix(dispersion=phi)
    fit = glm(FORMULA, DATA, family, by="site", weights="w", offset="time", keep_data=False)
    for i, site in enumerate(SITES):
        rows = DATA[DATA.site == site]
        model = fit_statsmodels(
            FORMULA, rows, "gaussian", var_weights=rows.w, offset=rows.time
        ).model
        assert_agrees(fit[i], model.fit(scale=phi[i]))
    with pytest.raises(ValueError, match="one for each of the 4 groups"):
        glm(FORMULA, DATA, family.fix(dispersion=phi[:3]), by="site")


def test_small_groups_are_not_padded_to_a_large_one(monkeypatch):
    monkeypatch.setattr(groups, "_MIN_CELLS_SAVED_PER_CLASS", 2**20)
    sizes = np.array([3] * 2000 + [100_000])
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": rng.permutation(np.repeat(np.arange(len(sizes)), sizes))})
    data["y"] = rng.normal(data.site)
    fit = glm("y ~ 1", data, by="site")
    assert sum(part.model.y.size for part in fit.retained_batch.parts) < 3 * len(data)
    assert_allclose(fit.coef[:, 0], data.groupby("site").y.mean(), atol=1e-8)
    assert_allclose(fit.se[:, 0], data.groupby("site").y.sem(), rtol=1e-6)


def test_the_bootstrap_draws_clusters_within_each_group():
    """Each cluster is two equal rows, so the spread is that of a mean of half as many."""
    half = DATA.groupby("site").head(55).assign(pair=lambda rows: rows.index)
    data = pd.concat([half, half])
    fit = glm("time ~ 1", data, by="site")
    actual = jaxglm.bootstrap(fit, 2000, clusters=data.pair)
    expected = half.groupby("site").time.sem(ddof=0)
    assert actual.coef.shape == (2000, 4, 1)
    assert_allclose(actual.se[:, 0], expected, rtol=0.06)
    assert_allclose(np.diff(actual.conf_int(method="bca")).ravel(), 2 * 1.96 * expected, rtol=0.1)
    assert_allclose(jaxglm.bootstrap(fit["north"]).se, expected["north"] / 2**0.5, rtol=0.06)
