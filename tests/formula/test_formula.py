import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula.formula_helpers import (
    assert_agrees,
    fit_formula_silently,
    fit_statsmodels,
    simulate_trial,
    to_polars,
)
from helpers import read_output, start_python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxglm
from jaxglm import glm

FORMULA = "count ~ x + arm"
DATA = simulate_trial()
REFERENCE_FIT = fit_statsmodels(FORMULA, DATA)


def test_importing_jaxglm_loads_no_pandas():
    assert (
        read_output(start_python("import sys, jaxglm; print('pandas' in sys.modules)")) == "False"
    )


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        DATA.sample(frac=1, random_state=0),
        DATA.set_axis([7] * len(DATA)),
        DATA.convert_dtypes(),
        DATA.astype(object),
        DATA.astype({"count": "uint8", "arm": pd.CategoricalDtype(["a", "control", "treated"])}),
        DATA.to_dict("list"),
        to_polars(DATA),
        to_polars(DATA).lazy(),
        to_polars(DATA).cast({"arm": pl.Categorical}),
        to_polars(DATA).cast({"arm": pl.Enum(["unused", "control", "treated"])}),
    ],
)
def test_every_frame_type_gives_the_same_fit_and_predictions(data):
    fit = glm(FORMULA, data, "poisson")
    assert isinstance(fit, jaxglm.Fit)
    assert fit.names == ("Intercept", "x", "arm[T.treated]")
    assert_agrees(fit, REFERENCE_FIT)
    for new in (DATA, to_polars(DATA)):
        assert_allclose(fit.predict(new), REFERENCE_FIT.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize(
    "right", ["dose", "0 + dose", "arm:x", "C(dose, Treatment('low'))", "np.log(time) + I(x ** 2)"]
)
def test_terms_agree_with_statsmodels(right):
    fit, reference = (
        glm(f"count ~ {right}", DATA, "poisson"),
        fit_statsmodels(f"count ~ {right}", DATA),
    )
    assert_allclose(fit.coef, reference.params, rtol=1e-6)
    assert_allclose(fit.predict(DATA[:2]), reference.fittedvalues[:2], rtol=1e-6)


@pytest.mark.parametrize("right", ["center(x) + arm", "poly(x, 2)", "0 + bs(x, df=3)"])
def test_stateful_transforms_keep_their_state(right):
    fit = glm(f"count ~ {right}", DATA, "poisson")
    assert_allclose(fit.predict(to_polars(DATA[5:8])), fit.predict()[5:8])


def test_names_with_spaces_and_accents():
    data = DATA.rename(columns={"x": "âge (ans)", "arm": "groupe", "count": "n événements"})
    for age in ("`âge (ans)`", "I(`âge (ans)`)", "Q('âge (ans)')"):
        fit = glm(f"`n événements` ~ {age} + groupe", data, "poisson")
        assert_allclose(fit.predict(data), REFERENCE_FIT.fittedvalues, rtol=1e-6)


def test_a_dot_is_every_column_not_used_otherwise():
    fit = glm("count ~ .", DATA[["count", "x", "arm", "w"]], "poisson", weights="w")
    assert_agrees(fit, fit_statsmodels(FORMULA, DATA, var_weights=DATA.w))


def test_small_integers_do_not_overflow():
    data = DATA.assign(big=(DATA.w * 30).astype("int8"))
    fit = glm("count ~ x + I(big ** 2)", data, "poisson")
    reference = fit_statsmodels("count ~ x + I((30 * w) ** 2)", DATA)
    assert_allclose(fit.coef, reference.params, rtol=1e-6)


def test_the_callers_variables_are_seen_and_pickled():
    shift, extra = 2.0, DATA.time.to_numpy()  # noqa: F841
    fit = pickle.loads(pickle.dumps(glm("count ~ I(x * shift * math.e) + extra", DATA, "poisson")))
    reference = fit_statsmodels("count ~ x + time", DATA)
    assert_allclose(fit.coef, reference.params / [1, 2 * math.e, 1], rtol=1e-6)
    assert_allclose(fit.predict(DATA.assign(extra=DATA.time)), reference.fittedvalues, rtol=1e-6)


@pytest.mark.parametrize(
    "cured",
    [
        DATA.cured,
        DATA.cured.astype("boolean"),
        DATA.cured.map({True: "yes", False: "no"}),
        pd.Categorical.from_codes(DATA.cured.astype(int), ["sick", "cured"]),
    ],
)
def test_the_second_level_of_a_response_is_success(cured):
    reference = fit_statsmodels("cured ~ x + arm", DATA.astype({"cured": int}), "binomial")
    assert_agrees(glm("cured ~ x + arm", DATA.assign(cured=cured), "binomial"), reference)


@pytest.mark.parametrize("left", ["cbind(count, w)", "count + w", "cbind(count, total - count)"])
def test_successes_and_failures(left):
    data = DATA.assign(total=DATA["count"] + DATA.w)
    data.loc[0, ["count", "w", "total"]] = 0
    fit = glm(f"{left} ~ x + arm", data, "binomial")
    reference = fit_statsmodels("count + w ~ x + arm", data[1:], "binomial")
    assert_agrees(fit, reference)
    assert_allclose([fit.aic, fit.n_obs], [reference.aic, len(data) - 1])


def test_offsets_by_name_array_and_formula():
    data = DATA.assign(offset=np.log(DATA.time))
    reference = fit_statsmodels(FORMULA, data, offset=data.offset)
    by_array = glm(FORMULA, data, "poisson", offset=data.offset.to_numpy())
    by_name = glm(FORMULA, data, "poisson", offset="offset")
    inside = [glm(f"{FORMULA} + offset({x})", data, "poisson") for x in ("log(time)", "offset")]
    for fit in (by_name, *inside):
        assert_agrees(fit, reference)
        assert_allclose(fit.predict(data[:4]), reference.fittedvalues[:4], rtol=1e-6)
    assert_allclose(by_array.predict(data, offset="offset"), reference.fittedvalues, rtol=1e-6)
    for fit in (by_array, by_name):
        with pytest.raises(ValueError, match="fitted with an offset"):
            fit.predict(DATA)


def test_a_series_is_aligned_by_its_index():
    fit = glm(FORMULA, DATA.sample(frac=1, random_state=0), "poisson", weights=DATA.w)
    assert_agrees(fit, fit_statsmodels(FORMULA, DATA, var_weights=DATA.w))


def test_aux_by_column_name():
    def exposed(y, mu, time):
        return jax.scipy.stats.poisson.logpmf(y, mu * time)

    fit = glm(FORMULA, DATA, jaxglm.Family(exposed, "log", "count"), aux={"time": "time"})
    assert_agrees(fit, fit_statsmodels(FORMULA, DATA, exposure=DATA.time))


def test_a_jax_offset_does_not_change_the_precision(x64):
    fit = glm(FORMULA, DATA, "poisson", offset=jnp.asarray(DATA.time))
    assert isinstance(fit.coef, np.ndarray)
    assert_agrees(fit, fit_statsmodels(FORMULA, DATA, offset=DATA.time))


def make_incomplete_frame():
    data = DATA.astype({"w": float, "count": float})
    for row, name in enumerate(["x", "arm", "w", "time", "count", "dose"]):
        data.loc[row, name] = None
    return data


@pytest.mark.parametrize("library", [pd.DataFrame, pd.DataFrame.convert_dtypes, "polars"])
def test_incomplete_rows_are_dropped_with_their_weights_and_counted_once(library):
    data = make_incomplete_frame()
    if library == "polars":
        data = to_polars(
            data.assign(arm=data.arm.astype(object).where(data.arm.notna(), None)).drop(
                columns="dose"
            )
        )
    else:
        data = library(data)
    with pytest.warns(jaxglm.FitWarning, match="dropped 5 of 60 rows") as caught:
        fit = glm("count ~ center(x) + arm", data, "poisson", weights="w", offset="time")
    assert [entry.filename for entry in caught] == [__file__]
    retained = DATA[5:]
    reference = fit_statsmodels(
        "count ~ center(x) + arm", retained, var_weights=retained.w, offset=retained.time
    )
    assert_agrees(fit, reference)
    assert fit.n_obs == 55
    assert "dropped 5 of 60 rows" in fit.summary()
    assert_allclose(fit.residuals("response"), [np.nan] * 5 + list(reference.resid_response), 1e-6)
    predicted = fit.predict(data)
    assert_array_equal(np.flatnonzero(np.isnan(predicted)), [0, 1, 3])
    assert_allclose(predicted[5:], reference.fittedvalues, rtol=1e-6)
    assert np.isnan(fit.predict(data[:2])).all()


def test_rows_that_a_transform_makes_nan_are_dropped():
    with pytest.warns(jaxglm.FitWarning, match=f"dropped {(DATA.x < -1).sum()} of 60 rows"):
        fit = glm("count ~ np.log(x + 1) + arm", DATA, "poisson")
    assert_agrees(fit, fit_statsmodels("count ~ np.log(x + 1) + arm", DATA[DATA.x > -1]))
    assert_array_equal(np.isnan(fit.predict(DATA)), DATA.x < -1)


def test_a_level_seen_only_in_dropped_rows_gets_no_column():
    data = make_incomplete_frame()
    data.loc[0, "arm"] = "another"
    assert fit_formula_silently(FORMULA, data, "poisson").names == (
        "Intercept",
        "x",
        "arm[T.treated]",
    )


def test_dropped_rows_and_a_invalid_status_share_one_warning():
    with pytest.warns(jaxglm.FitWarning, match=r"dropped 2 of 60(.|\n)*RANK_DEFICIENT") as caught:
        glm("count ~ x + I(2 * x)", make_incomplete_frame(), "poisson")
    assert len(caught) == 1


@pytest.mark.parametrize("term", ["arm", "C(arm)", "C(arm, contr.sum)", "arm.str.upper()"])
def test_an_unseen_level_is_named(term):
    fit = glm(f"count ~ x + {term}", DATA, "poisson")
    with pytest.raises(ValueError, match=r"(?i)arm.* not seen in the fit: 'placebo'"):
        fit.predict(pd.DataFrame({"x": [0, 1], "arm": ["control", "placebo"]}))


LARGE_FRAME = simulate_trial(3000)


@pytest.mark.parametrize(
    ("formula", "data", "options", "message"),
    [
        ("count ~ tme", DATA, {}, "'tme' is not a column.*did you mean 'time'"),
        ("count ~ log(tme)", DATA, {}, "'tme' is not a column.*did you mean 'time'"),
        ("cuont ~ x", DATA, {}, "did you mean 'count'"),
        ("count ~ lgo(x)", DATA, {}, "'lgo' is not a known function"),
        ("count ~ x", DATA, {"weights": "wt"}, "'wt' is not a column"),
        ("count ~ x", DATA, {"weights": "arm"}, "weights .* must hold numbers"),
        ("count ~ x", DATA, {"weights": np.ones(3)}, r"weights must have shape \(..., 60\)"),
        ("count ~ x", DATA, {"by": "site"}, "'site' is not a column"),
        (
            "count ~ x",
            LARGE_FRAME.astype({"x": str}),
            {},
            "x is text with 3,000 levels.*read as numbers",
        ),
        (
            "count ~ x",
            LARGE_FRAME.assign(x=["n/a", *map(str, LARGE_FRAME.x[1:])]),
            {},
            "apart from 'n/a'",
        ),
        (
            "count ~ x",
            LARGE_FRAME.assign(x=LARGE_FRAME.x.map("${}".format)),
            {},
            "x is text with 3,000 levels",
        ),
        ("count ~ x", DATA.assign(x=pd.Timestamp(0)), {}, "x holds dates"),
        ("count ~ x", DATA.assign(x=np.nan), {}, r"no rows are left.*60 in x"),
        (
            "count ~ x",
            make_incomplete_frame(),
            {"missing": "raise"},
            "missing values .1 in count, 1 in x",
        ),
        ("count ~ x", DATA[:0], {}, "no rows"),
        ("count ~ x", DATA.to_numpy(), {}, "pandas or polars"),
        ("count ~ x +", DATA, {}, "cannot evaluate the formula"),
        ("count ~ x + (1 | arm)", DATA, {}, "no random effects"),
        ("count ~ 0", DATA, {}, "no columns"),
        ("count ~ x:offset(time)", DATA, {}, "cannot be part of an interaction"),
        ("~ x", DATA, {}, "give the response once"),
        ("count ~ x", DATA, {"y": DATA.w}, "give the response once"),
        ("arm ~ x", DATA, {}, "arm of a gaussian model must hold numbers"),
        ("count + w ~ x", DATA, {}, "only a binomial family"),
        ("dose ~ x", DATA, {"family": "binomial"}, "must have two levels"),
        ("cbind(w, -w) ~ x", DATA, {"family": "binomial"}, "cannot be negative"),
    ],
)
def test_invalid_arguments_are_named(formula, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        glm(formula, data, **options)


def test_new_data_must_have_the_columns_and_their_types():
    fit = glm(FORMULA, DATA, "poisson")
    with pytest.raises(ValueError, match="'x' is not a column"):
        fit.predict(DATA[["arm"]])
    for name, values in (("x", "text"), ("arm", 1.0)):
        with pytest.raises(ValueError, match=f"{name} was .*ical in the fit"):
            fit.predict(DATA.assign(**{name: values}))


def test_drop1_takes_whole_terms_and_respects_interactions():
    formula = "count ~ dose + x * arm"
    actual, full = glm(formula, DATA, "poisson").drop1(), fit_statsmodels(formula, DATA)
    smaller = [fit_statsmodels(f"{formula} - {term}", DATA) for term in ("dose", "x:arm")]
    drops = [fit.deviance - full.deviance for fit in smaller]
    assert actual.names == ("dose", "x:arm")
    assert_allclose(actual.p_value, stats.chi2.sf(drops, [2, 1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "a", "null"),
    [
        ("x:arm[treated] - x:arm[control]", [0, -1, 1], 0),
        ("`x:arm[control]` / 2 = -1e-2", [0, 0.5, 0], -0.01),
        ("2 * (Intercept - 1) == x:arm[control]", [2, -1, 0], 2),
    ],
)
def test_contrasts_as_text(text, a, null):
    actual = glm("count ~ x:arm", DATA, "poisson").contrast(text)
    reference = fit_statsmodels("count ~ x:arm", DATA).t_test((a, null))
    assert_allclose(
        [actual.estimate, actual.p_value], [reference.effect[0], reference.pvalue], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arm[T.treatd] - x", r"'arm\[T.treatd\]' is not .* did you mean 'arm\[T.treated\]'"),
        ("x * Intercept", "not a linear combination"),
        ("x +", "not a linear combination"),
    ],
)
def test_invalid_contrasts(text, message):
    with pytest.raises(ValueError, match=message):
        glm(FORMULA, DATA, "poisson").contrast(text)
