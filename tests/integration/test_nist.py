"""NIST's certified linear regressions."""

import json

import numpy as np
import pytest
from helpers import get_external_data_path

import jaxglm

# The correct digits in the worst coefficient of R's lm, less one. R drops a column of Filip.
DIGITS = {
    "Norris": 11.5,
    "Pontius": 11.7,
    "NoInt1": 13.7,
    "NoInt2": 14.0,
    "Filip": 7.0,
    "Longley": 12.0,
    "Wampler1": 8.8,
    "Wampler2": 12.6,
    "Wampler3": 8.3,
    "Wampler4": 6.5,
    "Wampler5": 4.5,
}


def count_correct_digits(actual, certified):
    certified = np.array(certified, dtype=float)
    error = np.abs(actual - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(error.max(), 1e-15))


@pytest.mark.parametrize(
    ("name", "copies"),
    [(name, ()) for name in DIGITS] + [(name, (8,)) for name in DIGITS if "Wampler" in name],
    ids=str,
)
def test_certified_values(name, copies):
    (case,) = (
        c for c in json.loads(get_external_data_path("nist.json").read_text()) if c["name"] == name
    )
    x, y = np.array(case["x"], dtype=float), np.array(case["y"], dtype=float)
    X = x ** np.arange(1, case["degree"] + 1) if case["degree"] else x
    if case["intercept"]:
        X = np.column_stack([np.ones(len(y)), X])
    fit = jaxglm.fit(X, np.tile(y, (*copies, 1)))
    assert count_correct_digits(fit.coef, case["coef"]) >= DIGITS[name]
    assert count_correct_digits(fit.se, case["se"]) >= 7
    assert count_correct_digits(np.sqrt(fit.dispersion), case["residual_sd"]) >= 7
