"""Levels and group keys in the dtypes and spellings of real data."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from formula.formula_helpers import build_arrays, encode_rows, fit_formula_silently, simulate_trial
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm import FitWarning, Status, glm
from jaxglm.formula import groups
from jaxglm.validation.table import Table

DATA = simulate_trial().rename(columns={"count": "y"})
AMOUNTS = np.random.default_rng(0).uniform(1000, 9000, 30)
DECIMALS = [f"{amount:.2f}" for amount in AMOUNTS]


def make_frame(values):
    return pd.DataFrame({"g": values, "y": np.arange(len(values), dtype=float)})


@pytest.mark.parametrize(
    ("values", "offending_value"),
    [
        (DECIMALS, DECIMALS[0]),
        ([text.replace(".", ",") for text in DECIMALS], DECIMALS[0].replace(".", ",")),
        *(([f"{x:,.0f}".replace(",", mark) for x in AMOUNTS], mark) for mark in ",.' "),
        ([f"{amount:,.2f} €" for amount in AMOUNTS], "€"),
        ([f" {amount:.0f} " for amount in AMOUNTS], "read as numbers"),
        ([f"{amount:.0f}" for amount in AMOUNTS], "read as numbers"),
        ([f"{amount:.0f} kg" for amount in AMOUNTS], "kg"),
        (["0,5", "1,0", "2,0"] * 10, "0,5"),
        (["1", "2", "2 "] * 10, "'2 '"),
        *(([cell, *DECIMALS[1:]], cell) for cell in ("#DIV/0!", "n/a", "<5", "see note")),
        (["#N/A", *AMOUNTS[1:]], "#N/A"),
        (["oops", *[0, 1] * 15], "oops"),
        (["-", "0", "1"] * 10, "'-'"),
        ([""] * 20 + DECIMALS[:10], "''"),
    ],
)
def test_numbers_as_text_are_refused_by_name(values, offending_value):
    data = make_frame(values)
    for formula in ("y ~ g", "g ~ y", "y ~ log(g)", "y ~ scale(g)", "y ~ I(2 * g)", "y ~ I(g > 1)"):
        with pytest.raises(ValueError, match=r"\bg\b.*numbers") as caught:
            build_arrays(formula, data)
        assert formula != "y ~ g" or offending_value in str(caught.value)


@pytest.mark.parametrize("levels", [["0.5", "1", "2"], ["5", "10", "20"]])
def test_a_few_repeated_numbers_as_text_are_reported(levels):
    with pytest.warns(FitWarning, match=r"g is text that reads as numbers.*C\(g\)"):
        assert build_arrays("y ~ g", make_frame(levels * 10)).X.shape == (30, 3)
    assert build_arrays("y ~ C(g)", make_frame(levels * 10)).X.shape == (30, 3)


@pytest.mark.parametrize(
    "levels",
    [["1", "2", "3"], ["007", "012"], ["0", "1", "2", "3+"], ["18-25", "26-40"], ["5 mg", "10 mg"]],
)
def test_codes_and_labels_are_levels(levels):
    assert build_arrays("y ~ g", make_frame(levels * 10)).X.shape[1] == len(levels)


def test_many_words_are_a_factor_only_if_they_repeat():
    levels = [f"shop{index}" for index in range(1200)]
    assert build_arrays("y ~ g", make_frame(levels * 2)).X.shape[1] == 1200
    with pytest.raises(ValueError, match="g is text with 1,200 levels"):
        build_arrays("y ~ g", make_frame(levels))


@pytest.mark.parametrize("spelling", ["Treated", "treated ", "treated.", "\u00a0treated"])
def test_spellings_of_one_level_or_key_are_reported(spelling):
    data = DATA.assign(arm=DATA.arm.mask((DATA.arm == "treated") & (DATA.index < 30), spelling))
    with pytest.warns(FitWarning, match="arm has values that differ only.*separate levels"):
        fit = glm("y ~ arm", data)
    assert repr(spelling) in fit.summary()
    with pytest.warns(FitWarning, match="arm has values that differ only.*separate groups"):
        glm("y ~ 1", data, by="arm")


@pytest.mark.parametrize("dtype", [str, object, "category"])
@pytest.mark.parametrize(
    ("no", "yes"), [("no", "Yes"), ("NO", "yes"), ("no", " yes"), ("false", "TRUE")]
)
def test_success_does_not_depend_on_case_or_spaces(no, yes, dtype):
    data = make_frame([no, yes, yes]).astype({"g": dtype})
    assert_array_equal(build_arrays("g ~ 1", data, family="binomial").per_row["y"], [0, 1, 1])


def test_spellings_of_one_outcome_are_merged_and_reported():
    with pytest.warns(FitWarning, match="fitted as one outcome"):
        fitted = build_arrays("g ~ 1", make_frame(["no", "Yes", "yes ", "NO"]), family="binomial")
    assert_array_equal(fitted.per_row["y"], [0, 1, 1, 0])
    with pytest.raises(ValueError, match="must have two levels"):
        build_arrays("g ~ 1", make_frame(["yes", "Yes"]), family="binomial")


ZERO_ONE = [
    [False, True],
    [0, 1],
    [0.0, 1.0],
    pd.array([0, 1], "UInt8"),
    pd.array([False, True], "boolean"),
    pd.Categorical([0, 1], [1, 0, 5]).reorder_categories([5, 0, 1]),
]
DATES = [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]


@pytest.mark.parametrize(
    "variants",
    [
        ZERO_ONE,
        [[0.1, 0.3], np.float32([0.1, 0.3]), np.float16([0.1, 0.3])],
        [["a", "b"], pd.Categorical(["a", "b"]), pd.array(["a", "b"], "string[pyarrow]")],
        [DATES, pd.to_datetime(DATES), pd.to_datetime(DATES).as_unit("ns")],
    ],
)
def test_levels_and_keys_match_across_dtypes(variants):
    for fitted_values in variants:
        data = make_frame(fitted_values)
        fitted, labels = build_arrays("y ~ C(g)", data), groups.number_groups([data.g])[1]
        for new_values in variants:
            new = make_frame(new_values)[::-1]
            assert_array_equal(encode_rows(fitted, new), [[1, 1], [1, 0]])
            assert_array_equal(groups.look_up_groups([new.g], labels), [1, 0])


@pytest.mark.parametrize(
    ("right", "fitted_values", "new_values", "message"),
    [
        ("C(g)", [1, 2], ["1", "2"], "g was numerical in the fit, but is categorical"),
        ("I(g == '1')", ["1", "2"], [1, 2], "g was categorical in the fit, but is numerical"),
        ("g", [False, True], [0, 2], "g was boolean in the fit"),
        ("C(g)", [2**60, 2**60 + 1], [float(2**60 + 1)], "not seen in the fit"),
        ("g", ["a", "b"], ["B"], "not seen in the fit: 'B'"),
    ],
)
def test_values_that_match_no_level_are_refused(right, fitted_values, new_values, message):
    with pytest.raises(ValueError, match=message):
        encode_rows(build_arrays(f"y ~ {right}", make_frame(fitted_values)), {"g": new_values})


def test_new_text_takes_the_order_of_the_fitted_categories():
    order = ["low", "mid", "high"]
    data = make_frame(pd.Categorical(order, order, ordered=True))
    fitted = build_arrays("y ~ I(g > 'low') + g.cat.codes", data)
    assert_array_equal(encode_rows(fitted, {"g": ["high", "mid"]}), [[1, 1, 2], [1, 1, 1]])


LARGE_KEYS = [2**60 + 2, 2**60 + 1, None, 2**60 + 2]


@pytest.mark.parametrize(
    "data",
    [
        {"g": LARGE_KEYS},
        pl.DataFrame({"g": LARGE_KEYS}),
        pl.DataFrame({"g": LARGE_KEYS}, {"g": pl.UInt64}),
        pl.DataFrame({"g": LARGE_KEYS}, {"g": pl.Int128}),
        pl.DataFrame({"g": LARGE_KEYS}, {"g": pl.Decimal(38, 0)}),
        pa.table({"g": LARGE_KEYS}),
        pd.DataFrame({"g": pd.array(LARGE_KEYS, "Int64")}),
        pd.DataFrame({"g": pd.array(LARGE_KEYS, "int64[pyarrow]")}),
    ],
)
def test_large_integer_keys_stay_distinct(data):
    key = Table(data)["g"]
    codes, labels = groups.number_groups([key])
    assert labels.g.tolist() == [2**60 + 1, 2**60 + 2]
    assert_array_equal(codes, [1, 0, -1, 1])
    assert_array_equal(groups.look_up_groups([key], labels), codes)
    assert_array_equal(build_arrays("I(g - 2^60) ~ C(g)", data).X[:, 1], [1, 0, np.nan, 1])


QUARTERS = pd.PeriodIndex(
    DATA.dose.map({"high": "2020Q1", "low": "2020Q2", "mid": "2021Q1"}), freq="Q"
)
DICTIONARY = pa.array(DATA.dose.tolist()).dictionary_encode()


@pytest.mark.parametrize(
    "data",
    [
        DATA.assign(dose=QUARTERS),
        DATA.assign(dose=pd.arrays.ArrowExtensionArray(DICTIONARY)),
        pa.table({"dose": DICTIONARY, "y": DATA.y}),
        pa.table({"dose": pa.array(QUARTERS.asi8).dictionary_encode(), "y": DATA.y}),
    ],
)
def test_period_and_arrow_dictionary_columns(data):
    means = DATA.groupby("dose").y.mean()
    for formula, by in (("y ~ 0 + dose", None), ("y ~ 0 + C(dose)", None), ("y ~ 1", "dose")):
        fit = glm(formula, data, by=by)
        assert_allclose(fit.coef.ravel(), means)
        assert_allclose(fit.predict(data), means[DATA.dose])
        assert len(fit.to_frame()) == 3


def test_integer_column_names():
    data, expected = DATA[["x", "arm", "y"]].set_axis(range(3), axis=1), glm("y ~ x + arm", DATA)
    for formula in ("`2` ~ `0` + `1`", "`2` ~ .", "Q(2) ~ I(`0`) + C(Q('1'))"):
        assert_allclose(glm(formula, data).predict(data), expected.predict())
    assert_allclose(glm("`2` ~ 1", data, by=1).coef[:, 0], DATA.groupby("arm").y.mean())
    for formula in ("2 ~ 0 + 1", "`2` ~ 0 + 2"):
        with pytest.raises(ValueError, match="needs backticks"):
            glm(formula, data)


@pytest.mark.parametrize("argument", ["y", "weights", "frequency"])
@pytest.mark.slow
def test_a_model_of_a_batch_that_lacks_the_reference_level_gets_nan(argument):
    is_present = np.stack([np.ones(60, bool), DATA.dose != "high", DATA.dose != "mid"])
    options = {"y": DATA.y, argument: is_present.astype(float)}
    if argument == "y":
        options["y"] = np.where(is_present, DATA.y, np.nan)
    fit = fit_formula_silently("~ dose", DATA, **options)
    high, low, mid = DATA.groupby("dose").y.mean()
    expected = [[high, low - high, mid - high], [np.nan] * 3, [high, low - high, np.nan]]
    assert_allclose(fit.coef, expected)
    assert_array_equal(np.isnan(fit.se), np.isnan(expected))
    assert np.isnan(fit[1].coef).all()
    assert_allclose(fit.contrast("dose[T.mid] - dose[T.low]").estimate[1], mid - low)


def test_a_column_that_is_collinear_in_the_whole_frame_is_the_only_nan():
    fit = fit_formula_silently(
        "~ arm + copy", DATA.assign(copy=DATA.arm), y=np.tile(DATA.y, (3, 1))
    )
    control, treated = DATA.groupby("arm").y.mean()
    assert_allclose(fit.coef, [[control, treated - control, np.nan]] * 3)


@pytest.mark.parametrize("value", [np.inf, -np.inf, 1e300])
@pytest.mark.parametrize(
    "right",
    [
        "center(x) + scale(time + x)",
        "poly(x, 2)",
        "ns(x, df=2)",
        "bs(x, df=2, degree=1)",
        "cr(x, df=3)",
        "I(x - x.mean()) + demean(time + x)",
    ],
)
def test_one_invalid_group_does_not_affect_the_others(right, value):
    data, context = DATA.sort_values("dose", ignore_index=True), {"demean": lambda v: v - v.mean()}
    expected = glm(f"y ~ {right}", data[1:], by="dose", context=context)
    data.loc[0, "x"] = value
    fit = fit_formula_silently(f"y ~ {right}", data, by="dose", context=context)
    assert value == 1e300 or fit.status[0] == Status.INVALID_INPUT
    assert_allclose(fit.coef[1:], expected.coef[1:])


@pytest.mark.parametrize("value", [-1, np.inf])
def test_invalid_counts_invalidate_only_their_group(value):
    data = DATA.sort_values("dose", ignore_index=True).astype({"w": float})
    data.loc[0, "w"] = value
    with pytest.warns(FitWarning, match="1 INVALID_INPUT"):
        fit = glm("cbind(y, w) ~ 1", data, "binomial", by="dose")
    totals = data.groupby("dose")[["y", "w"]].sum()[1:]
    assert_allclose(fit.coef[:, 0], [np.nan, *np.log(totals.y / totals.w)], rtol=1e-6)


def test_a_key_that_mixes_text_and_numbers_finds_its_group():
    key = pd.Series([1, "a", None, 1], name="g")
    codes, labels = groups.number_groups([key])
    assert_array_equal(codes, [0, 1, -1, 0])
    assert_array_equal(groups.look_up_groups([key], labels), codes)
