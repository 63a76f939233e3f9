"""Formulas that read as arithmetic or as R code, and extreme values in one group."""

import re

import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import build_arrays, encode_rows, fit_formula_silently
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.formula.outliers import find_outliers


def make_frame():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(1, 3, (58, 3)), columns=["x", "z", "y"])
    return data.assign(group=np.arange(58) % 4)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x**2", "I(x ** 2)"),
        ("(x + 1)**2", "is not a power"),
        ("(x * z)^2", "is not a power"),
        ("(x / z)**2", "is not a power"),
        ("1/x", "1/x is not a ratio"),
        ("z + x/x", "x/x is not a ratio"),
        ("x/2", "x/2 is not a ratio"),
        ("x - 2", "2 is not a term"),
        ("x > 2", "inside I()"),
        ("y + x", "the response y is also a term"),
        ("log(x, z)", "expected 1 argument(s), not 2"),
        ("log(x, 2)", "I(log(x) / log(b))"),
        ("I(1 < x < 2)", "For columns use &"),
        ("I(x > 2 and z > 2)", "For columns use &"),
        ("factor(group)", "write C(x)"),
        ("as.factor(group)", "write C(x)"),
        ("poly(x, 2, raw=TRUE)", "write True"),
        ("ifelse(x > 2, 1, 0)", "np.where"),
        ("I(group %in% c(1, 2))", "x.isin"),
        ("I(group %% 2)", "R's %%, write %"),
    ],
)
def test_ambiguous_formula_is_refused_with_a_remedy(terms, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build_arrays(f"y ~ {terms}", make_frame())


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x + z)**2", ("Intercept", "x", "z", "x:z")),
        ("x / z", ("Intercept", "x", "x:z")),
        ("x - 1", ("x",)),
        ("x - 0", ("Intercept", "x")),
        ("lag(y)", ("Intercept", "lag(y)")),
    ],
)
def test_term_algebra_is_accepted(terms, expected):
    assert build_arrays(f"y ~ {terms}", make_frame()).design.column_names == expected


@pytest.mark.parametrize("value", [1e9, -1e20, 1e200])
@pytest.mark.parametrize(
    "term", ["center(x)", "scale(x)", "poly(x, 2)", "ns(x, df=2)", "I(x - x.mean())"]
)
def test_extreme_value_is_excluded_from_shared_constants(term, value):
    data = make_frame()
    data.loc[0, "x"] = value
    with pytest.warns(jaxglm.FitWarning, match="without 1 extreme value"):
        arrays = build_arrays(f"y ~ {term}", data, by=("group",))
    expected = build_arrays(f"y ~ {term}", data[1:]).X
    assert_allclose(arrays.X[1:], expected, atol=1e-12)
    assert_allclose(encode_rows(arrays, data[5:9], ("group",)), expected[4:8], atol=1e-12)


def test_extreme_value_leaves_other_groups_unchanged():
    data = make_frame()
    data.loc[0, "x"] = 1e20
    fit = fit_formula_silently("y ~ center(x) + z", data, by="group")
    for group, rows in list(data.groupby("group"))[1:]:
        X = np.column_stack([np.ones(len(rows)), rows.x - data.x[1:].mean(), rows.z])
        assert_allclose(fit.coef[group], np.linalg.lstsq(X, rows.y)[0], rtol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_and_indicators_have_no_outliers(seed):
    rng = np.random.default_rng(seed)
    is_rare = rng.random(3000) < 0.02
    for values in (rng.lognormal(0, 5, 3000), 1e9 * is_rare, is_rare * rng.lognormal(15, 2, 3000)):
        assert not find_outliers(values).any()
