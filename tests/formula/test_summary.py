import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula.formula_helpers import fit_formula_silently, fit_statsmodels, simulate_trial, to_polars
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import glm

FORMULA = "count ~ x + arm"
DATA = simulate_trial()
REFERENCE_FIT = fit_statsmodels(FORMULA, DATA)


def parse_numbers_after(label, text):
    line = next(line for line in text.splitlines() if line.startswith(label))
    words = re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", line.removeprefix(label))
    return list(map(float, words))


def test_the_summary_of_one_model():
    summary = glm(FORMULA, DATA, "poisson").summary()
    assert repr(summary) == str(summary)
    for part in (FORMULA, "poisson, log link", "Pr(>|z|)", "CONVERGED"):
        assert part in summary
    for name in REFERENCE_FIT.params.index:
        expected = [
            x[name]
            for x in (
                REFERENCE_FIT.params,
                REFERENCE_FIT.bse,
                REFERENCE_FIT.tvalues,
                REFERENCE_FIT.pvalues,
            )
        ]
        assert_allclose(parse_numbers_after(name, summary), expected, rtol=5e-3)
    expected = [REFERENCE_FIT.deviance, REFERENCE_FIT.df_resid, REFERENCE_FIT.null_deviance]
    assert_allclose(parse_numbers_after("Deviance", summary), expected, rtol=1e-4)


def test_the_summary_reports_unusual_conditions():
    summary = fit_formula_silently(
        "count ~ x + I(2 * x)", DATA, "poisson", keep_data=False
    ).summary()
    assert re.search(r"I\(2 \* x\) +NA +NA", summary)
    assert "RANK_DEFICIENT" in summary
    assert "Deviance" not in summary
    binary = glm("arm ~ x + time", DATA, "binomial", keep_data=False).summary()
    assert "chance that arm is treated" in binary


def test_html_escapes_names():
    data = DATA.assign(arm=DATA.arm.replace("treated", "z<script>&"))
    page = glm(FORMULA, data, "poisson")._repr_html_()
    assert "<table>" in page
    assert "z&lt;script&gt;&amp;" in page
    assert "<script>" not in page


@pytest.fixture(scope="module")
def batch():
    X, y = simulate(models=(8,))
    y[5, 0] = -1
    return fit_silently(X, y, "poisson")


def test_the_summary_of_a_batch(batch):
    summary = batch.summary()
    assert "7 CONVERGED, 1 INVALID_INPUT" in summary
    quantiles = np.nanquantile(batch.coef[:, 1], [0, 0.25, 0.5, 0.75, 1])
    assert_allclose(parse_numbers_after("x1", summary)[:6], [7, *quantiles], rtol=1e-3)


@pytest.mark.parametrize(
    ("data", "frame_type"), [(DATA, pd.DataFrame), (to_polars(DATA), pl.DataFrame)]
)
def test_the_tidy_frame_is_in_the_callers_library(data, frame_type):
    frame = glm(FORMULA, data, "poisson").to_frame(level=0.9)
    assert isinstance(frame, frame_type)
    assert list(frame["status"]) == ["CONVERGED"] * 3
    limits = REFERENCE_FIT.conf_int(0.1)
    expected = {
        "estimate": REFERENCE_FIT.params,
        "se": REFERENCE_FIT.bse,
        "statistic": REFERENCE_FIT.tvalues,
    }
    expected |= {"p_value": REFERENCE_FIT.pvalues, "lower": limits[0], "upper": limits[1]}
    assert list(frame.columns) == ["term", *expected, "status"]
    for name, values in expected.items():
        assert_allclose(frame[name], values[list(frame["term"])], rtol=1e-5)


def test_the_tidy_frame_has_a_row_per_model_and_term(batch):
    frame = batch.to_frame().set_index(["model", "term"])
    assert len(frame) == 24
    assert frame.estimate[6, "x2"] == batch.coef[6, 2]
    assert set(frame.status[5]) == {"INVALID_INPUT"}
    grid = batch[np.arange(8).reshape(2, 4)].to_frame().set_index(["model_0", "model_1", "term"])
    assert grid.se[1, 2, "x0"] == batch.se[6, 0]
    frame.loc[(0, "x0"), "estimate"] = 99
    assert batch.coef[0, 0] != 99


def test_a_key_cannot_overwrite_a_result():
    frame = jaxglm.glm(
        "count ~ x + time", DATA.assign(term=DATA.arm), "poisson", by="term"
    ).to_frame()
    assert list(frame.model_term) == ["control"] * 3 + ["treated"] * 3
    assert list(frame.term) == ["Intercept", "x", "time"] * 2
