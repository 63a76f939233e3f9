"""One fit of each kind that a file can hold, from seeded data.

Run as a script, this writes the sample files of the present format version that do not exist yet.
A sample file, and the results recorded beside it, must never be changed.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

import jaxglm
from jaxglm import Family, Parameter, families, links, penalties
from jaxglm.api.saving.archive import FORMAT_VERSION

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "data" / "saved_fits"
ROW_COUNT, MODEL_COUNT = 96, 40


def compute_secant_loglik(y, mu, scale, skew):
    """An exponentially tilted hyperbolic secant density."""
    z = (y - mu) / scale
    return (
        z * skew - jnp.logaddexp(z, -z) + jnp.log(2 * jnp.cos(jnp.pi * skew / 2) / jnp.pi / scale)
    )


def build_own_family():
    params = {"scale": 1.0, "skew": Parameter(0.1, "logit")}
    return Family(compute_secant_loglik, params=params, name="skewed_secant")


def saturate(x):
    return x / (1 + x)


@functools.cache
def build_data():
    rng, n = np.random.default_rng(0), ROW_COUNT
    x, time = rng.normal(size=n), rng.uniform(1, 3, n)
    return pd.DataFrame(
        {
            "x": x,
            "time": time,
            "dose": pd.Categorical.from_codes(np.arange(n) % 3, ["low", "mid", "high"]),
            "site": np.repeat(["north", "south", "west", "Zürich"], n // 4),
            "year": np.tile(np.arange(2020, 2024), n // 4),
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "count": rng.negative_binomial(3, 3 / (3 + time * np.exp(1 + 0.4 * x))),
            "level": 2 + x + rng.logistic(size=n),
            "grade": np.digitize(x + rng.logistic(size=n), [-1, 1]),
            "cost": rng.gamma(rng.poisson(time), np.exp(0.3 * x)),
        }
    )


@functools.cache
def build_arrays():
    data, rng = build_data(), np.random.default_rng(1)
    X = np.column_stack([np.ones(ROW_COUNT), data.x, data.time])
    mu = np.exp(rng.normal(2, 1, (MODEL_COUNT, 1)) + 0.4 * X[:, 1])
    return X, rng.negative_binomial(4, 4 / (4 + mu)).astype(float)


def fit_arrays(family, y="count", **options):
    return jaxglm.fit(build_arrays()[0], build_data()[y].to_numpy(), family, **options)


def fit_formula(formula, family="poisson", **options):
    return jaxglm.glm(formula, build_data(), family, context=FORMULA_CONTEXT, **options)


def fit_labelled_batch():
    X, counts = build_arrays()
    y = pd.DataFrame(counts[:4], ["a", "b", "zeros", "invalid"])
    y.loc["zeros"], y.loc["invalid", 0] = 0, -1
    X = pd.DataFrame(X, columns=["one", "x", "time"]).assign(time=lambda frame: 2 * frame.x)
    return jaxglm.fit(X, y, families.negative_binomial(theta=[1, 2, 3, 4]))


class Case(NamedTuple):
    build_fit: Callable[[], jaxglm.Fit]
    load_options: dict[str, Any] = {}  # noqa: RUF012
    predict_options: dict[str, Any] = {}  # noqa: RUF012


FORMULA_CONTEXT = {"saturate": saturate, "special": special, "pd": pd, "edges": [0, 1.5, 2, 9]}
FORMULA_CONTEXT["start"] = pd.Timestamp("2020-01-01")
TRANSFORMS = (
    "count ~ bs(x, df=4) + poly(time, 2) + C(dose, Sum) + scale(year):site + offset(log(time))"
)
METHODS = (
    "count ~ pd.cut(time, edges) + I(x - x.mean()) + I((date - start).dt.days / 365)"
    " + site.str.startswith('n') + np.maximum(x, 0) + cr(time, df=3, constraints='center')"
)
CASES = {
    "array": Case(lambda: fit_arrays("poisson")),
    "labelled_batch": Case(fit_labelled_batch),
    "linear_batch": Case(lambda: jaxglm.fit(*build_arrays())),
    "float32": Case(lambda: jaxglm.fit(*(jnp.asarray(x, "float32") for x in build_arrays()))[0]),
    "power_link": Case(lambda: fit_arrays(families.quasi_poisson(links.power(1 / 3)))),
    "tweedie": Case(lambda: fit_arrays(families.tweedie(None), "cost")),
    "censored": Case(
        lambda: fit_arrays("weibull", "time", aux={"event": np.arange(ROW_COUNT) % 4 > 0})
    ),
    "firth": Case(lambda: fit_formula("I(grade > 0) ~ x", "binomial", penalty=penalties.firth())),
    "lasso_path": Case(lambda: fit_arrays("gaussian", penalty=penalties.lasso([1, 0.1, 0.01]))),
    "moderated": Case(lambda: jaxglm.fit(*build_arrays(), "negative_binomial", moderate=True)),
    "own_family": Case(
        lambda: fit_arrays(build_own_family(), "level"), {"family": build_own_family()}
    ),
    "transforms": Case(lambda: fit_formula(TRANSFORMS)),
    "methods": Case(lambda: fit_formula(METHODS)),
    "own_functions": Case(
        lambda: fit_formula("count ~ saturate(time) + special.expit(x)"),
        {"context": {"saturate": saturate, "special.expit": special.expit}},
    ),
    "clustered": Case(lambda: fit_formula("count ~ x + time").robust(clusters="site")),
    "groups": Case(lambda: fit_formula("count ~ x", by=["site", "dose"], offset="time")),
    "zero_inflated": Case(
        lambda: fit_formula(
            "I(count * (grade > 0)) ~ time", families.zero_inflated(),
            formulas={"zero_probability": "~ x"},
        )
    ),
    "dispersion_design": Case(
        lambda: fit_arrays("gaussian", "level", designs={"dispersion": build_arrays()[0][:, :2]})
    ),
    "multinomial": Case(lambda: fit_formula("dose ~ x", "multinomial")),
    "ordinal": Case(lambda: fit_formula("grade ~ x + dose", families.ordinal("probit"))),
    "absorbed_formula": Case(lambda: fit_formula("count ~ x | site + year^dose")),
    "absorbed_array": Case(
        lambda: jaxglm.fit(
            build_arrays()[0][:, 1:], build_arrays()[1][:2], "poisson", absorb=[build_data().year]
        ),
        predict_options={"absorb": [np.tile(np.arange(2020, 2024), 2)]},
    ),
}  # fmt: skip
# Literals, so that the recorded predictions do not depend on a random number generator.
NEW_ROWS = pd.DataFrame(
    {
        "x": [-1.2, 0.3, 0.0, 2.1, 0.8, -0.4, np.nan, 1.0],
        "time": [1.1, 2.9, 1.5, 2.2, 1.7, 2.5, 2.0, 1.3],
        "dose": ["high", "low", "mid", "low"] * 2,
        "site": ["Zürich", "north", "south", "west"] * 2,
        "year": [2020, 2021, 2022, 2023] * 2,
        "date": pd.date_range("2020-03-01", periods=8, freq="90D"),
    }
)


def build_fit(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxglm.FitWarning)
        return CASES[name].build_fit()


def compute_estimates(fit):
    """The results that need no compiled code, as arrays by name."""
    members = "coef se cov p_value status n_obs df_resid dispersion".split()  # noqa: SIM905
    results = {name: getattr(fit, name) for name in members}
    results |= {f"params.{name}": value for name, value in fit.params.items()}
    results |= {f"se.{name}": predictor.se for name, predictor in fit.predictors.items()}
    frame = fit.to_frame()
    results["labels"] = frame.iloc[:, : frame.columns.get_loc("estimate")].to_numpy(str)
    if fit.moderation:
        results["ranking"] = fit.rank_models([0, 1, 0]).to_numpy(float)
    return {name: np.asarray(value) for name, value in results.items()}


def predict_new_rows(name, fit):
    X = np.column_stack([np.ones(len(NEW_ROWS)), NEW_ROWS.x, NEW_ROWS.time])
    X = NEW_ROWS if hasattr(fit, "formula") else X[:, -fit.coef.shape[-1] :]
    return np.asarray(fit.predict(X, **CASES[name].predict_options))


def write_samples():
    directory = SAMPLE_DIRECTORY / f"version_{FORMAT_VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    for name in CASES:
        if not (path := directory / f"{name}.jaxglm").exists():
            fit = build_fit(name)
            results = compute_estimates(fit) | {"predictions": predict_new_rows(name, fit)}
            np.savez_compressed(path.with_suffix(".npz"), **results)
            fit.save(path)


if __name__ == "__main__":
    write_samples()
