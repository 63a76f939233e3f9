"""Data frames for the formula tests. Most designs have three columns, to share compiled code."""

import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.formula import arrays
from jaxglm.validation.table import Table

FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}


def simulate_trial(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x, time = rng.normal(size=n), rng.uniform(1, 3, n)
    treated = rng.permutation(np.arange(n) % 2)
    return pd.DataFrame(
        {
            "x": x,
            "arm": np.array(["control", "treated"])[treated],
            "dose": rng.permutation(np.array(["high", "low", "mid"])[np.arange(n) % 3]),
            "time": time,
            "w": rng.integers(1, 5, n),
            "count": rng.poisson(time * np.exp(1 + 0.3 * x + 0.4 * treated)),
            "cured": rng.random(n) < 0.4 + 0.2 * treated,
        }
    )


def fit_statsmodels(formula, data, family="poisson", **options):
    return smf.glm(formula, data, family=FAMILIES[family](), **options).fit(tol=1e-13)


def assert_agrees(fit, reference):
    """By name, since statsmodels puts categorical terms first."""
    names = list(fit.names)
    assert_allclose(fit.coef, reference.params[names], rtol=1e-6, atol=1e-8)
    assert_allclose(fit.se, reference.bse[names], rtol=1e-6)


def fit_formula_silently(*args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxglm.FitWarning)
        return jaxglm.glm(*args, **options)


def to_polars(frame):
    """Without pyarrow, which `polars.from_pandas` needs."""
    import polars as pl

    return pl.DataFrame({name: frame[name].tolist() for name in frame})


def build_arrays(formula, data, context=None, family="gaussian", by=(), sparse=None):
    """The arrays that `glm` would fit. Checking these needs no compilation."""
    arguments = dict.fromkeys(["y", "weights", "frequency", "offset"]) | {"aux": {}}
    family = jaxglm.families.resolve(family)
    return arrays.build_arrays(formula, Table(data), family, arguments, by, context or {}, sparse)


def encode_rows(fitted, data, by=()):
    """The design matrix that `predict` would use, given the result of `build_arrays`."""
    return fitted.design.encode(Table(data), by, None)[0]
