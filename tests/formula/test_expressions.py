"""What the expressions in a formula mean: arithmetic, transforms, names and missing values."""

import json
import math
import tracemalloc
from pathlib import Path

import formulaic
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula.formula_helpers import build_arrays, encode_rows, simulate_trial
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import Status, glm

REFERENCE = json.loads((Path(__file__).parents[1] / "reference/formulas.json").read_text())
DATA = simulate_trial().rename(columns={"count": "y"})


def compute_column(expression, data, context=None, **options):
    """The last column of the design, after checking that `predict` reproduces it."""
    fitted = build_arrays(f"y ~ {expression}", data, context, **options)
    is_fitted = ~fitted.missing.rows
    assert_allclose(encode_rows(fitted, data, **options)[is_fitted], fitted.X[is_fitted])
    return fitted.X[:, -1]


@pytest.mark.parametrize("right", REFERENCE["matrices"])
def test_model_matrices_equal_those_of_r(right):
    fitted, expected = (
        build_arrays(f"y ~ {right}", REFERENCE["fitted"]),
        REFERENCE["matrices"][right],
    )
    assert_allclose(fitted.X, expected["fitted"], rtol=1e-10, atol=1e-11)
    assert_allclose(encode_rows(fitted, REFERENCE["new"]), expected["new"], rtol=1e-10, atol=1e-11)


def test_column_names():
    fitted = build_arrays("y ~ cured + time:cured + I(w^2) + C(w // 3) + ns(x, 2)", DATA)
    assert fitted.design.column_names == (
        *("Intercept", "cured", "I(w ** 2)", "C(w // 3)[T.1]", "ns(x, 2)[1]", "ns(x, 2)[2]"),
        *("time:cured[False]", "time:cured[True]"),
    )


@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint8",
        "int64",
        "uint64",
        "Int8",
        "UInt64",
        "int16[pyarrow]",
        "float16",
        "Float32",
        object,
    ],
)
def test_arithmetic_is_real_for_every_dtype(dtype):
    a, b = np.array([100.0, 3, 127, 45]), np.array([120.0, 7, 1, 99])
    data = pd.DataFrame({"a": a, "b": b}).astype(int).astype(dtype).assign(y=1.0)
    context = {
        "raise_power": lambda v: v**11,
        "k": np.int8(100),
        "log_power": lambda v: np.log(v**11),
    }
    for expression, expected in {
        "I(a - b)": a - b,
        "I(-a * b)": -a * b,
        "I(a^11 / 3)": a**11 / 3,
        "I(a ** -2)": a**-2,
        "I(2 ** a)": 2**a,
        "I(a * 10**18 + b)": a * 1e18 + b,
        "I(a * (k * k))": a * 1e4,
        "I(a // (b - b + 2) % 7)": a // 2 % 7,
        "np.power(a, 11)": a**11,
        "np.subtract(a, b)": a - b,
        "a.pow(11)": a**11,
        "raise_power(a)": a**11,
        "log_power(a)": 11 * np.log(a),
        "exp(a)": np.exp(a),
        "exp10(-a)": 10**-a,
        "poly(a, 11, raw=True)": a**11,
    }.items():
        assert_allclose(compute_column(expression, data, context), expected, rtol=1e-13)


def test_response_offset_and_variables_are_real():
    a = np.array([200, 100, 3], np.uint8)
    data, real = pd.DataFrame({"a": a, "b": a[::-1]}), a.astype(float)
    for variable in (a, pd.Series(a), pl.Series(a), jnp.asarray(a), list(a)):
        fitted = build_arrays("I(a^9) ~ I(v * v) + offset(a - b)", data, {"v": variable})
        assert_allclose(fitted.per_row["y"], real**9)
        assert_allclose(fitted.per_row["offset"], real - real[::-1])
        assert_allclose(fitted.X[:, 1], real**2)
    fitted = build_arrays("cbind(a * 2, a + b) ~ 1", data, family="binomial")
    assert_allclose(fitted.per_row["weights"], 3 * real + real[::-1])


def test_functions_that_need_integers_receive_them():
    data = pd.DataFrame({"code": [2, 0, 11], "y": 1.0})
    context = {"table": np.arange(12.0) ** 2, "count_digits": lambda v: v.astype(str).str.len()}
    assert_array_equal(compute_column("table[code]", data, context), [4, 0, 121])
    assert_array_equal(compute_column("count_digits(code)", data, context), [1, 1, 2])
    assert_array_equal(compute_column("I((code & 2) > 0)", data), [1, 0, 1])


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]", object, int, float])
def test_booleans_count_and_keep_their_logic(dtype):
    data = pd.DataFrame({"a": [True, True, False], "b": [True, False, False]}).astype(dtype)
    for expression, expected in {
        "I(a + b)": [2, 1, 0],
        "np.add(a, b)": [2, 1, 0],
        "add(a, b)": [2, 1, 0],
        "I(a & ~b)": [0, 1, 0],
        "I(~a | b)": [1, 0, 1],
        "exp(a)": [math.e, math.e, 1],
    }.items():
        column = compute_column(expression, data.assign(y=1), {"add": lambda a, b: a + b})
        assert_allclose(column, expected, rtol=1e-15)


@pytest.mark.parametrize("base", [2**60, 2**63 + 2**60, 2**70])
def test_large_integers_stay_exact(base):
    data = {"key": [base + 1, base + 2, base + 3], "y": [1, 2, 3]}
    assert_array_equal(compute_column(f"I(key == {base + 2})", data), [0, 1, 0])
    assert_array_equal(compute_column(f"I(key - {base})", data), [1, 2, 3])
    assert_array_equal(compute_column("parity(key)", data, {"parity": lambda v: v % 2}), [1, 0, 1])
    assert_array_equal(compute_column("diff(key)", data), [np.nan, 1, 1])
    assert build_arrays("y ~ C(key)", data).design.column_names[1] == f"C(key)[T.{base + 2}]"


@pytest.mark.parametrize("expression", ["I(dose == 0.1)", "dose.isin([0.1])", "I(dose <= 0.1)"])
def test_float32_equals_the_literal_that_it_was_read_from(expression):
    data = pd.DataFrame({"dose": np.float32([0.1, 0.3]), "y": 1})
    assert_array_equal(compute_column(expression, data), [1, 0])


@pytest.mark.parametrize(
    ("left", "expected"),
    [("y - w", DATA.y - DATA.w), ("y / w", DATA.y / DATA.w), ("y^2", DATA.y**2), ("-y", -DATA.y)],
)
def test_operators_in_the_response_are_arithmetic(left, expected):
    assert_allclose(build_arrays(f"{left} ~ x", DATA).per_row["y"], expected)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("x + x**2", r"x\*\*2 is not a power.*I\(x \*\* 2\)"),
        ("x^2", r"Write I\(x \*\* 2\)"),
        ("arm * (x)^0.5", r"Write I\(x \*\* 0.5\)"),
        ("log(time)**2", r"Write I\(log\(time\) \*\* 2\)"),
        ("x + x*x", r"repeats a factor.*I\(x \* x\)"),
        ("x:time:x", "repeats a factor"),
        ("x - offset(time)", "cannot be subtracted"),
        (". - tme", "'tme' is not a column"),
        ("I(arm == 1)", "compared with numbers must hold numbers"),
        ("log(arm)", "If arm is used as a number"),
        ("np.diff(x)", "must have a value for each"),
        ("poly(w, 4)", "less than the 4 distinct values"),
        ("ns(x, knots=[50])", "knots must be between the bounds"),
        ("scale(x - x)", "is constant"),
        ("C(arm, Treatment('none'))", "reference 'none' .* is not among its levels"),
        ("C(dose, levels=['low', 'high'])", "not listed in levels=: 'mid'"),
    ],
)
def test_invalid_terms_are_refused(right, message):
    with pytest.raises(ValueError, match=message):
        build_arrays(f"y ~ {right}", DATA)


@pytest.mark.parametrize("name", ["cr", "cc"])
def test_cubic_regression_splines_have_full_rank(name):
    basis = formulaic.model_matrix(f"0 + {name}(x, df=3)", DATA).to_numpy()
    assert_allclose(build_arrays(f"y ~ 0 + {name}(x, df=3)", DATA).X, basis)
    fit = glm(f"y ~ {name}(x, df=3)", DATA)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.predict(DATA), basis @ np.linalg.lstsq(basis, DATA.y)[0])
    for right in (
        f"arm * {name}(x, df=4) + {name}(time, 4)",
        f"{name}(x, 4, constraints='center')",
    ):
        X = build_arrays(f"y ~ {right}", DATA).X
        assert np.linalg.matrix_rank(X) == X.shape[1]


@pytest.mark.parametrize("name", ["bs", "ns"])
def test_splines_have_full_rank_when_a_quantile_is_on_a_bound(name):
    assert np.linalg.matrix_rank(build_arrays(f"y ~ {name}(x.clip(0), df=5)", DATA).X) == 6


def test_quoted_names_never_collide():
    names = ["a b", "a_b", "a-b", "a b c", "class", "1", "a^b", "Sepal.Length", "\u00b5g", "it's"]
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 10)), columns=names).assign(y=1)
    total = " + ".join(f"{index + 1} * `{name}`" for index, name in enumerate(names))
    assert_allclose(compute_column(f"I({total})", data), data[names] @ np.arange(1, 11))
    assert build_arrays("y ~ .", data).design.column_names == ("Intercept", *names)
    assert_allclose(
        compute_column("exp(Sepal.Length + \u00b5g)", data), np.exp(data[names[7:9]].sum(axis=1))
    )


def test_string_literals_are_not_rewritten():
    data = {"g": ["a^b)", "a & `b`"], "y": [1, 2]}
    assert_array_equal(compute_column("I(g == 'a^b)')", data), [1, 0])
    assert_array_equal(compute_column('I(g == "a & `b`")', data), [0, 1])


def test_a_column_may_share_a_name_with_a_transform():
    column = compute_column("scale(scale)", DATA.rename(columns={"x": "scale"}), {"scale": 2})
    assert_allclose(column, (DATA.x - DATA.x.mean()) / DATA.x.std())
    assert_allclose(compute_column("log(time)", DATA, {"log": math.log}), np.log(DATA.time))


SERIES = pd.DataFrame(
    {
        "x": [3, 8, 1, 9, np.nan, 7, 4, 6, 0, 5],
        "y": [1, 6, np.nan, 2, 18, 3, 9, np.nan, 11, 0],
        "unit": list("ababababab"),
    }
)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("lag(x)", SERIES.x.shift()),
        ("lag(x, -2)", SERIES.x.shift(-2)),
        ("lag(y)", SERIES.y.shift()),
        ("diff(x)", SERIES.x.diff()),
        ("x.diff(2)", SERIES.x.diff(2)),
        ("x.rolling(2).mean()", SERIES.x.rolling(2).mean()),
        ("x.groupby(unit).shift()", SERIES.x.shift(2)),
        ("x.cumsum()", SERIES.x.cumsum()),
        ("get_previous(x)", SERIES.x.shift()),
        ("np.arange(len(x))", pd.Series(np.arange(10.0))),
        ("I(lag(x) > 4)", (SERIES.x.shift() > 4).where(SERIES.x.shift().notna())),
        ("I(x.shift() > 4)", (SERIES.x.shift() > 4).where(SERIES.x.shift().notna())),
        ("lag(unit)", pd.Series([np.nan, 0, 1, 0, 1, 0, 1, 0, 1, 0])),
        ("x.fillna(-1)", SERIES.x.fillna(-1)),
        ("x.isna()", SERIES.x.isna()),
        ("np.where(np.isnan(x), -1, x)", SERIES.x.fillna(-1)),
        ("np.where(x > 4, 1, 0)", (SERIES.x > 4).where(SERIES.x.notna())),
        ("I(log(x - 2) > 1)", (SERIES.x > 2 + math.e).where(SERIES.x > 2)),
    ],
)
def test_transforms_see_rows_before_any_are_dropped(expression, expected):
    column = compute_column(expression, SERIES, {"get_previous": lambda v: v.shift()})
    assert_allclose(column, expected.astype(float).where(SERIES.y.notna()))


@pytest.mark.parametrize("expression", ["lag(x)", "x.shift()", "get_previous(x)"])
def test_lags_stay_within_groups(expression):
    column = compute_column(expression, SERIES, {"get_previous": lambda v: v.shift()}, by=("unit",))
    assert_allclose(column, SERIES.x.shift(2).where(SERIES.y.notna()))


def test_rows_dropped_by_a_lag_are_counted():
    with pytest.warns(jaxglm.FitWarning, match=r"dropped 1 of 60 rows.*1 in lag\(x\)"):
        assert glm("y ~ x + lag(x)", DATA).n_obs == 59


@pytest.mark.parametrize(
    "expression",
    [
        "s",
        "I(s)",
        "np.abs(s)",
        "s.abs()",
        "s.add(x - x)",
        "other.time",
        "I(other['time'])",
        "add(s, x - x)",
    ],
)
def test_a_series_in_a_formula_is_aligned_by_label(expression):
    data = DATA.set_axis(DATA.index + 100)
    other = data.sample(frac=1, random_state=0)
    context = {"s": other.time, "other": other, "add": lambda a, b: a + b}
    assert_allclose(build_arrays(f"y ~ {expression}", data, context).X[:, 1], data.time)
    context |= {"s": other.time[1:], "other": other[1:]}
    with pytest.raises(ValueError, match=r"label|a value for each"):
        build_arrays(f"y ~ {expression}", data, context)


def test_a_variable_of_another_length_is_refused_or_is_a_lookup_table():
    for variable in (DATA.time[:50], np.ones(61), pl.Series([1.0, 2.0])):
        with pytest.raises(ValueError, match=r"\bv\b"):
            build_arrays("y ~ I(x * v)", DATA, {"v": variable})
    means = DATA.groupby("dose").y.mean()
    for expression in ("dose.map(means)", "means[dose]"):
        assert_allclose(compute_column(expression, DATA, {"means": means}), means[DATA.dose])


def test_a_huge_interaction_is_refused_before_anything_is_built():
    codes = np.arange(1000) % 200
    data = pd.DataFrame({"a": codes, "b": codes, "c": codes, "y": 1.0})
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=r"8,000,000 columns.*C\(a\):C\(b\):C\(c\)"):
            glm("y ~ C(a):C(b):C(c)", data)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
