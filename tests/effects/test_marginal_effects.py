"""Marginal effects and means against closed forms and statsmodels, on every kind of fit."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formula.formula_helpers import fit_formula_silently, fit_statsmodels, simulate_trial, to_polars
from helpers import simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import jaxglm
from jaxglm import FitWarning, families, glm, penalties
from jaxglm.formula.slopes import differentiate_rows
from jaxglm.numerics.studentized_range import compute_log_tukey_tail, compute_tukey_quantile

DATA = simulate_trial()
FORMULA = "count ~ x + arm"
MEMBERS = "estimate", "se", "lower", "upper", "p_value"


@pytest.fixture(scope="module")
def fit():
    return glm(FORMULA, DATA, "poisson")


def assert_same_effects(actual, expected, index=(), rtol=1e-6):
    for member in MEMBERS:
        values = np.asarray(getattr(actual, member))[index]
        assert_allclose(values, getattr(expected, member), rtol=rtol, atol=1e-12, err_msg=member)


def compute_all_kinds(fit):
    return (
        fit.marginal_effects(),
        fit.marginal_effects("x", by="arm"),
        fit.marginal_means("arm"),
        fit.marginal_means("arm", over="data").pairwise("ratio"),
    )


def test_columns_of_arrays_agree_with_statsmodels():
    X, y = simulate("binomial")
    fit, expected = jaxglm.fit(X, y, "binomial"), sm.Logit(y, X).fit(disp=0, tol=1e-13)
    actual, margins = fit.marginal_effects(), expected.get_margeff()
    assert actual.names == ("x1, slope", "x2, slope")
    assert_allclose([actual.estimate, actual.se], [margins.margeff, margins.margeff_se], 1e-6)
    actual, margins = fit.marginal_effects(1, at={2: 0.5}), expected.get_margeff(atexog={2: 0.5})
    assert_allclose([actual.estimate, actual.se], [margins.margeff[0], margins.margeff_se[0]], 1e-6)
    prediction = expected.get_prediction([[1, 0.5, X[:, 2].mean()]])
    means = fit.marginal_means("x1", at={"x1": 0.5})
    assert_allclose(np.c_[means.lower, means.upper], prediction.conf_int(), 1e-6)


def test_a_log_link_has_closed_forms(fit):
    expected, slope = fit_statsmodels(FORMULA, DATA), fit.marginal_effects("x")
    assert np.ndim(slope.estimate) == 0
    assert_allclose(slope.estimate, expected.params["x"] * DATA["count"].mean())
    ratio = fit.marginal_effects("arm", comparison="ratio", level=0.9)
    limits = np.exp(expected.conf_int(0.1).loc["arm[T.treated]"])
    assert_allclose(np.r_[ratio.lower, ratio.upper], limits, rtol=1e-6)
    by_arm = fit.marginal_effects("x", by=DATA.arm.sample(frac=1, random_state=0))
    assert_allclose(by_arm.estimate, expected.params["x"] * DATA.groupby("arm")["count"].mean())
    assert_allclose(by_arm.pairwise().estimate, np.diff(by_arm.estimate))


def test_clusters_give_their_covariance_and_degrees_of_freedom(fit):
    robust = fit.robust(clusters="w")
    assert_same_effects(robust.marginal_effects("x", scale="link"), robust.contrast("x"))


def test_the_reference_is_the_level_that_the_coding_omits():
    fit = glm("count ~ C(dose, Treatment('low'))", DATA, "poisson")
    actual, means = fit.marginal_effects("dose"), DATA.groupby("dose")["count"].mean()
    assert actual.names == ("dose, high - low", "dose, mid - low")
    assert_allclose(actual.estimate, means[["high", "mid"]] - means["low"])
    assert_allclose(fit.marginal_means("dose").se, np.sqrt(means / 20))


def test_other_dtypes_a_shuffled_index_and_dropped_rows_change_nothing(fit):
    messy = DATA.assign(x=DATA.x.astype("Float64"), arm=DATA.arm.astype("category"))
    messy = pd.concat([messy, DATA[:2].assign(x=None, arm="other")], ignore_index=True)
    messy = messy.astype({"arm": "category"}).sample(frac=1, random_state=1)
    actual = compute_all_kinds(fit_formula_silently(FORMULA, messy, "poisson"))
    for pair in zip(actual, compute_all_kinds(fit), strict=True):
        assert_same_effects(*pair)


def test_new_rows_serve_a_fit_without_data(fit):
    small = glm(FORMULA, DATA, "poisson", keep_data=False)
    with pytest.raises(ValueError, match="pass them as data="):
        small.marginal_effects("x")
    rows = pd.concat([DATA, DATA[:1].assign(x=np.nan)]).drop(columns="count")
    assert_same_effects(small.marginal_effects(data=rows), fit.marginal_effects())
    assert_same_effects(small.marginal_means("arm", data=rows), fit.marginal_means("arm"))


def test_the_result_is_a_table(fit):
    result = fit.marginal_effects(at={"x": [0, 1]})
    frame = pickle.loads(pickle.dumps(result)).to_frame()
    assert list(frame)[:4] == ["term", "contrast", "x", "estimate"]
    assert list(frame.contrast) == ["slope"] * 2 + ["treated - control"] * 2
    assert_allclose(frame.estimate[1] / frame.estimate[0], np.exp(fit.coef[1]))
    assert "arm, treated - control, x=1" in repr(result)
    data = to_polars(DATA.assign(arm=DATA.arm + "<b>"))
    means = glm(FORMULA, data, "poisson").marginal_means("arm")
    assert type(means.to_frame()) is type(data) and "<b>" not in means._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.marginal_effects("ar"), "did you mean 'arm'"),
        (lambda fit: fit.marginal_effects("x", at={"arm": "Treated"}), "not seen in the fit"),
        (lambda fit: fit.marginal_effects("arm", at={"x": "high"}), "needs finite numbers"),
        (lambda fit: fit.marginal_effects("arm", at={"x": [1, None]}), "none of them missing"),
        (lambda fit: fit.marginal_effects("arm", at={"arm": "control"}), "with values="),
        (lambda fit: fit.marginal_effects("x", comparison="ratio"), "values to compare"),
        (lambda fit: fit.marginal_effects("x", values=[1]), "needs two values"),
        (lambda fit: fit.marginal_effects(values=[0, 1]), "one variable"),
        (lambda fit: fit.marginal_effects("x", by=np.arange(5)), "each of the 60 rows"),
        (lambda fit: fit.marginal_effects("arm", comparison="odds_ratio"), "between 0 and 1"),
        (lambda fit: fit.marginal_effects("x", scale="log"), "scale must be"),
        (lambda fit: fit.marginal_effects("x").pairwise(), "no pair"),
        (lambda fit: fit.marginal_means("x"), "values at which"),
        (lambda fit: fit.marginal_means("x", at={"x": range(10**6)}), "limit is 100,000"),
        (lambda fit: fit.marginal_means("arm").pairwise().pairwise(), "not ratios or pairs"),
    ],
)
def test_bad_arguments_are_named(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(time > 2)", "step function of time"),
        ("np.floor(time)", "step function of time"),
        ("lag(time)", "depends on other rows"),
        ("sqrt(time - time.min())", "no finite slope"),
    ],
)
def test_a_variable_without_a_slope_is_refused(term, message):
    fit = fit_formula_silently(f"count ~ x + {term}", DATA, "poisson")
    with pytest.raises(ValueError, match=message):
        fit.marginal_effects("time")


@pytest.mark.parametrize(
    ("function", "derivative", "x"),
    [
        (np.log, lambda x: 1 / x, np.geomspace(1e-12, 1e3, 50)),
        (np.square, lambda x: 2 * x, np.r_[1e-14, 0, 2000:2020]),
        (lambda x: abs(x - 3) + 1, lambda x: np.sign(x - 3), np.arange(7.0)),
        (lambda x: x + 5 * (x > 0), np.ones_like, np.arange(-3.0, 4)),
    ],
)
def test_slopes_of_transforms_near_poles_kinks_and_jumps(function, derivative, x):
    actual = differentiate_rows(lambda x, rows: function(x[rows, None]), x, x == x, x.std())
    assert_allclose(actual[:, 0], derivative(x), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("count", "df"), [(3, None), (3, 2.0), (6, 17.5), (40, 1.0), (40, 900.0)])
def test_tukeys_distribution_agrees_with_scipy(count, df):
    t, expected = np.array([0.1, 1, 2.5, 4.5]), stats.studentized_range(count, df or np.inf)
    assert_allclose(np.exp(compute_log_tukey_tail(t, count, df)), expected.sf(t * 2**0.5), 1e-6)
    assert_allclose(expected.sf(compute_tukey_quantile(0.05, count, df) * 2**0.5), 0.05, 1e-6)
    far_tail = np.log(2) + stats.t.logsf(30, df or np.inf)
    assert_allclose(compute_log_tukey_tail(30.0, 2, df), far_tail, 1e-8)


@pytest.mark.slow
def test_each_group_and_each_response_has_its_own_effects():
    formula = "~ poly(x, 2, raw=True) * arm"
    grouped = glm("count" + formula, DATA, "poisson", by="dose")
    responses = np.stack([DATA["count"], DATA["count"].where(DATA.x < 1)])
    batch = fit_formula_silently(formula, DATA, "poisson", y=responses)
    for models, index, rows in [(grouped, 1, DATA.dose == "low"), (batch, 1, DATA.x < 1)]:
        expected = compute_all_kinds(glm("count" + formula, DATA[rows], "poisson"))
        results = compute_all_kinds(models), compute_all_kinds(models[index]), expected
        for of_all, of_one, alone in zip(*results, strict=True):
            assert_same_effects(of_all, alone, index)
            assert_same_effects(of_one, alone)
    assert list(grouped.marginal_effects("x").to_frame().dose) == ["high", "low", "mid"]
    assert_same_effects(grouped.marginal_effects(data=DATA), grouped.marginal_effects())
    assert_same_effects(grouped.marginal_means("arm", data=DATA), grouped.marginal_means("arm"))


@pytest.mark.slow
def test_frequencies_and_trials_equal_repeated_rows():
    expected = compute_all_kinds(glm(FORMULA, DATA.loc[DATA.index.repeat(DATA.w)], "poisson"))
    actual = compute_all_kinds(glm(FORMULA, DATA, "poisson", frequency="w"))
    for pair in zip(actual, expected, strict=True):
        assert_same_effects(*pair)
    weighted = glm(FORMULA, DATA, "poisson", weights="w")
    assert_same_effects(weighted.marginal_effects(), expected[0])


@pytest.mark.slow
def test_a_sparse_design_equals_a_dense_one():
    formula, logs = "count ~ log(time) * dose + x + arm", np.log(DATA.time)
    dense, compressed = (
        glm(formula, DATA, "poisson", offset=logs, sparse=x) for x in (False, True)
    )
    for pair in zip(compute_all_kinds(compressed), compute_all_kinds(dense), strict=True):
        assert_same_effects(*pair)
    X = sparse.csr_array(dense.design_matrix(DATA))
    from_arrays = jaxglm.fit(X, DATA["count"], "poisson", offset=logs)
    arm = dense.names.index("arm[T.treated]")
    assert_same_effects(
        from_arrays.marginal_effects(arm, values=[0, 1]), dense.marginal_effects("arm")
    )


@pytest.mark.slow
def test_an_offset_column_can_be_set():
    data = DATA.assign(log_time=np.log(DATA.time))
    fit = glm("count ~ arm", data, "poisson", offset="log_time")
    totals = DATA.groupby("arm")[["count", "time"]].sum()
    for over in ("grid", "data"):
        actual = fit.marginal_means("arm", at={"log_time": 0}, over=over)
        assert_allclose(actual.estimate, totals["count"] / totals.time)
    from_array = glm("count ~ arm", data, "poisson", offset=data.log_time)
    expected = totals["count"] / totals.time * stats.gmean(DATA.time)
    assert_allclose([x.marginal_means("arm").estimate for x in (fit, from_array)], [expected] * 2)


@pytest.mark.slow
def test_aliasing_and_separation_affect_only_what_they_determine():
    data = DATA[(DATA.arm != "treated") | (DATA.dose != "mid")]
    fit = fit_formula_silently("count ~ arm * dose", data, "poisson")
    assert_array_equal(fit.marginal_means("dose").estimable, [True, True, False])
    assert_array_equal(fit.marginal_effects("arm", by="dose").estimable, [True, True, False])
    assert_array_equal(np.isnan(fit.marginal_means("dose").pairwise().p_value), [0, 1, 1])

    data = DATA.assign(count=DATA["count"] * (DATA.dose != "mid"))
    actual = fit_formula_silently("count ~ x + dose", data, "poisson").marginal_effects()
    rest = glm("count ~ x + dose", data[data.dose != "mid"], "poisson").marginal_effects("x")
    assert_allclose(
        [actual.estimate[0], actual.se[0]], [rest.estimate * 2 / 3, rest.se * 2 / 3], 1e-5
    )
    assert_array_equal(np.isinf(actual.se), [False, False, True])


@pytest.mark.slow
@pytest.mark.parametrize(("outcome", "unit"), [(0, 1), (1, 1e-9), (1, 1e9)])
def test_separated_rows_matter_only_to_an_average_that_has_no_others(outcome, unit):
    is_mid = DATA.dose == "mid"
    data = DATA.assign(y=np.where(is_mid, outcome, DATA.cured), mid=is_mid * unit)
    fit = fit_formula_silently("y ~ x + mid", data, "binomial")
    rest = glm("y ~ x", data[~is_mid], "binomial").marginal_means(over="data")
    assert_allclose(fit.marginal_means(over="data").se, rest.se * 2 / 3, rtol=1e-5)
    assert_array_equal(np.isinf(fit.marginal_effects().se), [False, True])
    assert_array_equal(np.isinf(fit.marginal_effects("x", by="mid").se), [False, True])
    assert_array_equal(np.isinf(fit.marginal_means("mid").se), [False, True])


@pytest.mark.slow
def test_a_mean_that_depends_on_an_estimated_parameter_has_its_uncertainty():
    counts = DATA["count"] * DATA.cured
    fit = glm("~ 1", DATA, families.zero_inflated("poisson"), y=counts, small_sample=False)
    mu, zero_probability = np.exp(fit.coef[0]), fit.params["zero_probability"]
    se = np.sqrt(counts.mean() * (1 + zero_probability * mu) / len(counts))
    for over in ("grid", "data"):
        actual = fit.marginal_means(over=over)
        assert_allclose([actual.estimate, actual.se], [[counts.mean()], [se]], rtol=1e-6)


@pytest.mark.slow
def test_a_penalised_fit_has_estimates_only():
    fit = glm(FORMULA, DATA, "poisson", penalty=penalties.ridge(0.5))
    actual = fit.marginal_effects("x")
    assert_allclose(actual.estimate, fit.coef[1] * DATA["count"].mean())
    assert np.isnan(actual.se)


@pytest.mark.slow
def test_an_invalid_model_does_not_affect_its_batch():
    X, y = simulate(models=(2,), designs=(2,))
    y[0, 0] = -1
    with pytest.warns(FitWarning):
        actual = jaxglm.fit(X, y, "poisson").marginal_effects()
    assert np.isnan(actual.estimate[0]).all() and not actual.estimable[0].any()
    assert_same_effects(actual, jaxglm.fit(X[1], y[1], "poisson").marginal_effects(), 1)


@pytest.mark.slow
def test_an_effect_can_be_traced_and_differentiated(x64):
    X, y = simulate()

    def compute_slope(y):
        return jaxglm.fit(X, y, "poisson").marginal_effects().estimate[0]

    value, gradient = jax.jit(jax.value_and_grad(compute_slope))(jnp.asarray(y))
    assert_allclose(value, compute_slope(y))
    assert_allclose(gradient @ y, (compute_slope(y * 1.001) - value) / 0.001, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_absorbed_factors_equal_dummy_variables(family):
    data = simulate_trial(120).assign(firm=np.arange(120) % 12, year=np.arange(120) // 30)
    data["y"] = data.cured if family == "binomial" else data["count"]
    terms = "y ~ x * arm + log(time)"
    absorbed = glm(terms + " | firm + year", data, family)
    dummies = glm(terms + " + C(firm) + C(year)", data, family)
    for clusters in (None, "dose"):
        fits = [x.robust("HC0", clusters) if clusters else x for x in (absorbed, dummies)]
        assert_same_effects(*(x.marginal_effects(["x", "arm", "time"], by="w") for x in fits))
        assert_same_effects(*(x.marginal_means("arm", over="data") for x in fits))
    with pytest.raises(ValueError, match='pass over="data"'):
        absorbed.marginal_means("arm")


@pytest.mark.slow
def test_dropped_groups_and_a_regressor_that_the_absorbed_factors_span():
    data = simulate_trial(120).assign(firm=np.arange(120) % 12)
    data = data.assign(count=data["count"] * (data.firm > 0), size=data.firm**2 + 1.5)
    actual = fit_formula_silently("count ~ x + size | firm", data, "poisson").marginal_effects()
    rest = glm("count ~ x + C(firm)", data[data.firm > 0], "poisson").marginal_effects("x")
    assert_array_equal(actual.estimable, [True, False])
    assert_allclose(
        [actual.estimate[0], actual.se[0]], np.r_[rest.estimate, rest.se] * 11 / 12, 1e-6
    )
    by_firm = fit_formula_silently("count ~ x | firm", data, "poisson").marginal_effects(
        "x", by="firm"
    )
    assert_array_equal(np.isinf(by_firm.se), np.arange(12) == 0)


@pytest.mark.slow
def test_rows_that_a_regressor_separates_keep_their_absorbed_effects():
    data = simulate_trial(120).assign(firm=np.arange(120) % 12)
    data["count"] *= data.dose != "mid"
    fits = (
        fit_formula_silently(f"count ~ x + dose {x}", data, "poisson")
        for x in ("| firm", "+ C(firm)")
    )
    actual, expected = (fit.marginal_effects(["x", "dose"]) for fit in fits)
    assert_allclose([actual.estimate, actual.se], [expected.estimate, expected.se], rtol=1e-6)
