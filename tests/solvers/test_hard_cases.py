"""Inputs on which other libraries fail, with expected values from 50-digit arithmetic."""

import json

import numpy as np
import pytest
from helpers import TESTS, fit_silently
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import Status, families

CASES = json.loads((TESTS / "data" / "hard.json").read_text())
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def build_arguments(case):
    data = {key: case[key] for key in ("X", "y", "weights", "offset") if case[key] is not None}
    family = getattr(families, case["family"])(link=case["link"], **case["family_args"])
    arrays = {key: np.array(value, dtype=float) for key, value in data.items()}
    return {**arrays, "family": family, "small_sample": False}


def assert_expected(fit, expected):
    assert Status(int(fit.status)).name == expected["outcome"].upper()
    for member in expected.keys() - {"outcome", "rtol"}:
        expected_value = np.array(expected[member], dtype=float)
        atol = expected["rtol"] if member == "deviance" and expected_value == 0 else 0
        assert_allclose(
            getattr(fit, member), expected_value, expected["rtol"], atol, err_msg=member
        )


@every_case
def test_alone(case):
    outcome = case["expect"]["outcome"]
    if outcome == "error":
        with pytest.raises(ValueError, match="row"):
            jaxglm.fit(**build_arguments(case))
    elif outcome == "converged":
        assert_expected(jaxglm.fit(**build_arguments(case)), case["expect"])
    else:
        with pytest.warns(jaxglm.FitWarning):
            assert_expected(jaxglm.fit(**build_arguments(case)), case["expect"])


@every_case
@pytest.mark.slow
def test_between_other_models(case):
    data = build_arguments(case)
    data["y"] = np.array([np.roll(data["y"], shift) for shift in range(-1, 7)])
    data["y"][2] = np.nan
    if "offset" in data:
        data["offset"] = np.tile(data["offset"], (8, 1))
    fits = fit_silently(**data)
    assert fits.status[2] == Status.INVALID_INPUT
    if case["expect"]["outcome"] == "error":
        assert fits.status[1] == Status.INVALID_INPUT
    else:
        assert_expected(fits[1], case["expect"])


@every_case
def test_with_shuffled_rows_and_rescaled_columns(case):
    rng, data, expected = np.random.default_rng(0), build_arguments(case), dict(case["expect"])
    n, p = data["X"].shape
    order, units = rng.permutation(n), 2.0 ** rng.integers(-20, 20, p) * rng.choice([-1, 1], p)
    data |= {key: data[key][order] for key in data.keys() & {"X", "y", "weights", "offset"}}
    data["X"] *= units
    if expected["outcome"] == "error":
        with pytest.raises(ValueError, match="row"):
            jaxglm.fit(**data)
        return
    for member, factor in {"coef": 1 / units, "se": 1 / abs(units)}.items():
        if member in expected:
            expected[member] = np.array(expected[member], dtype=float) * factor
    assert_expected(fit_silently(**data), expected)


def test_zero_weights_hide_sentinel_values():
    (case,) = (case for case in CASES if case["name"] == "zero_weights_dispersion")
    data = build_arguments(case)
    hidden = np.flatnonzero(data["weights"] == 0)
    data["y"][hidden] = np.resize([-999, 0, 1e308, np.inf, np.nan], len(hidden))
    data["X"][hidden, 1] = np.resize([1e308, -99999, np.nan, -np.inf], len(hidden))
    fit = jaxglm.fit(**data)
    assert_expected(fit, case["expect"])
    assert_array_equal([fit.n_obs, fit.df_resid], [12, 10])
