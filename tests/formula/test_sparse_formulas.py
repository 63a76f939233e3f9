"""Factors with many levels, whose design is never dense."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import build_arrays, simulate_trial, to_polars
from numpy.testing import assert_allclose
from scipy import sparse

import jaxglm
from jaxglm import glm

N, LEVELS = 20_000, 1000
CODES = np.random.default_rng(0).permutation(N) % LEVELS
SHOPS = pd.DataFrame({"shop": CODES, "sales": np.random.default_rng(1).poisson(5 + CODES % 7)})
NAMED = SHOPS.assign(shop=SHOPS.shop.map("shop{:03}".format))
TOTALS = SHOPS.groupby("shop").sales.sum().to_numpy()


@pytest.mark.parametrize(
    "right",
    [
        "dose * arm * x",
        "0 + dose:arm + 2.5:time:x",
        "C(dose, contr.sum) * C(w, contr.poly)",
        "bs(x, df=4):dose + poly(time, 2)",
        "C(dose, levels=['mid', 'low', 'high']) + hashed(w, levels=3)",
        "np.log(x):dose + arm",
    ],
)
@pytest.mark.parametrize("choice", [False, True])
def test_either_layout_holds_formulaics_matrix(right, choice):
    data = simulate_trial()
    with np.errstate(invalid="ignore"):
        expected = formulaic.model_matrix(right, data)
    actual = build_arrays(f"count ~ {right}", data, sparse=choice)
    X = actual.X.toarray() if choice else actual.X
    assert actual.design.column_names == tuple(expected.columns)
    assert list(np.flatnonzero(~np.isnan(X).any(1))) == list(expected.index)
    assert_allclose(X[expected.index], expected.to_numpy(float), atol=1e-14)


def test_only_a_wide_design_of_mostly_zeros_is_sparse():
    data = simulate_trial(N).assign(a=CODES % 40, b=CODES // 25, c=CODES % 200)
    for right, expected in {
        "C(a)": 0,
        "C(a):C(b)": 1,
        "x * C(c)": 1,
        "C(c, contr.helmert)": 0,
    }.items():
        assert sparse.issparse(build_arrays(f"count ~ {right}", data).X) == expected


@pytest.mark.parametrize(
    ("term", "data"),
    [
        ("shop", NAMED),
        ("shop", to_polars(NAMED)),
        ("shop", SHOPS.assign(shop=SHOPS.shop.map("{:03}".format))),
        ("shop", SHOPS.astype({"shop": "category"})),
        ("C(shop)", SHOPS),
    ],
)
def test_a_thousand_levels_give_their_closed_form(term, data):
    fit = glm(f"sales ~ {term}", data, "poisson")
    log_means = np.log(TOTALS * LEVELS / N)
    assert_allclose(fit.coef, np.r_[log_means[0], log_means[1:] - log_means[0]], atol=1e-7)
    assert_allclose(fit.se**2, 1 / TOTALS[0] + np.r_[0, 1 / TOTALS[1:]], rtol=1e-6)
    assert_allclose(fit.predict(data[:3]), np.exp(log_means[CODES[:3]]), rtol=1e-6)


def test_the_dense_matrix_is_never_built():
    tracemalloc.start()
    try:
        glm("sales ~ shop", NAMED, "poisson").predict(NAMED)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * N * LEVELS / 2


def test_missing_values_tables_and_unseen_levels():
    data = NAMED.assign(shop=NAMED.shop.mask(NAMED.index == 1))
    with pytest.warns(jaxglm.FitWarning, match="dropped 1 of 20,000 rows"):
        fit = glm("sales ~ shop", data, "poisson")
    means = data.groupby("shop").sales.transform("mean")
    assert_allclose(fit.predict(data), means, rtol=1e-6)
    assert np.isnan(fit.predict(data[1:2])).all()
    assert "shop[T.shop999]" in fit.summary()
    assert_allclose(fit.to_frame().se, fit.se)
    with pytest.raises(ValueError, match="not seen in the fit: 'new'"):
        fit.predict({"shop": ["new"]})
